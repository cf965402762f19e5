"""Accepts workers' connections, and keeps strangers from crowding them out."""

import contextlib
import itertools
import resource
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import comms
from comms import Done, Link, ProtocolError, Refused, RefusedError, spawn

_MAX_STRANGERS = 128
_SPARE_FILES = 64  # descriptors that peers may not take, so that the trainer can still save


class Left(NamedTuple):
    """Not a message, but the last thing that is heard of every worker."""

    reason: str


class Server:
    """The trainer's end. Workers are numbers, and each has a thread that calls `hear`."""

    def __init__(self, address: str, timeout: float, log: Callable[[str], None]) -> None:
        self._key = comms.secret()
        self._timeout = timeout
        self._log = log
        host, port = comms.split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family, backlog=1024)
        self.address = f"{address.rpartition(':')[0]}:{self._listener.getsockname()[1]}"
        self._links: dict[int, Link] = {}  # oldest first
        self._accepting: threading.Thread | None = None
        self._serving: list[threading.Thread] = []  # one for each connection
        self._closing = False
        self._farewell = list[Any]()

    def start(self, hear: Callable[[int, str, Any], None]) -> None:
        """Begins to accept workers. `hear` gets a worker's number, its host, and a message."""
        self._accepting = spawn(self._accept_all, hear)

    def send(self, peer: int, messages: Iterable) -> None:
        """Returns at once. A generator is run on the peer's writing thread, when its turn comes."""
        if link := self._links.get(peer):
            link.outbox.put(messages)

    def close(self, *farewell: Done | Refused) -> None:
        """Without a farewell, workers wait for the trainer to come back."""
        if self._closing:
            return
        self._farewell = list(farewell)
        deadline = time.monotonic() + (5 if farewell else 0)
        for link in self._links.copy().values():
            if link.writer:  # the others get it when their handshake ends
                link.finish(*farewell)
        for thread in self._serving:  # a socket closed too early may drop what it was sending
            thread.join(max(deadline - time.monotonic(), 0))
        self._closing = True
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        if self._accepting:
            self._accepting.join()

    def _accept_all(self, hear: Callable[[int, str, Any], None]) -> None:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES
        for peer in itertools.takewhile(lambda _: not self._closing, itertools.count()):
            try:
                sock, (host, *_) = self._listener.accept()
                if sock.fileno() > most:
                    self._log("too many workers, so some must wait; raise `ulimit -n`")
                    sock.close()
                    continue
                self._links[peer] = Link(sock)
            except OSError:  # closing, out of descriptors, or the peer is gone already
                time.sleep(0.02)
                continue
            # A real worker answers at once, so it is never among the oldest strangers for long.
            strangers = [link for link in self._links.copy().values() if not link.writer]
            for link in strangers[:-_MAX_STRANGERS]:
                link.hang_up()
            self._serving = [thread for thread in self._serving if thread.is_alive()]
            self._serving.append(spawn(self._serve, peer, host, hear))
        for link in self._links.copy().values():
            link.hang_up()
        for thread in self._serving:
            thread.join()

    def _serve(self, peer: int, host: str, hear: Callable[[int, str, Any], None]) -> None:
        """To turn a worker away, `hear` raises RefusedError."""
        link = self._links[peer]
        reason = "an error in the trainer"
        try:
            comms.greet_worker(link, self._key, self._timeout)
            if self._farewell:
                link.finish(*self._farewell)
            while True:
                hear(peer, host, comms.named(link.read()))
        except (ProtocolError, RefusedError) as error:
            reason = str(error)
            self._log(f"refused a worker at {host}: {reason!a:.600}")
            hear(peer, host, Left(reason))
            with contextlib.suppress(OSError):
                link.refuse(reason)
        except OSError as error:
            reason = "silent for too long" if isinstance(error, TimeoutError) else str(error)
        finally:
            self._links.pop(peer).close()
            hear(peer, host, Left(reason))
