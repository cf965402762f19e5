"""The protocol between the trainer and its rollout workers. docs/protocol.md is its reference.

    frame:  "TNDM" | version (u16) | header length (u32) | JSON header | the arrays' raw bytes

Bytes from a peer only ever become JSON values and plain numeric arrays. Each side proves that it
knows the shared secret before anything else is said. After that, each connection has one reading
and one writing thread, so a slow peer delays nobody else, and heartbeats flow while the main
thread computes. This file needs neither JAX nor the rest of Tandem.
"""

import contextlib
import hmac
import itertools
import json
import math
import os
import queue
import secrets
import socket
import struct
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

__all__ = ["Client", "Message", "ProtocolError", "RefusedError"]

VERSION = 1
_PREFIX = struct.Struct("!4sHI")
_DTYPES = {name: np.dtype(name) for name in ("uint8", "int32", "float32")}
_DTYPES["bfloat16"] = np.dtype(ml_dtypes.bfloat16)
_HANDSHAKE_SECS = 5.0
_MAX_STRANGERS = 128
_NO_VERSION = -2  # not -1, or version 0 would be sent as changes to it

Arrays = dict[str, np.ndarray]


class _Limits(NamedTuple):
    header: int
    arrays: int


_FROM_STRANGER = _Limits(header=4096, arrays=0)
_FROM_WORKER = _Limits(header=2**26, arrays=2**28)
_FROM_TRAINER = _Limits(header=2**27, arrays=2**34)


class Message(NamedTuple):
    header: dict[str, Any]  # JSON, with a "kind"
    arrays: Arrays = {}


class ProtocolError(OSError):
    """The peer broke the protocol."""


class RefusedError(OSError):
    """The peer turned us away, or ended the run with an error. Trying again will not help."""


# Frames


def _encode(message: Message) -> list[bytes | memoryview]:
    """The frame in pieces. The arrays are not copied."""
    described = [[name, array.dtype.name, array.shape] for name, array in message.arrays.items()]
    header = json.dumps(message.header | {"arrays": described}, allow_nan=False).encode()
    flat = (np.ravel(array).view(np.uint8).data for array in message.arrays.values())
    return [_PREFIX.pack(b"TNDM", VERSION, len(header)) + header, *flat]


def _decode(read: Callable[[int], np.ndarray], limits: _Limits) -> Message:
    """Parses one frame from `read(n)`, which returns n bytes. Sizes are checked before reading."""
    magic, version, size = _PREFIX.unpack(read(_PREFIX.size).data)
    if magic != b"TNDM":
        raise ProtocolError("the peer does not speak Tandem's protocol")
    if version != VERSION:
        raise ProtocolError(f"protocol version {version} met {VERSION}; install the same Tandem")
    if size > limits.header:
        raise ProtocolError(f"a header of {size} bytes is over the limit of {limits.header}")
    try:
        header = json.loads(
            read(size).tobytes().decode(), parse_constant=_finite, parse_float=_finite
        )
        if not isinstance(header["kind"], str):
            raise ValueError("kind is not a string")
        described = [(n, _DTYPES[dtype], tuple(shape)) for n, dtype, shape in header.pop("arrays")]
        for name, _, shape in described:
            if type(name) is not str or not all(type(n) is int and n >= 0 for n in shape):
                raise ValueError("an array has a bad name or shape")
        sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in described]
        if sum(sizes) > limits.arrays:
            raise ProtocolError(f"the arrays are over the limit of {limits.arrays} bytes")
        arrays = {
            name: read(size).view(dtype).reshape(shape)
            for (name, dtype, shape), size in zip(described, sizes, strict=True)
        }
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"malformed frame: {type(error).__name__}: {error!s:.200}") from None
    return Message(header, arrays)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _buffer(size: int) -> np.ndarray:
    """Aligned to 64 bytes, so that JAX on a CPU can use it without a copy."""
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size]


# Weights


def _bits(tensor: np.ndarray) -> np.ndarray:
    """As integers, NaN equals itself and -0.0 differs from 0.0."""
    return np.ravel(tensor).view(f"u{tensor.itemsize}")


def _whole(name: str, tensor: np.ndarray) -> Message:
    return Message({"kind": "tensor", "name": name}, {"values": tensor})


def _difference(name: str, old: np.ndarray, new: np.ndarray) -> Message:
    """The values that changed and the gaps between them, or the whole tensor if that is smaller."""
    break_even = new.itemsize / (new.itemsize + 1)
    before, after = _bits(old), _bits(new)
    if np.mean(before[::1009] != after[::1009]) < break_even or new.size < 2**16:  # a cheap look
        changed = before != after
        changed[::255] = True  # so that every gap fits in a byte
        if len(at := np.flatnonzero(changed)) < break_even * new.size:
            arrays = {"gaps": np.diff(at, prepend=0).astype(np.uint8), "values": np.ravel(new)[at]}
            return Message(
                {"kind": "tensor", "name": name, "crc32": zlib.crc32(after.data)}, arrays
            )
    return _whole(name, new)


