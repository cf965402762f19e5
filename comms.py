"""The protocol between the trainer and its rollout workers. docs/protocol.md is its reference.

examples/one_page.py samples and learns in one process. This is what lets those be on two hosts.

    worker                            trainer
    Hello ------------------------->
          <------------------------   Welcome
          <------------------------   Tensor, Tensor, ..., Weights    for each version
    Ready ------------------------->                                  after the first
          <------------------------   Ticket, Ticket, ...
    Group, or Failed -------------->                                  for each ticket
          <------------------------   Done, or Refused

Bytes from a peer only ever become JSON values and plain numeric arrays. Each side proves that it
knows the shared secret before anything else is said. After that, each connection has one reading
and one writing thread, so a slow peer delays nobody else, and heartbeats flow while the rest of
the process computes. This file needs neither JAX nor the rest of Tandem.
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
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import ml_dtypes
import numpy as np
from zlib_ng.zlib_ng import crc32  # zlib's checksum, at several times the speed

__all__ = ["Client", "Message", "ProtocolError", "RefusedError"]

# NumPy lets go of Python's lock. Each thread holds several times its tensor, so there are not many.
DELTA_THREADS = min(os.cpu_count() or 1, 16)

Arrays = dict[str, np.ndarray]
_KINDS: dict[str, type] = {}


@dataclass_transform()
class Named:
    """A dataclass. On the wire its name is the header's "kind", and its fields are the rest."""

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.kind = cls.__name__.lower().removesuffix("message")
        _KINDS[cls.kind] = dataclass(cls)


# The conversation. A field with a default is optional, and unknown fields are ignored.


class Hello(Named):
    room: int  # the worker is given tickets while it holds fewer episodes than this
    code: list  # fingerprints of its task and rewards, which must be the trainer's
    index: int | None = None
    about: dict | None = None  # more, by which the trainer can tell that something is amiss


class Welcome(Named):
    index: int
    config: dict  # the run's flags
    model: dict  # the checkpoint's config.json
    chat: dict  # its tokenizer and chat template
    dtype: str
    seat: int | None = None  # numbers the workers of one host, so that each has its own device
    began: str | None = None  # when the run did, for chat templates that tell the date
    understands: list | None = None  # what an older trainer would misread: "branches"


class Tensor(Named):
    name: str
    arrays: dict  # all its "values", or the "values" that changed and the "gaps" between them
    crc32: int | None = None  # of the result of those changes


class WeightsMessage(Named):
    version: int  # the tensors so far are this version
    arrays: dict  # empty on the wire; Client fills it with all of them


class TicketMessage(Named):
    ticket: int
    problem: dict
    episodes: int
    temperature: float | int
    seed: list
    more: bool = False  # another ticket follows at once
    progress: dict | None = None  # of the run when this is trained on: global_step and epoch


class Ready(Named):
    devices: Any  # these two are for the log
    thinking: Any


class GroupMessage(Named):
    ticket: int
    version: int
    episodes: list  # none, if the prompt is too long
    arrays: dict  # the episodes' tokens, mask and logprobs, end to end
    idle_seconds: float | int = 0
    prompt_length: int | None = None  # if it is too long


class Failed(Named):
    ticket: int
    error: Any


class Crashed(Named):
    error: Any


class Done(Named):
    """The run is over."""


class Refused(Named):
    reason: str


class Message(NamedTuple):
    """Any of those as it travels."""

    header: dict[str, Any]  # JSON, with a "kind"
    arrays: Arrays = {}


class ProtocolError(OSError):
    """The peer broke the protocol."""


class RefusedError(OSError):
    """The peer turned us away, or ended the run with an error. Trying again will not help."""


def unnamed(message: Named | Message) -> Message:
    if isinstance(message, Message):
        return message
    header = {"kind": message.kind, **vars(message)}
    return Message(header, header.pop("arrays", {}))


def named(message: Message) -> Any:
    """Checks a message against its type above, and returns it as that type."""
    name = message.header["kind"]
    given = message.header | {"arrays": message.arrays}
    if name not in _KINDS:
        raise ProtocolError(f"no such message as {name!a:.40} is expected")
    values = {}
    for field in fields(_KINDS[name]):
        value = given.get(field.name, field.default)
        kind = field.type
        if value is MISSING or not (kind is Any or isinstance(value, kind)):  # type: ignore[arg-type]
            raise ProtocolError(f"bad {name} message: it lacks {field.name!r} of the right type")
        values[field.name] = value
    return _KINDS[name](**values)


