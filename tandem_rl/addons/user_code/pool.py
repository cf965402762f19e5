"""Helper processes that run reward functions, so that a hang or a crash costs one call.

A helper takes one plain call at a time, and any number of async ones. There is one helper, unless
--reward_workers asks for more. One that hangs or dies is replaced by a fresh one.
"""

import contextlib
import itertools
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Any

from tandem_rl.addons.user_code import importing
from tandem_rl.addons.user_code.conventions import RewardRequest
from tandem_rl.console import UserError, Warnings

IMPORT_SECS = 1800  # a file may download a model when it is imported
_START = """
import json, sys
sys.path[:], *arguments = json.loads(sys.argv.pop())
from tandem_rl.addons.user_code import helper
helper.main(*arguments)"""

News = dict[str, Any]  # about one call: its "result" or "error", "is_async", "is_late" or "died"


class _HelperProcess:
    def __init__(self, specs: list[str]) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            arguments = [sys.path, theirs.fileno(), specs, list(importing.folders)]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(arguments, default=str)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the worker
            )
        self.is_dead = False
        self._numbers = itertools.count(1)
        self._inboxes = {0: queue.SimpleQueue[News]()}  # by call; 0 is the import
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def ask(self, request: RewardRequest) -> int:
        number = next(self._numbers)
        self._inboxes[number] = queue.SimpleQueue()
        try:
            self._link.sendall(json.dumps(request | {"id": number}).encode() + b"\n")
        except OSError as error:
            self._inboxes[number].put({"died": str(error)})
        return number

    def hear(self, number: int, seconds: float) -> News:
        try:
            news = self._inboxes[number].get(timeout=seconds)
        except queue.Empty:
            self.kill()
            return {"is_late": True}
        if "is_async" not in news:
            del self._inboxes[number]
        return news

    def kill(self) -> None:
        """With whatever it started."""
        self.is_dead = True
        with contextlib.suppress(OSError):
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
            self._link.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        with contextlib.suppress(OSError, ValueError), self._link.makefile("rb") as lines:
            for news in map(json.loads, lines):
                self._inboxes[news["id"]].put(news)
        self.kill()
        self._link.close()
        status = self._process.wait()
        for inbox in list(self._inboxes.values()):
            inbox.put({"died": f"its process ended with status {status}"})


def _result(news: News, what: str, seconds: float) -> Any:
    if "is_late" in news:
        raise UserError(f"{what} did not return within its limit of {seconds:g} s")
    if "result" not in news:
        raise UserError(news.get("error") or f"{what} crashed: {news['died']}")
    return news["result"]


class Pool:
    def __init__(self, specs: list[str], size: int = 1) -> None:
        """Imports the functions. `live` lists those that take the episodes' environments."""
        self._specs = specs
        self._helpers = [_HelperProcess(specs) for _ in range(size)]
        self._idle = queue.SimpleQueue[int]()  # indices into the helpers
        self._is_closed = False
        self._began = time.monotonic()
        self._busy_seconds = 0.0
        self._warnings = Warnings()
        try:
            for index, helper in enumerate(self._helpers):
                self.live: list[str] = self._imported(helper)
                self._idle.put(index)
        except BaseException:
            self.close()
            raise

    def call(self, spec: str, request: RewardRequest, seconds: float, alone: bool = False) -> Any:
        """Waits its turn, and only then starts the clock. None: it needs the environments."""
        if self._idle.empty():
            self._suggest_more()
        index = self._idle.get()
        began = time.monotonic()
        try:
            helper = self._living(index)
            number = helper.ask(request | {"spec": spec, "seconds": seconds})
            news = helper.hear(number, seconds)
            if alone and "is_async" in news:
                news = helper.hear(number, seconds + 5)
        finally:
            self._busy_seconds += time.monotonic() - began
            self._idle.put(index)
        if "is_async" in news:
            news = helper.hear(number, seconds + 5)  # it is cancelled where it runs
            if "died" in news:  # perhaps of another call
                return self.call(spec, request, seconds, alone=True)
        return _result(news, spec, seconds)

    def close(self) -> None:
        self._is_closed = True
        for helper in self._helpers:
            helper.kill()
            helper.reader.join()

    def _living(self, index: int) -> _HelperProcess:
        if self._is_closed:
            raise UserError("the worker is stopping")
        if self._helpers[index].is_dead:
            self._helpers[index] = _HelperProcess(self._specs)
            self._imported(self._helpers[index])
        return self._helpers[index]

    def _imported(self, helper: _HelperProcess) -> list[str]:
        return _result(helper.hear(0, IMPORT_SECS), f"importing {self._specs}", IMPORT_SECS)

    def _suggest_more(self) -> None:
        each = self._busy_seconds / len(self._helpers)
        if each > max((time.monotonic() - self._began) / 2, 2):
            self._warnings.once(
                "this worker mostly waits for rewards. If their calls can safely run in several "
                "processes at once, raise --reward_workers"
            )
