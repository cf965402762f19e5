"""The rollout workers that the trainer starts on its own machine, and restarts when they die."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

from tandem_rl import flags
from tandem_rl.config import LOCAL, Config
from tandem_rl.console import USER_ERROR, UserError, say, warn
from tandem_rl.model import devices

MAX_DEATHS = 12  # in a row, with no group delivered; one that never connected counts as four
START_SECS = 600  # that it may take to connect, which includes importing the user's code
_SCRIPT = Path(__file__).parents[2] / "rollout_worker.py"
_CHILD = "TANDEM_LOCAL_WORKER"
_INHERITED = sorted(
    {*flags.in_scope(LOCAL), "task", "reward"} - {"trainer", "worker_index", "mesh_fsdp"}
)


class LocalWorker:
    def __init__(self, config: Config, address: str, index: int) -> None:
        address = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
        self._command = [sys.executable, str(_SCRIPT), *flags.spell(config, _INHERITED)]
        self._command += [f"--trainer={address}", f"--worker_index={index}"]
        self._env = {_CHILD: "1", "PYTHONUNBUFFERED": "1"} | devices.shared_memory(config, index)
        self._index, self._heartbeat = index, config.heartbeat_timeout_secs
        self._deaths = self._delivered = 0
        self._absent_since: float | None
        self._start()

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
            self._process.kill()
        if (status := self._process.poll()) is None:
            return
        self.stop()
        self._deaths += 1 if self._has_connected else 4
        if status == USER_ERROR or self._deaths >= MAX_DEATHS:
            said = "\n".join(self._last_lines)
            raise UserError(f"local worker {self._index} failed with status {status}:\n{said}")
        warn(f"local worker {self._index} ended with status {status}; starting it again")
        self._start()

    def stop(self, patience: float = 0) -> None:
        """Ends the worker, unless it exits by itself within `patience` seconds."""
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

    def _start(self) -> None:
        self._last_lines: deque[str] = deque(maxlen=60)
        self._has_connected = False
        self._absent_since = None
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | self._env,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the trainer, which saves and then stops us
        )
        self._relay = threading.Thread(target=self._copy_output, daemon=True)
        self._relay.start()

    def _copy_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                self._last_lines.append(line.rstrip())
                say(line.rstrip(), sys.stderr)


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