def patched(old: np.ndarray | None, tensor: Tensor) -> np.ndarray:
    """The tensor after this message. `old` is not changed, because the sampler may be using it."""
    if "gaps" not in tensor.arrays:
        return tensor.arrays["values"]
    at = np.cumsum(tensor.arrays["gaps"], dtype=np.int64)
    if old is not None and at[-1] < old.size:
        new = _buffer(old.nbytes)
        bits = f"u{old.itemsize}"
        new[:] = np.ravel(old).view(np.uint8)
        new.view(bits)[at] = tensor.arrays["values"].view(bits)
        if crc32(new.data) == tensor.crc32:
            return new.view(old.dtype).reshape(old.shape)
    raise ConnectionError(f"{tensor.name} failed its checksum; a full copy is needed")


# Frames:  "TNDM", version (u16), header length (u32) | JSON header | the arrays' raw bytes
# If both sides can, each of those three parts is followed by the CRC-32 of the frame so far.

VERSION = 1
_PREFIX = struct.Struct("!4sHI")
_DTYPES = {np.dtype(t).name: np.dtype(t) for t in ("uint8", "int32", "float32", ml_dtypes.bfloat16)}
# The most bytes in a frame's header, and in its arrays.
_FROM_STRANGER = (4096, 0)
_FROM_WORKER = (2**26, 2**28)
_FROM_TRAINER = (2**27, 2**34)


def _encode(message: Message, checked: bool = False) -> Iterable[bytes | memoryview]:
    """The frame in pieces. The arrays are not copied."""
    described = [[name, array.dtype.name, array.shape] for name, array in message.arrays.items()]
    header = json.dumps(message.header | {"arrays": described}, allow_nan=False).encode()
    arrays: list[Any] = [np.ravel(array).view(np.uint8).data for array in message.arrays.values()]
    crc = 0
    for part in ([_PREFIX.pack(b"TNDM", VERSION, len(header))], [header], arrays):
        for piece in part:
            yield piece
            crc = crc32(piece, crc) if checked else 0
        yield crc.to_bytes(4) if checked else b""


def _decode(read: Callable[[int], np.ndarray], limits: tuple[int, int], checked: bool) -> Message:
    """Parses one frame from `read(n)`, which returns n bytes. Sizes are checked before reading."""
    crc = 0

    def part(*sizes: int) -> list[np.ndarray]:
        nonlocal crc
        pieces = [read(size) for size in sizes]
        if checked:
            for piece in pieces:
                crc = crc32(piece.data, crc)
            if read(4).tobytes() != crc.to_bytes(4):
                raise ConnectionError("a frame was damaged on its way")
        return pieces

    magic, version, size = _PREFIX.unpack(part(_PREFIX.size)[0].data)
    if magic != b"TNDM":
        raise ProtocolError("the peer does not speak Tandem's protocol")
    if version != VERSION:
        raise ProtocolError(f"protocol version {version} met {VERSION}; install the same Tandem")
    if size > limits[0]:
        raise ProtocolError(f"a header of {size} bytes is over the limit of {limits[0]}")
    try:
        text = part(size)[0].tobytes().decode()
        header = json.loads(text, parse_constant=_finite, parse_float=_finite)
        described = [(n, _DTYPES[dtype], tuple(shape)) for n, dtype, shape in header.pop("arrays")]
        plain = (type(n) is int and n >= 0 for *_, shape in described for n in shape)
        if not isinstance(header["kind"], str) or not all(plain):
            raise ValueError("the kind or a shape is wrong")
        sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in described]
        if sum(sizes) > limits[1]:
            raise ProtocolError(f"the arrays are over the limit of {limits[1]} bytes")
        raw = zip(described, part(*sizes), strict=True)
        arrays = {str(name): data.view(dtype).reshape(shape) for (name, dtype, shape), data in raw}
        return Message(header, arrays)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as e:
        raise ProtocolError(f"malformed frame: {type(e).__name__}: {e!s:.200}") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _buffer(size: int) -> np.ndarray:
    """Aligned to 64 bytes, so that JAX on a CPU can use it without a copy."""
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size]


# The handshake. Each side makes a nonce, and signs both with the secret.

HANDSHAKE_SECS = 5.0
_CHECKED = "crc32-"  # starts the nonce of a side that can check frames, so the offer is signed too


