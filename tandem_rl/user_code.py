"""Loads the user's FILE.py:name code, and calls it under a time limit."""

import asyncio
import faulthandler
import functools
import hashlib
import importlib.util
import inspect
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from tandem_rl.config import Config
from tandem_rl.console import UserError

HARMLESS_TASKS = ("math", "calculator")  # a worker takes these on the trainer's word
BUILTIN_TASKS = (*HARMLESS_TASKS, "swe")


class TimeLimitError(Exception):
    """Distinct from any TimeoutError that the user's code raises itself."""


def _locate(spec: str) -> tuple[Path, str]:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        tasks = ", ".join(BUILTIN_TASKS)
        raise UserError(f"{spec!r} must have the form FILE.py:name (built-in tasks: {tasks})")
    if not Path(file).is_file():
        raise UserError(f"{spec}: there is no file {Path(file).resolve()}")
    return Path(file).resolve(), name


def fingerprints(config: Config) -> list[str]:
    """Names the task and rewards in a way that is equal on two hosts if the code is."""
    named = []
    for flag, spec in [("task", config.task), *(("reward", spec) for spec in config.reward)]:
        if flag == "reward" or spec not in BUILTIN_TASKS:
            path, name = _locate(spec)
            digest = hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
            spec = f"FILE.py:{name} (content {digest[:12]})"
        if spec not in HARMLESS_TASKS:
            named.append(f"--{flag} {spec}")
    return named


@functools.cache
def _import(path: Path) -> ModuleType:
    name = f"_user_{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    return module


def load(spec: str) -> Any:
    path, name = _locate(spec)
    found = getattr(_import(path), name, None)
    if not callable(found):
        raise UserError(f"{path} defines no function or class named {name!r}")
    return found


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all async user code, as clients and semaphores are tied to their first."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def resolved(result: Any) -> Any:
    """What a sync or async function came to."""
    if not inspect.iscoroutine(result):
        return result
    with _lock:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(result, loop).result()


class Caller:
    """Makes calls on a thread of its own, which can be abandoned when one never returns.

    The thread stays the same from call to call, as SQLite connections and browsers require.
    """

    _waiting: ClassVar[set[queue.SimpleQueue]] = set()

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue | None = None

    def __call__(self, seconds: float, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=[self._calls], daemon=True).start()
        outcome: queue.SimpleQueue = queue.SimpleQueue()  # (result, error)
        self._waiting.add(outcome)
        try:
            with _watchdog(seconds):
                self._calls.put((outcome, functools.partial(function, *args, **kwargs)))
                result, error = outcome.get(timeout=seconds)
        except queue.Empty:
            name = getattr(function, "__qualname__", function)
            error = TimeLimitError(f"{name} did not return within its limit of {seconds:g} s")
        self._waiting.discard(outcome)
        if isinstance(error, TimeLimitError | CancelledError):
            self.__exit__()  # the thread is still busy, so the next call gets a new one
        if error:
            raise error
        return result

    @classmethod
    def cancel_all(cls) -> None:
        for outcome in cls._waiting.copy():
            outcome.put((None, CancelledError()))

    def __enter__(self) -> "Caller":
        return self

    def __exit__(self, *error: object) -> None:
        if self._calls is not None:
            self._calls.put(None)
            self._calls = None

    @staticmethod
    def _serve(calls: queue.SimpleQueue) -> None:
        for outcome, call in iter(calls.get, None):
            try:
                outcome.put((resolved(call()), None))
            except Exception as error:
                outcome.put((None, error))
            except BaseException as error:  # such as exit(), which is not the worker's to obey
                outcome.put((None, RuntimeError(f"the code raised {error!r}")))


_lock = threading.Lock()
_deadlines: list[float] = []
_GRACE = 10


@contextmanager
def _watchdog(seconds: float) -> Iterator[None]:
    """Code like 9**9**9 holds the interpreter lock, so no Python thread can time it out.

    faulthandler's timer needs no lock: it prints where every thread is, and ends the process.
    """
    deadline = time.monotonic() + seconds + _GRACE

    def rearm(change: Callable[[float], None]) -> None:
        with _lock:
            change(deadline)
            if _deadlines:
                left = max(min(_deadlines) - time.monotonic(), _GRACE)
                faulthandler.dump_traceback_later(left, exit=True, file=2)
            else:
                faulthandler.cancel_dump_traceback_later()

    rearm(_deadlines.append)
    try:
        yield
    finally:
        rearm(_deadlines.remove)
