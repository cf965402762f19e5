"""A process that runs reward functions on its main thread. pool.py is the other end.

It reads requests and writes what came of them, each a line of JSON. A plain function holds the
thread until it returns. An async one lets it go at each `await`, so such calls overlap.
"""

import asyncio
import faulthandler
import inspect
import json
import os
import socket
import threading
from pathlib import Path
from typing import Any

from tandem_rl.addons.user_code import conventions, importing
from tandem_rl.console import described


class NeedsEnvironments(BaseException):
    """Not an Exception, so that a reward's own `except` lets it through."""


class _Absent:
    """Stands for the episodes' tasks, which only the worker's own process has."""

    def __getitem__(self, index: object = None) -> Any:
        raise NeedsEnvironments

    __iter__ = __len__ = __getitem__


class Helper:
    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._loop = asyncio.new_event_loop()
        self._requests = asyncio.Queue[dict]()

    def serve(self, specs: list[str]) -> None:
        try:
            taken = {spec: inspect.signature(importing.load(spec)).parameters for spec in specs}
        except BaseException as error:
            return self._tell(0, error=described(error))
        self._tell(0, result=[spec for spec in specs if "environments" in taken[spec]])
        threading.Thread(target=self._read, daemon=True).start()
        while True:  # coroutines run while this waits for a request
            self._call(self._loop.run_until_complete(self._requests.get()))

    def _read(self) -> None:
        for request in map(json.loads, self._link.makefile("rb")):
            self._loop.call_soon_threadsafe(self._requests.put_nowait, request)
        os._exit(0)

    def _call(self, request: dict) -> None:
        # The pool enforces the time limit. This is in case the pool is gone by then.
        faulthandler.dump_traceback_later(request["seconds"] + 30, exit=True)
        try:
            function = importing.load(request["spec"])  # which selects its folder's modules
            result = conventions.call(request["spec"], function, request, _Absent())
            if inspect.iscoroutine(result):
                self._tell(request["id"], is_async=True)
                asyncio.run_coroutine_threadsafe(self._await(request, result), self._loop)
            else:
                self._tell(request["id"], result=result)
        except BaseException as error:
            self._report(request, error)
        faulthandler.cancel_dump_traceback_later()

    async def _await(self, request: dict, coroutine: Any) -> None:
        try:
            async with asyncio.timeout(request["seconds"]) as limit:
                self._tell(request["id"], result=await coroutine)
        except BaseException as error:
            if limit.expired():
                self._tell(request["id"], is_late=True)
            else:
                self._report(request, error)

    def _report(self, request: dict, error: BaseException) -> None:
        if isinstance(error, NeedsEnvironments):
            self._tell(request["id"], result=None)
        else:
            self._tell(request["id"], error=described(error))

    def _tell(self, number: int, **news: Any) -> None:
        self._link.sendall(json.dumps(news | {"id": number}).encode() + b"\n")


def main(descriptor: int, specs: list[str], folders: list[str]) -> None:
    importing.folders |= {Path(folder): {} for folder in folders}  # a reward may import the task's
    link = socket.socket(fileno=descriptor)
    link.set_inheritable(False)
    faulthandler.enable()
    Helper(link).serve(specs)
