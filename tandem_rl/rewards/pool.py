"""Helper processes that run reward functions, so that a hang or a crash costs one call.

There is one helper, and calls take turns on its main thread. That is all that a quick function,
a busy one or an async one needs. Only when a plain function sits *waiting*, as a judge does, are
calls made to overlap:

  - if it keeps no state, in more helpers, each on its main thread;
  - if it does, on more threads of the first helper, so that the state stays in one place;
  - unless it also uses signals, which work only on a main thread. Then they keep taking turns.
"""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

from tandem_rl import user_code
from tandem_rl.console import UserError
from tandem_rl.rewards.conventions import Request

MOST_HELPERS = 32
IMPORT_SECS = 1800  # a file may download a model when it is imported
FIRST_CALL_SECS = 2  # for which a function's first call runs alone, to show if it keeps state
_START = "import json, sys; path, *args = json.loads(sys.argv.pop()); sys.path[:] = path; "
_START += "from tandem_rl.rewards import helper; helper.main(*args)"


@dataclass
class _Call:
    helper: "_Helper"
    number: int
    has_company: bool = False  # other calls were in the helper with it
    is_async: bool = False
    outcome: dict[str, Any] | None = None


class _Helper:
    def __init__(self, specs: list[str]) -> None:
        self.link, theirs = socket.socketpair()
        with theirs:
            folders = list(map(str, user_code.folders))
            arguments = json.dumps([list(map(str, sys.path)), theirs.fileno(), specs, folders])
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the worker
            )
        self.importing = _Call(self, 0)
        self.calls, self.sending = {0: self.importing}, threading.Lock()
        self.busy_with: int | None = None  # the call that has its main thread
        self.is_waiting, self.since = False, time.monotonic()

    def kill(self) -> None:
        """With whatever it started. Its reading thread then tidies up."""
        with contextlib.suppress(OSError):
            if self.process.returncode is None:
                os.killpg(self.process.pid, signal.SIGKILL)
            self.link.shutdown(socket.SHUT_RDWR)


class Pool:
    def __init__(self, specs: list[str]) -> None:
        """Imports the functions. `live` lists those that need the episodes' environments."""
        self._specs, self._numbers = specs, itertools.count(1)
        self._changed = threading.Condition()  # guards everything here
        self._helpers: list[_Helper] = []  # oldest first
        self._readers: dict[_Helper, threading.Thread] = {}
        self._called: set[str] = set()
        self._keeps_state = self._uses_signals = self._closed = False
        try:
            with self._changed:
                self._helpers.append(first := self._start())
            self.live: list[str] = self._imported(first)
        except BaseException:
            self.close()
            raise

    def call(self, spec: str, request: Request, seconds: float) -> dict[str, Any]:
        """Blocks. The time limit starts when the call does."""
        with self._changed:
            while not (place := self._place_for(spec)):
                self._changed.wait(FIRST_CALL_SECS)
            call = self._enter(*place)
        outcome = self._make(call, spec, request, seconds)
        if "died" in outcome and call.has_company:  # it may be innocent, so it is tried alone
            with self._changed:
                call = self._enter(self._start(), on_thread=False)
            outcome = self._make(call, spec, request, seconds)
            call.helper.kill()
        self._called.add(spec)
        if "result" not in outcome:
            raise UserError(outcome.get("error") or f"{spec} crashed: {outcome['died']}")
        return outcome["result"]

    def close(self) -> None:
        with self._changed:
            self._closed, readers = True, dict(self._readers)
        for helper, reader in readers.items():
            helper.kill()
            reader.join()

    def _place_for(self, spec: str) -> tuple[_Helper, bool] | None:
        """A helper, and whether to use a new thread of it. None: wait."""
        usable = self._helpers[:1] if self._keeps_state else self._helpers
        for helper in usable:
            if helper.busy_with is None:
                return helper, False
        if usable:
            known = spec in self._called or time.monotonic() > usable[0].since + FIRST_CALL_SECS
            if not (known and any(helper.is_waiting for helper in usable)):
                return None
            if self._keeps_state:
                return None if self._uses_signals else (usable[0], True)
        if len(usable) == MOST_HELPERS:
            return None
        self._helpers.append(self._start())
        return self._helpers[-1], False

    def _start(self) -> _Helper:
        if self._closed:
            raise UserError("the worker is stopping")
        helper = _Helper(self._specs)
        self._readers[helper] = threading.Thread(target=self._read, args=[helper], daemon=True)
        self._readers[helper].start()
        return helper

    def _enter(self, helper: _Helper, on_thread: bool) -> _Call:
        call = _Call(helper, next(self._numbers))
        if others := [other for other in helper.calls.values() if other.number]:
            for each in (call, *others):
                each.has_company = True
        helper.calls[call.number] = call
        if not on_thread:
            helper.busy_with, helper.is_waiting, helper.since = call.number, False, time.monotonic()
        return call

    def _imported(self, helper: _Helper) -> list[str]:
        outcome = self._await(helper.importing, "importing the rewards", IMPORT_SECS)
        if "result" not in outcome:
            raise UserError(outcome.get("error") or f"importing {self._specs}: {outcome['died']}")
        return outcome["result"]

    def _make(self, call: _Call, spec: str, request: Request, seconds: float) -> dict[str, Any]:
        helper = call.helper
        self._imported(helper)
        about = {"id": call.number, "spec": spec, "seconds": seconds}
        about["on_thread"] = helper.busy_with != call.number
        with helper.sending, contextlib.suppress(OSError):  # if it is dead, its reader will say
            helper.link.sendall(json.dumps(about | request).encode() + b"\n")
        return self._await(call, spec, seconds)

    def _await(self, call: _Call, what: str, seconds: float) -> dict[str, Any]:
        with self._changed:
            self._changed.wait_for(lambda: call.outcome, seconds)
            # A coroutine is cancelled where it runs, and that needs a moment.
            if outcome := self._changed.wait_for(lambda: call.outcome, 5 * call.is_async):
                return outcome
            self._helpers = [helper for helper in self._helpers if helper is not call.helper]
        call.helper.kill()
        return {"error": f"{what} did not return within its limit of {seconds:g} s"}

    def _read(self, helper: _Helper) -> None:
        with contextlib.suppress(OSError, ValueError), helper.link.makefile("rb") as lines:
            for news in map(json.loads, lines):
                with self._changed:
                    self._note(helper, news)
                    self._changed.notify_all()
        helper.kill()
        helper.link.close()
        status = helper.process.wait()
        with self._changed:
            for call in helper.calls.values():
                call.outcome = {"died": f"its process ended with status {status}"}
            self._helpers = [other for other in self._helpers if other is not helper]
            del self._readers[helper]
            self._changed.notify_all()

    def _note(self, helper: _Helper, news: dict[str, Any]) -> None:
        self._keeps_state |= news.get("keeps_state", False)
        self._uses_signals |= news.get("uses_signals", False)
        if call := helper.calls.get(news["id"]):
            call.is_async |= "is_async" in news
            if "result" in news or "error" in news:
                helper.calls.pop(call.number).outcome = news
            if helper.busy_with == call.number:
                helper.is_waiting = "is_waiting" in news
                helper.busy_with = call.number if helper.is_waiting else None
