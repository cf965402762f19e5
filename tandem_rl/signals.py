"""What signals mean to the two scripts. `Trainer` and `Worker` themselves touch none."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator

# SIGHUP is the terminal going away. Under nohup it is ignored already, and stays so.
STOPPING = [
    number
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
]


class Terminated(SystemExit):
    """Told apart from an exit() in the user's code, which is not obeyed."""


def exit_on_termination() -> None:
    """For a worker, which has nothing to save, but whose tasks should clean up."""

    def leave(number: int, frame: object) -> None:
        for each in STOPPING:
            signal.signal(each, signal.SIG_DFL if each == signal.SIGINT else signal.SIG_IGN)
        with contextlib.suppress(OSError):
            os.write(2, f"the worker stops, on {signal.Signals(number).name}\n".encode())
        raise Terminated(128 + number)

    for number in STOPPING:
        signal.signal(number, leave)


@contextlib.contextmanager
def stopping(stop: Callable[[], None]) -> Iterator[None]:
    """For a trainer. One signal calls `stop` and sets the exit status. A second kills it."""
    received = []

    def note(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_IGN if number == signal.SIGHUP else signal.SIG_DFL)
        with contextlib.suppress(OSError):  # not `say`, which this may have interrupted
            os.write(2, b"stopping and saving; do that again to quit at once, without saving\n")
        stop()

    for number in STOPPING:
        signal.signal(number, note)
    yield
    if received:
        sys.exit(128 + received[0])