def secret() -> bytes:
    """TANDEM_TOKEN, or else a file that only this user can read, made on first use."""
    if token := os.environ.get("TANDEM_TOKEN", "").strip():
        return token.encode()
    path = user_folder("XDG_CONFIG_HOME", "~/.config") / "token"
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):  # the other script was first
                os.link(draft.name, path)
    if path.stat().st_mode & 0o077 or not path.read_bytes().strip():
        raise RefusedError(f"{path} is empty or open to other users; delete it, or chmod 600 it")
    return path.read_bytes().strip()


def user_folder(variable: str, usual: str) -> Path:
    """Tandem's folder in an XDG one. A container's user may have no home."""
    path = Path(os.environ.get(variable) or os.path.expanduser(usual), "tandem")
    if not path.is_absolute():
        path = Path(tempfile.gettempdir(), f"tandem-{os.getuid()}")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.stat().st_uid != os.getuid():
        raise RefusedError(f"{path} is another user's; set {variable} to a folder of your own")
    return path


def _proof(key: bytes, role: str, nonces: tuple) -> str:
    """The role is signed too, so that neither side's proof can be played back as the other's."""
    text = f"{role}:{nonces[0]}:{nonces[1]}"
    return hmac.new(key, text.encode(errors="replace"), "sha256").hexdigest()


def _check_proof(answer: dict[str, Any], expected: str) -> None:
    if not hmac.compare_digest(ascii(answer.get("proof")), ascii(expected)):
        raise RefusedError(
            "wrong secret: set TANDEM_TOKEN to the same value on both hosts "
            "(without it, the secret is the file ~/.config/tandem/token)"
        )


def greet_worker(link: "Link", key: bytes, timeout: float) -> None:
    nonce = _CHECKED + secrets.token_hex(16)
    link.write(Message({"kind": "challenge", "nonce": nonce}))
    answer = link.read().header
    nonces = nonce, answer.get("nonce")
    _check_proof(answer, _proof(key, "worker", nonces))
    proof = _proof(key, "trainer", nonces)
    link.write(Message({"kind": "proof", "proof": proof, "timeout": timeout}))
    link.trust(_FROM_WORKER, timeout, nonces)


def greet_trainer(link: "Link", key: bytes, checked: bool) -> None:
    nonces = link.read().header.get("nonce"), (_CHECKED if checked else "") + secrets.token_hex(16)
    proof = _proof(key, "worker", nonces)
    link.write(Message({"kind": "proof", "nonce": nonces[1], "proof": proof}))
    answer = link.read().header
    _check_proof(answer, _proof(key, "trainer", nonces))
    link.trust(_FROM_TRAINER, answer.get("timeout") or HANDSHAKE_SECS, nonces)


# A connection


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise RefusedError(f"the address {address!r} must be HOST:PORT, such as 127.0.0.1:7700")
    return host.strip("[]"), int(port)


