"""Calls the user's code from asyncio, under a time limit, without trusting it to return."""

import asyncio
import contextlib
import faulthandler
import functools
import inspect
import queue
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any

_here = threading.local()  # on a Caller's thread, `caller` is that Caller


class TimeLimitError(Exception):
    """Distinct from any TimeoutError that the user's code raises itself."""

    def __init__(self, function: Callable, seconds: float | None) -> None:
        name = getattr(function, "__qualname__", "the call")
        super().__init__(f"{name} did not return within its limit of {seconds:g} s")


class Threads:
    """The threads on which one worker runs the user's code."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ending: list[threading.Thread] = []

    def run_async(self, coroutine: Coroutine) -> Future:
        """All of it shares one loop, since clients and semaphores are tied to their first."""
        with self._lock:
            if not self._loop:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
                self._thread.start()
        return asyncio.run_coroutine_threadsafe(without_exit(coroutine), self._loop)

    def ending(self, thread: threading.Thread) -> None:
        self._ending = [thread for thread in self._ending if thread.is_alive()] + [thread]

    def close(self) -> None:
        for thread in self._ending:
            thread.join()
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(1)
            with contextlib.suppress(RuntimeError):  # a coroutine is blocking it
                self._loop.close()


class Caller:
    """Makes calls on a thread of its own, which is abandoned if one does not return.

    The thread stays the same from call to call, as SQLite connections and browsers require.
    """

    def __init__(self, threads: Threads) -> None:
        self.threads = threads
        self.abandoned = False
        self.awaiting: Future | None = None  # a coroutine that the present call waits for
        self._calls: queue.SimpleQueue | None = None

    async def __call__(
        self, seconds: float | None, function: Callable, /, *args: Any, **more: Any
    ) -> Any:
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            self._thread = threading.Thread(target=self._serve, args=[self._calls], daemon=True)
            self._thread.start()
        outcome: Future[tuple[Any, Exception | None]] = Future()
        try:
            with watchdog(seconds):
                self._calls.put((outcome, functools.partial(function, *args, **more)))
                await asyncio.wait([asyncio.wrap_future(outcome)], timeout=seconds)
        finally:
            late = not outcome.done()
            if late:  # so the next call gets a new thread
                self._calls.put(None)
                self._calls = None
                self.abandoned = True
                if self.awaiting:
                    self.awaiting.cancel()  # which gives back any lock that it holds
        if late:
            raise TimeLimitError(function, seconds)
        result, error = outcome.result()
        if error:
            raise error
        return result

    def close(self) -> None:
        if self._calls is not None:
            self._calls.put(None)
            self._calls = None
            self.threads.ending(self._thread)

    def _serve(self, calls: queue.SimpleQueue) -> None:
        _here.caller = self
        for outcome, call in iter(calls.get, None):
            try:
                ending: tuple = resolved(call()), None
            except BaseException as error:
                ending = None, ordinary(error)
            with contextlib.suppress(RuntimeError):  # nobody is waiting any more
                outcome.set_result(ending)


def resolved(result: Any) -> Any:
    """What a sync or async function came to. For a Caller's thread."""
    if not inspect.iscoroutine(result):
        return result
    _here.caller.awaiting = future = _here.caller.threads.run_async(result)
    return future.result()


def ordinary(error: BaseException) -> Exception:
    """exit() is not the worker's to obey, and StopIteration cannot cross a coroutine."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(f"the code raised {error!r}")


async def without_exit(coroutine: Awaitable) -> Any:
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:  # either would stop the whole loop
        raise ordinary(error) from None


async def on_thread(function: Callable, *args: Any) -> Any:
    """asyncio.to_thread, but that the loop does not wait for the thread if it is cancelled."""
    with contextlib.closing(Caller(Threads())) as call:
        return await call(None, function, *args)


async def despite_cancelling(awaitable: Awaitable) -> None:
    """Lets it finish, and only then obeys."""
    task = asyncio.ensure_future(awaitable)
    try:
        await asyncio.shield(task)
    finally:
        await task


async def all_of(coroutines: Iterator[Awaitable]) -> None:
    """Runs them together. An error is raised only when none is still running."""
    for result in await asyncio.gather(*coroutines, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


@contextlib.asynccontextmanager
async def in_background() -> AsyncIterator[Callable[[Coroutine], asyncio.Task]]:
    """Yields a way to start coroutines. The first error is raised, and leaving cancels the rest."""

    class LeavingError(Exception):
        pass

    try:
        async with asyncio.TaskGroup() as group:
            yield group.create_task
            raise LeavingError
    except ExceptionGroup as errors:
        for error in errors.exceptions:
            if not isinstance(error, LeavingError):
                raise error from error.__cause__


class IdleClock:
    """Counts the time during which nobody is inside `paused`."""

    def __init__(self) -> None:
        self._inside = 0
        self._since = time.monotonic()
        self._seconds = 0.0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if not self._inside:
            self._seconds += time.monotonic() - self._since
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            self._since = time.monotonic()

    def take(self) -> float:
        seconds = self._seconds
        self._seconds = 0.0
        return seconds


# A last resort, for a process that is Tandem's own

_GRACE = 10
_deadlines: list[float] | None = None
_armed_for = 0.0


def exit_if_stuck() -> None:
    """Code like 9**9**9**9 holds the interpreter lock, so no Python thread can time it out.

    faulthandler's timer needs no lock: it prints where every thread is, and ends the process.
    """
    global _deadlines
    _deadlines = []


@contextlib.contextmanager
def watchdog(seconds: float | None) -> Iterator[None]:
    def rearm(deadlines: list[float]) -> None:
        global _armed_for
        now = time.monotonic()
        wanted = max(min(deadlines), now + _GRACE) if deadlines else 0.0
        if abs(wanted - _armed_for) > _GRACE / 2:  # each change costs a new thread
            faulthandler.cancel_dump_traceback_later()
            if _armed_for := wanted:
                faulthandler.dump_traceback_later(wanted - now, exit=True, file=2)

    with contextlib.ExitStack() as undo:
        if _deadlines is not None and seconds is not None:
            _deadlines.append(deadline := time.monotonic() + seconds + _GRACE)
            rearm(_deadlines)
            undo.callback(rearm, _deadlines)
            undo.callback(_deadlines.remove, deadline)
        yield