def _patch(old: np.ndarray | None, message: Message) -> np.ndarray:
    """Undoes `_difference` or `_whole`. `old` is untouched: episodes may still be using it."""
    if "gaps" not in message.arrays:
        return message.arrays["values"]
    at = np.cumsum(message.arrays["gaps"], dtype=np.int64)
    if old is not None and at[-1] < old.size:
        new = _buffer(old.nbytes).view(old.dtype).reshape(old.shape)
        new[...] = old
        _bits(new)[at] = _bits(message.arrays["values"])
        if zlib.crc32(_bits(new).data) == message.header["crc32"]:
            return new
    raise ConnectionError(f"{message.header['name']} failed its checksum; a full copy is needed")


class _Snapshot(NamedTuple):
    version: int
    tensors: Arrays
    changes: list[Message]  # since the version before; empty if there was none


# Connections


def _secret() -> bytes:
    """TANDEM_TOKEN, or else a file that only this user can read, made on first use."""
    if token := os.environ.get("TANDEM_TOKEN", "").strip():
        return token.encode()
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "tandem", "token")
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):  # the other script was first
                os.link(draft.name, path)
    if path.stat().st_mode & 0o077 or not path.read_bytes().strip():
        raise RefusedError(f"{path} is empty or open to other users; delete it, or chmod 600 it")
    return path.read_bytes().strip()


def _proof(secret: bytes, role: str, trainer_nonce: Any, worker_nonce: Any) -> str:
    """The role is signed too, so that neither side's proof can be played back as the other's."""
    text = f"{role}:{trainer_nonce}:{worker_nonce}"
    return hmac.new(secret, text.encode(errors="replace"), "sha256").hexdigest()


def _check_proof(message: Message, expected: str) -> None:
    if not hmac.compare_digest(ascii(message.header.get("proof")), ascii(expected)):
        raise RefusedError(
            "wrong secret: set TANDEM_TOKEN to the same value on both hosts "
            "(without it, the secret is the file ~/.config/tandem/token)"
        )


def _split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise RefusedError(f"the address {address!r} must be HOST:PORT, such as 127.0.0.1:7700")
    return host.strip("[]"), int(port)


def _spawn(function: Callable, *args: Any) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()


