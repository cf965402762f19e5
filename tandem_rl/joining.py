"""A worker's side of joining a run: one connection after another, with pauses that grow."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable

import comms
from tandem_rl import fingerprints
from tandem_rl.config import Config
from tandem_rl.console import UserError, described, say, warn

# Refusals in a row that end a worker. A flipped bit in the handshake looks like a wrong secret, so
# one is not enough, and a worker that has joined before tries for longer.
REFUSALS_AT_FIRST = 3
REFUSALS = 30
LONGEST_PAUSE = 30.0
STEADY_SECS = 5.0
IS_LOCAL = "TANDEM_LOCAL_WORKER"  # in the environment of a worker that its trainer started


def is_local() -> bool:
    return IS_LOCAL in os.environ


def end_with_trainer() -> None:
    """Stops a local worker when its trainer ends, however that happens: the pipe closes."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5)  # for tasks to clean up
        os._exit(1)

    if is_local():
        comms.spawn(watch)


class Connection:
    def __init__(self, own: Config) -> None:
        code = fingerprints.of_user_code(own)  # taken now, since the files may change later
        about = {"host": socket.gethostname(), "imports": code.imports, "local": is_local()}
        about |= {"source": fingerprints.of_tandem(), "says_ready": True}
        capacity = 2 * own.decode_slots  # so that a freed slot always has an episode waiting
        self._hello = vars(comms.Hello(capacity, code.code, own.worker_index, about))
        self._own = own
        self._client: comms.Client | None = None
        self.stopping = threading.Event()
        self.has_tried = threading.Event()

    def work(self, serve: Callable[[comms.Client, comms.Welcome], None]) -> None:
        """Calls `serve` for each connection, until it returns or `stop` is called."""
        pause = 0.0
        while client := self._connect(pause):
            self._client = client
            name = f"worker {client.welcome.get('index')}"
            last_words = []
            joined = time.monotonic()
            self.has_tried.set()
            try:
                if client.welcome["kind"] != "done" and not self.stopping.is_set():
                    serve(client, comms.named(comms.Message(client.welcome)))
                return
            except (comms.RefusedError, comms.ProtocolError) as error:
                raise UserError(f"{self._own.trainer}: {error}") from None
            except OSError as error:
                if not self.stopping.is_set():
                    say(f"{name} lost the trainer ({error}); reconnecting")
            except Exception as error:  # such as running out of device memory
                warn(f"{name} stops: {error}")
                last_words = [comms.Crashed(described(error))]
                raise
            finally:
                client.close(*last_words)
            # A link that keeps breaking early is tried ever less often.
            lasted = client.has_weights and time.monotonic() > joined + STEADY_SECS
            pause = 0 if lasted else min(2 * pause + 0.25, LONGEST_PAUSE)

    def stop(self) -> None:
        self.stopping.set()
        if self._client:
            self._client.close()

    def _connect(self, pause: float) -> comms.Client | None:
        address = self._own.trainer
        started = time.monotonic() + pause
        next_notice = 0
        refusals = 0
        while not self.stopping.wait(pause):
            try:
                # A local worker's bytes cross no wire, so it saves the time of checking them.
                return comms.Client(address, self._hello, checked=not is_local())
            except (comms.RefusedError, comms.ProtocolError) as error:
                refusals += 1
                if refusals == (REFUSALS if self._client else REFUSALS_AT_FIRST):
                    raise UserError(f"{address}: {error}") from None
            except OSError as error:
                self.has_tried.set()
                refusals = 0
                waited = time.monotonic() - started
                if waited > self._own.connect_timeout_secs:
                    raise UserError(
                        f"no trainer answered at {address} in {waited:.0f} s ({error}); "
                        "check --trainer, and the trainer's --listen"
                    ) from None
                # A trainer that is still loading its model listens, but does not answer yet.
                loading = isinstance(error, TimeoutError) and waited < 20
                if waited >= next_notice and not loading:
                    say(f"waiting for the trainer at {address} ({error})")
                    next_notice += 60
            pause = min(1.5 * pause + 0.05, 1)
        return None
