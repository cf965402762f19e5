"""A local worker on a thread of the trainer, for a device that only one process can open."""

import importlib
from typing import Any

import comms
from tandem_rl.console import USER_ERROR, UserError, described


class WorkerThread:
    """It is used as a worker's process is, and ends with the status that one would."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._worker = importlib.import_module("rollout_worker").Worker(**settings)
        self.last_lines: list[str] = []
        self.kill = self._worker.stop
        self._status = 0
        self._thread = comms.spawn(self._run)

    def poll(self) -> int | None:
        return None if self._thread.is_alive() else self._status

    def stop(self, timeout: float) -> None:
        self._thread.join(timeout)
        self._worker.stop()
        self._thread.join(10)

    def _run(self) -> None:
        try:
            with self._worker:
                self._worker.wait()
        except Exception as error:
            self.last_lines.append(described(error))
            self._status = USER_ERROR if isinstance(error, UserError) else 1
