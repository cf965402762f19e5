"""The rollout workers that the trainer starts on its own machine, and restarts when they die.

Each is a process, unless it could not have its device there. Then it is a thread of the trainer.
"""

import contextlib
import dataclasses
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import comms
from tandem_rl import flags
from tandem_rl.config import LOCAL, Config
from tandem_rl.console import USER_ERROR, UserError, described, say, warn
from tandem_rl.model import devices

MAX_DEATHS = 12  # in a row, with no group delivered; one that never connected counts as four
START_SECS = 600  # that it may take to connect, which includes importing the user's code
_SCRIPT = Path(__file__).parents[2] / "rollout_worker.py"
_CHILD = "TANDEM_LOCAL_WORKER"
_INHERITED = sorted({*flags.in_scope(LOCAL), "task", "reward"} - {"mesh_fsdp"})


class _Process:
    def __init__(self, config: Config, variables: dict[str, str]) -> None:
        self.last_lines: deque[str] = deque(maxlen=60)
        self._process = subprocess.Popen(
            [sys.executable, str(_SCRIPT), *flags.spell(config, _INHERITED)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {_CHILD: "1", "PYTHONUNBUFFERED": "1"} | variables,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the trainer, which saves and then stops us
        )
        self.poll = self._process.poll
        self.kill = self._process.kill
        self._relay = comms.spawn(self._copy_output)

    def stop(self, patience: float) -> None:
        assert self._process.stdin
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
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


class _Thread:
    """The same for a worker in this process. It ends with the status that a script would."""

    def __init__(self, config: Config) -> None:
        settings = {name: getattr(config, name) for name in _INHERITED}
        self._worker = importlib.import_module(_SCRIPT.stem).Worker(**settings)
        self.last_lines: list[str] = []
        self.kill = self._worker.stop
        self._status = 0
        self._thread = comms.spawn(self._run)

    def poll(self) -> int | None:
        return None if self._thread.is_alive() else self._status

    def stop(self, patience: float) -> None:
        self._thread.join(patience)
        self._worker.stop()
        self._thread.join(10)

    def _run(self) -> None:
        try:
            with self._worker:
                self._worker.wait()
        except Exception as error:
            self.last_lines.append(described(error))
            self._status = USER_ERROR if isinstance(error, UserError) else 1


class LocalWorker:
    def __init__(self, config: Config, address: str, index: int, share: float) -> None:
        """`share` is the bytes that it may take, if it takes them from where the trainer does."""
        address = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
        own = dataclasses.replace(config, trainer=address, worker_index=index)
        shares = devices.shares_with_trainer(config, index)
        if shares:
            own = dataclasses.replace(own, memory_gb=share / 1e9)
        self._launch: Callable[[], _Process | _Thread] = partial(_Thread, own)
        if not devices.needs_threads(config, index):
            self._launch = partial(
                _Process, own, devices.reserving(config, share) if shares else {}
            )
        self._index, self._heartbeat = index, config.heartbeat_timeout_secs
        self._deaths = self._delivered = 0
        self._start()

    def _start(self) -> None:
        self._has_connected = False
        self._absent_since: float | None = None
        self._running = self._launch()

    def check(self, connected: bool, delivered: int) -> None:
        """Restarts a worker that has died, or that is alive but has not been heard of."""
        now = time.monotonic()
        if delivered > self._delivered:
            self._deaths, self._delivered, self._has_connected = 0, delivered, True
        if connected:
            self._has_connected, self._absent_since = True, None
        self._absent_since = self._absent_since or (None if connected else now)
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

    def stop(self, patience: float = 0) -> None:
        """Ends the worker, unless it exits by itself within `patience` seconds."""
        self._running.stop(patience)


def is_local() -> bool:
    """Whether this process is a worker that its trainer started."""
    return _CHILD in os.environ


def end_with_trainer() -> None:
    """Stops a local worker when its trainer ends, however that happens: the pipe closes."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5)  # for tasks to clean up
        os._exit(1)

    if is_local():
        threading.Thread(target=watch, daemon=True).start()
