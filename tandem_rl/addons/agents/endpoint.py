"""One episode's HTTP endpoint, on loopback. It has no thread: whoever waits, serves."""

import contextlib
import http.client
import json
import os
import resource
import secrets
import socket
import urllib.request
from typing import BinaryIO

from tandem_rl.addons.agents.completions import Json, RequestError
from tandem_rl.console import FatalError

_MOST_BYTES = 2**26  # of one request's body
_CLIENT_SECS = 30.0  # that a client may take to send or to read
_FILES_EACH = 3  # an endpoint's listener, and both ends of a connection
_FILES_SPARE = 64  # for the rest of the worker
_MODELS = {
    "object": "list",
    "data": [{"id": "tandem", "object": "model", "created": 0, "owned_by": "you"}],
}
_open: set["Endpoint"] = set()


def _raise_file_limit() -> None:
    """Without this, the first to run out of descriptors might be anything, and say anything."""
    wanted = (len(_open) + 1) * _FILES_EACH + _FILES_SPARE
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if wanted > hard:
        raise FatalError(
            f"{len(_open) + 1} agents at once need more open files than `ulimit -n` of {hard}; "
            "raise that limit, or lower --decode_slots"
        )
    if 3 * wanted > soft:  # an async agent's loop takes more
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 6 * wanted), hard))


def _bypass_proxies() -> None:
    """Clients would send a request for loopback, with its key, to http_proxy."""
    proxies = urllib.request.getproxies()
    direct = proxies.pop("no", "")
    if proxies and direct != "*" and "127.0.0.1" not in direct.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},127.0.0.1".lstrip(",")


class Endpoint:
    def __init__(self) -> None:
        _raise_file_limit()
        _bypass_proxies()
        _open.add(self)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.02)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/v1"
        self.key = f"sk-{secrets.token_hex(24)}"
        self._asking: socket.socket | None = None  # the connection that awaits an answer
        self._body = b""  # of its request
        self._missed: tuple | None = None  # a body whose client timed out, and the answer to it

    def poll(self) -> bytes | None:
        """The body of a request, if one comes soon. It, or a RequestError, needs an `answer`."""
        try:
            self._asking = asking = self._listener.accept()[0]
        except TimeoutError:
            return None
        asking.settimeout(_CLIENT_SECS)
        try:
            with asking.makefile("rb") as stream:
                route, self._body = self._read(stream)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RequestError(
                f"this is not an HTTP request with a Content-Length: {error}"
            ) from None
        if route == "GET /v1/models":
            self.answer(_MODELS)
            return None
        if route != "POST /v1/chat/completions":
            raise RequestError(
                f"{route:.80} is not served; use chat completions, POST /v1/chat/completions", 404
            )
        if self._missed and self._missed[0] == self._body:  # so this is the client's retry
            self.answer(*self._missed[1:])
            return None
        return self._body

    def _read(self, stream: BinaryIO) -> tuple[str, bytes]:
        method, path, _ = stream.readline(2**16).decode().split()
        headers = http.client.parse_headers(stream)
        if not 0 <= (length := int(headers.get("Content-Length", 0))) <= _MOST_BYTES:
            raise RequestError(f"a request may have {_MOST_BYTES} bytes", 413)
        body = stream.read(length)
        given = headers.get("Authorization", "")
        if not secrets.compare_digest(given.encode(), f"Bearer {self.key}".encode()):
            raise RequestError("use the api_key that play was given", 401, "invalid_api_key")
        return f"{method} {path.partition('?')[0]}", body

    def answer(self, content: Json | list[Json], status: int = 200) -> None:
        """A list is sent as server-sent events. If nobody is waiting, nothing happens."""
        asking = self._asking
        self._asking = None
        kind = "application/json"
        text = json.dumps(content)
        if isinstance(content, list):
            events = [*map(json.dumps, content), "[DONE]"]
            kind = "text/event-stream"
            text = "".join(f"data: {event}\n\n" for event in events)
        head = f"HTTP/1.1 {status} {http.client.responses[status]}\r\nConnection: close\r\n"
        head += f"Content-Type: {kind}\r\nContent-Length: {len(text)}\r\n\r\n"
        if asking:
            with asking, contextlib.suppress(OSError):
                self._missed = (self._body, content, status) if _has_left(asking) else None
                asking.sendall((head + text).encode())

    def close(self) -> None:
        _open.discard(self)
        self._listener.close()


def _has_left(client: socket.socket) -> bool:
    client.settimeout(0)
    try:
        return not client.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    finally:
        client.settimeout(_CLIENT_SECS)
