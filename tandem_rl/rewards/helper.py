"""A process that runs reward functions on its main thread, as their authors tested them.

It reads requests and writes events, each a line of JSON. pool.py is the other end. It also
watches the functions, to tell the pool how slow calls can safely be made to overlap.
"""

import asyncio
import faulthandler
import inspect
import json
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from tandem_rl import user_code
from tandem_rl.console import described
from tandem_rl.rewards import conventions

GLANCE_SECS = 0.05
LARGE_IMPORT_BYTES = 2**28


def _holdings() -> tuple[int, int]:
    """This process's open files, and its bytes of memory."""
    process = psutil.Process()
    return process.num_fds(), process.memory_info().rss


def _outline(value: Any, modules: set[str], depth: int = 4) -> Any:
    """Something that changes when a counter, a cache or a loaded model inside `value` does."""
    if isinstance(value, int | float) or type(value).__module__ == "itertools":
        return repr(value)
    inside: Any = ()
    if inspect.isfunction(value):
        inside = [vars(value), value.__defaults__, *(value.__closure__ or ())]
    elif type(value).__name__ == "cell":
        inside = [value.cell_contents]
    elif isinstance(value, dict):
        inside = [item for key, item in value.copy().items() if not str(key).startswith("__")]
    elif isinstance(value, list | tuple | set | deque):
        inside = list(value)
    elif isinstance(getattr(type(value), "cache_info", None), Callable):  # type: ignore[arg-type]
        inside = [value.cache_info().currsize]
    elif type(value).__module__ in {*modules, "types"} or (
        isinstance(value, type) and value.__module__ in modules
    ):
        inside = [*getattr(value, "__dict__", {}).values()]
    most = 500 if depth == 4 else 4 if isinstance(value, list | tuple | set | deque) else 30
    parts = [_outline(item, modules, depth - 1) for item in islice(inside, most)] if depth else []
    return len(inside), parts, None if inside or isinstance(value, dict) else id(value)


class Helper:
    def __init__(self, link: socket.socket, specs: list[str]) -> None:
        self._link, self._sending = link, threading.Lock()
        self._loop, self._inbox = asyncio.new_event_loop(), asyncio.Queue[dict]()
        self._in_call, self._busy_with = threading.Event(), None
        self.uses_signals, set_handler = False, signal.signal

        def noted(*args: Any) -> Any:
            self.uses_signals = True
            return set_handler(*args)

        signal.signal = noted  # type: ignore[assignment]
        files, memory = _holdings()
        self.functions = {spec: user_code.load(spec) for spec in specs}
        # A log, a port or a model that the import opened must not be opened by a second helper.
        self._keeps_state = _holdings()[0] > files or _holdings()[1] > memory + LARGE_IMPORT_BYTES
        self._modules = {getattr(f, "__module__", "") for f in self.functions.values()}
        self._modules |= user_code.imported_modules()
        self._at_first = self._state()

    def serve(self) -> None:
        """Coroutines run on this thread too, whenever it is not inside a plain function."""
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()
        while True:
            request = self._loop.run_until_complete(self._inbox.get())
            # The pool enforces the time limit. This is in case the pool is gone by then.
            faulthandler.dump_traceback_later(request["seconds"] + 30, exit=True)
            self._busy_with = request["id"]
            self._in_call.set()
            self._call(request)
            self._in_call.clear()
            faulthandler.cancel_dump_traceback_later()

    def _call(self, request: dict) -> None:
        spec = request["spec"]
        try:
            result = conventions.call(spec.rpartition(":")[2], self.functions[spec], request)
        except BaseException as error:
            return self._tell(request["id"], error=described(error))
        if not inspect.iscoroutine(result):
            return self._tell(request["id"], result=result)
        self._tell(request["id"], is_async=True)
        asyncio.run_coroutine_threadsafe(self._await(request, result), self._loop)

    async def _await(self, request: dict, coroutine: Any) -> None:
        try:
            async with asyncio.timeout(request["seconds"]) as limit:
                self._tell(request["id"], result=await coroutine)
        except BaseException as error:
            late = f"{request['spec']} did not return within its limit of {request['seconds']:g} s"
            self._tell(request["id"], error=late if limit.expired() else described(error))

    def _read(self) -> None:
        for request in map(json.loads, self._link.makefile("rb")):
            if request["on_thread"]:
                threading.Thread(target=self._call, args=[request], daemon=True).start()
            else:
                self._loop.call_soon_threadsafe(self._inbox.put_nowait, request)
        os._exit(0)

    def _watch(self) -> None:
        """Tells of a call that is waiting for something, and not computing."""
        while self._in_call.wait():
            call, used = self._busy_with, time.process_time()
            time.sleep(GLANCE_SECS)
            same = self._in_call.is_set() and call == self._busy_with
            if same and time.process_time() - used < GLANCE_SECS / 10:
                self._tell(call, is_waiting=True)
                time.sleep(4 * GLANCE_SECS)

    def _state(self) -> Any:
        roots = [vars(sys.modules[name]) for name in sorted(self._modules) if name in sys.modules]
        try:
            return [_outline(root, self._modules) for root in roots]
        except Exception:  # it is changing as we look, or it is very odd
            return object()

    def _tell(self, call: int | None, **news: Any) -> None:
        self._keeps_state = self._keeps_state or self._state() != self._at_first
        news |= {"id": call, "keeps_state": self._keeps_state, "uses_signals": self.uses_signals}
        with self._sending:
            self._link.sendall(json.dumps(news).encode() + b"\n")


def main(descriptor: int, specs: list[str], folders: list[str]) -> None:
    user_code.folders |= {Path(folder): {} for folder in folders}  # the rewards' own come first
    link = socket.socket(fileno=descriptor)
    link.set_inheritable(False)
    faulthandler.enable()
    try:
        helper = Helper(link, specs)
    except BaseException as error:
        return link.sendall(json.dumps({"id": 0, "error": described(error)}).encode() + b"\n")
    live = [spec for spec, f in helper.functions.items() if conventions.wants_environments(f)]
    helper._tell(0, result=live)
    helper.serve()
