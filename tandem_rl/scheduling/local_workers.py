"""The rollout workers that the trainer starts on its own machine, and restarts when they die.

Each is a process, unless it could not have its device there. Then it is a thread of the trainer.
"""

import contextlib
import dataclasses
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import comms
from tandem_rl import flags
from tandem_rl.config import LOCAL, Config
from tandem_rl.console import USER_ERROR, UserError, say, warn
from tandem_rl.joining import IS_LOCAL
from tandem_rl.model import devices
from tandem_rl.optional import addon

MAX_DEATHS = 12  # in a row, with no group delivered; one that never connected counts as four
START_SECS = 600  # that it may take to connect, which includes importing the user's code
_SCRIPT = Path(__file__).parents[2] / "rollout_worker.py"
_INHERITED = sorted({*flags.in_scope(LOCAL), "task", "reward"} - {"mesh_fsdp"})


class _Process:
    def __init__(self, config: Config, variables: dict[str, str]) -> None:
        self.last_lines: deque[str] = deque(maxlen=60)
        self._process = subprocess.Popen(
            [sys.executable, str(_SCRIPT), *flags.spell(config, _INHERITED)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {IS_LOCAL: "1", "PYTHONUNBUFFERED": "1"} | variables,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the trainer, which saves and then stops us
        )
        self.poll = self._process.poll
        self.kill = self._process.kill
        self._relay = comms.spawn(self._copy_output)

    def stop(self, timeout: float) -> None:
        assert self._process.stdin
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        self._process.stdin.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._relay.join(1)

    def _copy_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                self.last_lines.append(line.rstrip())
                say(line.rstrip(), sys.stderr)


class LocalWorker:
    def __init__(self, config: Config, address: str, index: int, share: float) -> None:
        """`share` is the bytes that it may take, if it takes them from where the trainer does."""
        address = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
        own = dataclasses.replace(config, trainer=address, worker_index=index)
        shares = devices.shares_with_trainer(config, index)
        if shares:
            own = dataclasses.replace(own, memory_gb=share / 1e9)
        self._launch: Callable[[], _Process]
        if devices.needs_threads(config, index):
            settings = {name: getattr(own, name) for name in _INHERITED}
            self._launch = partial(addon("threaded_workers").WorkerThread, settings)
        else:
            variables = devices.reserving(config, share) if shares else {}
            self._launch = partial(_Process, own, variables)
        self._index = index
        self._heartbeat = config.heartbeat_timeout_secs
        self._deaths = 0
        self._delivered = 0
        self._start()

    def _start(self) -> None:
        self._has_connected = False
        self._absent_since: float | None = None
        self._running = self._launch()

    def check(self, connected: bool, delivered: int) -> None:
        """Restarts a worker that has died, or that is alive but has not been heard of."""
        now = time.monotonic()
        if delivered > self._delivered:
            self._deaths = 0
            self._delivered = delivered
            self._has_connected = True
        if connected:
            self._has_connected = True
            self._absent_since = None
        elif self._absent_since is None:
            self._absent_since = now
        limit = self._heartbeat if self._has_connected else START_SECS
        if self._absent_since and now - self._absent_since > limit:
            self._running.kill()
        if (status := self._running.poll()) is None:
            return
        self.stop()
        self._deaths += 1 if self._has_connected else 4
        if status == USER_ERROR or self._deaths >= MAX_DEATHS:
            said = "\n".join(self._running.last_lines)
            raise UserError(f"local worker {self._index} failed with status {status}:\n{said}")
        warn(f"local worker {self._index} ended with status {status}; starting it again")
        self._start()

    def stop(self, timeout: float = 0) -> None:
        """Ends the worker, unless it exits by itself within `timeout` seconds."""
        self._running.stop(timeout)