def spawn(function: Callable, *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


class Link:
    """One socket. It fails with OSError if the peer is silent, or stops reading, for too long."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(HANDSHAKE_SECS)
        self.socket = sock
        self.limits = _FROM_STRANGER
        self.checked = False
        self.deadline = time.monotonic() + HANDSHAKE_SECS
        # Iterables, so that what to send can be decided when its turn comes.
        self.outbox: queue.SimpleQueue[Iterable] = queue.SimpleQueue()
        self.last_words: list | None = None  # once set, these replace all that is unsent
        self.writer: threading.Thread | None = None

    def trust(self, limits: tuple[int, int], timeout: float, nonces: tuple) -> None:
        self.checked = all(str(nonce).startswith(_CHECKED) for nonce in nonces)
        self.limits = limits
        self.deadline = math.inf
        self.socket.settimeout(timeout)
        self.writer = spawn(self._write_all, timeout / 5)

    def write(self, message: Any) -> None:
        for rest in _encode(unnamed(message), self.checked):
            while rest:  # sendall would time out on a slow link that is making progress
                rest = memoryview(rest)[self.socket.send(rest) :]

    def read(self) -> Message:
        while True:
            message = _decode(self.read_bytes, self.limits, self.checked)
            if message.header["kind"] == "refused":
                raise RefusedError(str(message.header.get("reason")))
            if message.header["kind"] != "ping":
                return message

    def read_bytes(self, size: int) -> np.ndarray:
        buffer = _buffer(size)
        rest = buffer.data
        while rest:
            if self.deadline < math.inf:
                self.socket.settimeout(max(self.deadline - time.monotonic(), 1e-6))
            if not (count := self.socket.recv_into(rest)) or time.monotonic() > self.deadline:
                raise ConnectionError("the connection closed")
            rest = rest[count:]
        return buffer

    def finish(self, *last_words: Any) -> None:
        self.last_words = list(last_words)
        self.outbox.put([None])  # wakes the writer, which then finds `last_words`

    def refuse(self, reason: str) -> None:
        if not self.writer:
            return self.write(Refused(reason))
        self.finish(Refused(reason))  # the writer may be in the middle of a frame
        self.deadline = time.monotonic() + HANDSHAKE_SECS
        self.read_bytes(self.limits[1])  # until the peer has read it and gone

    def hang_up(self) -> None:
        """Wakes both threads, from any thread."""
        self.finish()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        if self.writer:
            self.writer.join()
        self.socket.close()

    def _write_all(self, heartbeat: float) -> None:
        def next_messages() -> Iterable:
            with contextlib.suppress(queue.Empty):
                return self.outbox.get(timeout=heartbeat)
            return [Message({"kind": "ping"})]

        try:
            for message in itertools.chain.from_iterable(iter(next_messages, None)):
                if self.last_words is not None:
                    break
                self.write(message)
            for message in self.last_words or ():
                self.write(message)
            self.socket.shutdown(socket.SHUT_WR)
        except BaseException as error:  # the reader then fails too, and so the owner hears of it
            self.hang_up()
            if not isinstance(error, OSError):
                raise


class Client:
    """A worker's end of one connection. `hello` introduces it; `welcome` describes the run.

    `receive` gives {"kind": "weights", "version"} with every tensor of the model as its arrays,
    {"kind": "tickets", "tickets"}, and at last {"kind": "done"}. It raises RefusedError if the
    trainer turns the worker away or fails, and another OSError if it is worth reconnecting.
    """

    def __init__(self, address: str, hello: dict[str, Any], checked: bool = True) -> None:
        key = secret()
        self.has_weights = False
        self._link = Link(socket.create_connection(split_address(address), HANDSHAKE_SECS))
        self._inbox: queue.SimpleQueue[Message | BaseException] = queue.SimpleQueue()
        try:
            greet_trainer(self._link, key, checked)
            self.send({"kind": "hello", **hello})
            self.welcome = self._link.read().header  # or "done", if the run has just ended
        except BaseException:
            self._link.close()
            raise
        self._reader = spawn(self._read_all)

    def send(self, header: Any, arrays: Arrays | None = None) -> None:
        """Takes a header and its arrays, or a named message. Returns at once, from any thread."""
        message = Message(header, arrays or {}) if isinstance(header, dict) else unnamed(header)
        next(iter(_encode(message)))  # so that it is the caller who gets any error
        self._link.outbox.put([message])

    def receive(self, wait: bool = True) -> Message | None:
        if not wait and self._inbox.empty():
            return None
        if isinstance(item := self._inbox.get(), BaseException):
            raise item
        return item

    def close(self, *last_words: Crashed) -> None:
        if last_words:
            self._link.finish(*last_words)
            self._reader.join(HANDSHAKE_SECS)
        self._link.hang_up()
        self._reader.join()

    def _read_all(self) -> None:
        tensors: dict[str, Future[np.ndarray]] = {}
        cores = ThreadPoolExecutor(DELTA_THREADS)
        tickets = []
        try:
            while (message := self._link.read()).header["kind"] != "done":
                if message.header["kind"] not in _KINDS:  # the trainer may be newer
                    continue
                match named(message):
                    case Tensor(name) as tensor:
                        old = tensors[name].result() if name in tensors else None
                        tensors[name] = cores.submit(patched, old, tensor)
                    case WeightsMessage():
                        whole = {name: tensor.result() for name, tensor in tensors.items()}
                        self.has_weights = True
                        self._inbox.put(Message(message.header, whole))
                    case TicketMessage(more=more):
                        tickets.append(message.header)
                        if not more:  # tickets that were issued together start together
                            self._inbox.put(Message({"kind": "tickets", "tickets": tickets}))
                            tickets = []
            self._inbox.put(message)
        except BaseException as error:
            self._inbox.put(error)
        finally:
            cores.shutdown(cancel_futures=True)
            self._link.close()