class _Link:
    """One socket. It fails with OSError if the peer is silent, or stops reading, for too long."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(_HANDSHAKE_SECS)
        self.socket = sock
        self.synced = np.zeros(2)  # bytes and seconds spent sending weights
        self.limits, self.deadline = _FROM_STRANGER, time.monotonic() + _HANDSHAKE_SECS
        # Iterators, so that what to send can be decided when its turn comes. None ends the writing.
        self.outbox: queue.SimpleQueue[Iterator[Message] | None] = queue.SimpleQueue()

    def trust(self, limits: _Limits, timeout: float) -> None:
        self.limits, self.deadline = limits, math.inf
        self.socket.settimeout(timeout)
        _spawn(self._write_all, timeout / 5)

    def post(self, message: Message) -> None:
        self.outbox.put(iter([message]))

    def write(self, message: Message) -> None:
        for piece in _encode(message):
            rest, started = memoryview(piece), time.monotonic()
            while rest:  # sendall would time out on a slow link that is making progress
                rest = rest[self.socket.send(rest) :]
            if message.header["kind"] == "tensor":
                self.synced += len(piece), time.monotonic() - started

    def read(self) -> Message:
        while (message := _decode(self._read_bytes, self.limits)).header["kind"] == "ping":
            pass
        if message.header["kind"] == "refused":
            raise RefusedError(str(message.header.get("reason")))
        return message

    def hang_up(self) -> None:
        """Wakes both threads, from any thread."""
        self.outbox.put(None)
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read_bytes(self, size: int) -> np.ndarray:
        buffer = _buffer(size)
        rest = buffer.data
        while rest:
            if self.deadline < math.inf:
                self.socket.settimeout(max(self.deadline - time.monotonic(), 1e-6))
            count = self.socket.recv_into(rest)
            if not count or time.monotonic() > self.deadline:
                raise ConnectionError("the connection closed")
            rest = rest[count:]
        return buffer

    def _write_all(self, heartbeat: float) -> None:
        try:
            while True:
                try:
                    messages = self.outbox.get(timeout=heartbeat)
                except queue.Empty:
                    messages = iter([Message({"kind": "ping"})])
                if messages is None:
                    return self.socket.shutdown(socket.SHUT_WR)
                for message in messages:
                    self.write(message)
        except OSError:
            self.hang_up()
        except BaseException:  # the reader then fails too, and so the main thread hears of it
            self.hang_up()
            raise


class Server:
    """The trainer's end. Peers are numbers, and all that they do arrives in `events`.

    A peer's first event is its "hello", and its last is {"kind": "left", "reason": ...}.
    """

    def __init__(self, address: str, timeout: float, log: Callable[[str], None]) -> None:
        self._secret, self._timeout, self._log = _secret(), timeout, log
        host, port = _split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family, backlog=1024)
        self.address = f"{address.rpartition(':')[0]}:{self._listener.getsockname()[1]}"
        self.events: queue.Queue[tuple[int, dict[str, Any], Arrays]] = queue.Queue(maxsize=256)
        self._lock = threading.Lock()
        self._strangers: dict[int, _Link] = {}  # oldest first
        self._peers: dict[int, _Link] = {}
        self._versions: dict[int, int] = {}  # what each admitted peer was last sent
        self._frozen: Arrays = {}
        self._latest = _Snapshot(_NO_VERSION, {}, [])
        self._farewell: Message | None = None
        self._counted = np.zeros(2)  # how much of the present peers' `synced` has been reported

    def start(self, frozen: Arrays) -> None:
        """Begins to accept workers. Each is sent the `frozen` weights once."""
        self._frozen = frozen
        _spawn(self._accept_all)

    def admit(self, peer: int, welcome: dict[str, Any]) -> None:
        with self._lock:
            if link := self._peers.get(peer):
                self._versions[peer] = _NO_VERSION
                link.post(Message(welcome))
                link.outbox.put(_whole(*item) for item in self._frozen.items())
                link.outbox.put(self._sync(peer))

    def send(self, peer: int, header: dict[str, Any]) -> None:
        if link := self._peers.get(peer):
            link.post(Message(header))

    def refuse(self, peer: int, reason: str) -> None:
        self._log(f"refused a worker: {reason}")
        if link := self._peers.get(peer):
            link.post(Message({"kind": "refused", "reason": reason}))
            link.outbox.put(None)

    def publish(self, version: int, tensors: Arrays) -> None:
        """The arrays must never change. Whatever is sent after this call arrives after them."""
        old = self._latest.tensors if self._latest.version == version - 1 else {}
        changes = [_difference(name, old[name], tensors[name]) for name in old]
        with self._lock:
            self._latest = _Snapshot(version, tensors, changes)
            for peer in self._versions:
                self._peers[peer].outbox.put(self._sync(peer))

    def take_synced(self) -> tuple[int, float]:
        """The bytes of weights sent since the last call, and the seconds taken, over all peers."""
        with self._lock:
            now = sum((link.synced for link in self._peers.values()), np.zeros(2))
            (sent, seconds), self._counted = now - self._counted, now
        return int(sent), float(seconds)

    def close(self, farewell: dict[str, Any] | None, patience: float = 5) -> None:
        """Without a farewell, workers wait for the trainer to come back."""
        with self._lock:
            self._farewell = Message(farewell) if farewell else None
            for link in self._peers.values() if self._farewell else ():
                link.outbox.put(self._last_word())
        deadline = time.monotonic() + patience
        while farewell and (self._peers or self._strangers) and time.monotonic() < deadline:
            time.sleep(0.01)  # a socket closed too early may drop what it was sending
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        with self._lock:
            for link in (*self._strangers.values(), *self._peers.values()):
                link.hang_up()

    def _last_word(self) -> Iterator[Message]:
        return iter([self._farewell] if self._farewell else [])

    def _sync(self, peer: int) -> Iterator[Message]:
        """Runs on the peer's writing thread, so a peer that is behind skips to the newest."""
        with self._lock:
            (version, tensors, changes), has = self._latest, self._versions.get(peer)
            if has in (None, version):
                return
            self._versions[peer] = version
        whole = (_whole(*item) for item in tensors.items())
        for message in changes if changes and has == version - 1 else whole:
            if self._farewell:
                return
            yield message
        yield Message({"kind": "weights", "version": version})

    def _accept_all(self) -> None:
        for peer in itertools.count():
            try:
                sock, address = self._listener.accept()
                link = _Link(sock)
            except OSError:
                if self._listener.fileno() < 0:
                    return
                time.sleep(0.05)  # out of descriptors, or the peer is gone already
                continue
            with self._lock:
                # A real worker answers at once, so it is never the oldest for long.
                if len(self._strangers) >= _MAX_STRANGERS:
                    self._strangers.pop(next(iter(self._strangers))).hang_up()
                self._strangers[peer] = link
            _spawn(self._serve, peer, link, address[0])

    def _serve(self, peer: int, link: _Link, host: str) -> None:
        reason = "an error in the trainer"
        try:
            self._authenticate(link)
            link.trust(_FROM_WORKER, self._timeout)
            with self._lock:
                self._strangers.pop(peer, None)
                self._peers[peer] = link
                link.outbox.put(self._last_word())
            while True:
                header, arrays = link.read()
                self.events.put((peer, header | {"host": host}, arrays))
        except (ProtocolError, RefusedError) as error:
            reason = str(error)
            self._log(f"refused {host}: {reason!a:.300}")
            self._turn_away(link, reason, trusted=peer in self._peers)
        except OSError as error:
            reason = "silent for too long" if isinstance(error, TimeoutError) else str(error)
        finally:
            with self._lock:
                self._strangers.pop(peer, None)
                self._versions.pop(peer, None)
                self._counted -= link.synced
                was_peer = self._peers.pop(peer, None)
            link.hang_up()
            link.socket.close()
            if was_peer:
                self.events.put((peer, {"kind": "left", "reason": reason}, {}))

    def _authenticate(self, link: _Link) -> None:
        nonce = secrets.token_hex(16)
        link.write(Message({"kind": "challenge", "nonce": nonce}))
        answer = link.read()
        nonces = nonce, answer.header.get("nonce")
        _check_proof(answer, _proof(self._secret, "worker", *nonces))
        proof = _proof(self._secret, "trainer", *nonces)
        link.write(Message({"kind": "proof", "proof": proof, "timeout": self._timeout}))

    @staticmethod
    def _turn_away(link: _Link, reason: str, trusted: bool) -> None:
        refusal = Message({"kind": "refused", "reason": reason})
        with contextlib.suppress(OSError):
            if trusted:  # its writing thread may be in the middle of a frame
                link.post(refusal)
                link.deadline = time.monotonic() + _HANDSHAKE_SECS
                link._read_bytes(_FROM_WORKER.arrays)  # until the peer has read it and gone
            else:
                link.write(refusal)


