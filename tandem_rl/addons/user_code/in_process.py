"""Runs the rewards that cannot leave the worker's process, taking turns on its main thread.

Signals work only there, and math-verify's time limits are signals. A script's main thread has
nothing else to do, so it lends itself. If none does, calls take turns on another thread.
"""

import asyncio
import contextlib
import functools
import inspect
import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tandem_rl.console import Warnings
from tandem_rl.signals import Terminated
from tandem_rl.tasks import calls


class _Late(BaseException):
    """Not an Exception, so that a reward's own `except` lets it through."""


class InProcess:
    def __init__(self, threads: calls.Threads) -> None:
        self._threads = threads
        self._other_thread = calls.Caller(threads)
        self._for_main = queue.SimpleQueue[tuple[Future, Callable]]()
        self._main_is_lent = False
        self._latest: Future = Future()  # of the calls for the main thread
        self._turns = functools.lru_cache(1)(lambda loop: asyncio.Lock())  # a loop a connection
        self._warnings = Warnings()

    async def call(self, name: str, function: Callable[[], Any], seconds: float) -> Any:
        """`function` may return a coroutine, which is awaited out of turn."""

        def begin() -> list:
            return [function()]  # in a list, so that a Caller does not await it

        begin.__qualname__ = name
        async with self._turns(asyncio.get_running_loop()):
            on_main = self._main_is_lent and not self._latest.running()  # it may be stuck
            (result,) = await (self._on_main if on_main else self._other_thread)(seconds, begin)
        if not on_main or inspect.iscoroutine(result):
            self._warnings.once(
                f"the reward {name} does not run on a main thread, so signals fail in it. If it "
                "uses math-verify, pass that parsing_timeout=None and timeout_seconds=None"
            )
        if not inspect.iscoroutine(result):
            return result
        with contextlib.closing(calls.Caller(self._threads)) as call:
            return await call(seconds, functools.wraps(begin)(lambda: result))

    async def _on_main(self, seconds: float, function: Callable) -> Any:
        self._latest = outcome = Future[Any]()
        self._for_main.put((outcome, function))
        ended = [asyncio.wrap_future(outcome)]
        try:
            with calls.watchdog(seconds):
                await asyncio.wait(ended, timeout=seconds)
            if outcome.done():
                return outcome.result()
        finally:  # also if the connection is lost meanwhile
            if self._main_is_lent and not outcome.cancel() and outcome.running():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        await asyncio.wait(ended, timeout=1)  # for the main thread to be free again
        raise calls.TimeLimitError(function, seconds)

    def lend_main_thread(self, is_needed: Callable[[], bool]) -> None:
        """Makes calls on this thread, which must be the main one, for as long as it is needed."""

        def interrupt(number: int, frame: object) -> None:
            if self._latest.running():
                raise _Late

        usual = signal.signal(signal.SIGUSR2, interrupt)
        self._main_is_lent = True
        try:
            while is_needed():
                with contextlib.suppress(queue.Empty, _Late):
                    self._make(*self._for_main.get(timeout=0.1))
        finally:
            self._main_is_lent = False
            signal.signal(signal.SIGUSR2, usual)

    @staticmethod
    def _make(outcome: Future, function: Callable) -> None:
        try:
            if outcome.set_running_or_notify_cancel():
                outcome.set_result(function())
        except (Terminated, KeyboardInterrupt):
            raise
        except _Late:
            outcome.set_result(None)  # nobody wants it any more
        except BaseException as error:
            outcome.set_exception(calls.ordinary(error))

    def close(self) -> None:
        self._other_thread.close()