class Client:
    """A worker's end of one connection. `hello` introduces it; `welcome` describes the run.

    `receive` gives {"kind": "weights", "version"} with every tensor of the model as its arrays,
    {"kind": "tickets", "tickets"}, and at last {"kind": "done"}. It raises RefusedError if the
    trainer turns the worker away or fails, and another OSError if it is worth reconnecting.
    """

    def __init__(self, address: str, hello: dict[str, Any]) -> None:
        secret = _secret()
        self._link = _Link(socket.create_connection(_split_address(address), _HANDSHAKE_SECS))
        self._inbox: queue.SimpleQueue[Message | BaseException] = queue.SimpleQueue()
        try:
            nonces = self._link.read().header.get("nonce"), secrets.token_hex(16)
            proof = _proof(secret, "worker", *nonces)
            self._link.write(Message({"kind": "proof", "nonce": nonces[1], "proof": proof}))
            answer = self._link.read()
            _check_proof(answer, _proof(secret, "trainer", *nonces))
            self._link.trust(_FROM_TRAINER, answer.header["timeout"])
            self.send({"kind": "hello", **hello})
            self.welcome = self._link.read().header  # or "done", if the run has just ended
        except BaseException:
            self.close()
            raise
        _spawn(self._read_all)

    def send(self, header: dict[str, Any], arrays: Arrays | None = None) -> None:
        """Returns at once, from any thread."""
        _encode(message := Message(header, arrays or {}))  # so that the caller gets any error
        self._link.post(message)

    def receive(self, wait: bool = True) -> Message | None:
        try:
            item = self._inbox.get(block=wait)
        except queue.Empty:
            return None
        if isinstance(item, BaseException):
            raise item
        return item

    def close(self) -> None:
        self._link.hang_up()
        self._link.socket.close()

    def _read_all(self) -> None:
        tensors: Arrays = {}
        tickets = []
        try:
            while (message := self._link.read()).header["kind"] != "done":
                header = message.header
                if header["kind"] == "tensor":
                    tensors[header["name"]] = _patch(tensors.get(header["name"]), message)
                elif header["kind"] == "weights":
                    self._inbox.put(Message(header, dict(tensors)))
                elif header["kind"] == "ticket":
                    tickets.append(header)
                    if not header["more"]:  # tickets that were issued together start together
                        self._inbox.put(Message({"kind": "tickets", "tickets": tickets}))
                        tickets = []
            self._inbox.put(message)
        except BaseException as error:
            self._inbox.put(error)
        finally:
            self._link.hang_up()
