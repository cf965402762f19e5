"""Frames, messages and the secret. The conversation is tested in scheduling/test_dispatch.py."""

import contextlib
import io
import json
import socket
import struct
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import comms
from comms import Client, Message, ProtocolError, RefusedError

HELLO = {"room": 99, "code": []}
MESSAGE = Message({"kind": "x", "é": [0.0019]}, {"a": np.eye(2, dtype="f"), "b": np.uint8([7])})
FRAME, CHECKED = (b"".join(comms._encode(MESSAGE, checked)) for checked in (False, True))


def decode(raw, checked=False):
    stream = io.BytesIO(raw)

    def read(size):
        assert size <= 4096
        if len(piece := stream.read(size)) < size:
            raise ConnectionError
        return np.frombuffer(piece, np.uint8)

    return comms._decode(read, (4096, 4096), checked), stream.read()


def frame(header, version=1):
    text = json.dumps(header).encode()
    return struct.pack("!4sHI", b"TNDM", version, len(text)) + text


@pytest.mark.parametrize("checked", [False, True])
def test_a_frame_round_trips_and_leaves_what_follows(checked):
    message, rest = decode((CHECKED if checked else FRAME) + b"next", checked)
    assert (message.header, rest) == (MESSAGE.header, b"next")
    np.testing.assert_equal(message.arrays, MESSAGE.arrays)


anything = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["uint8", "float32", "object", "a"]),
    lambda inner: st.lists(inner, max_size=3),
)


descriptions = st.tuples(st.just("a") | anything, st.just("int32") | anything, anything)


headers = st.fixed_dictionaries({"kind": st.just("x"), "arrays": st.lists(descriptions)})


mutations = st.tuples(st.integers(0, len(FRAME)), st.binary(max_size=4), st.integers(0, 4)).map(
    lambda m: FRAME[: m[0]] + m[1] + FRAME[m[0] + m[2] :]
)


@settings(max_examples=600)
@given(st.binary() | mutations | (headers | anything).map(lambda h: frame(h) + bytes(64)))
def test_any_bytes_give_a_message_or_a_protocol_error(raw):
    with contextlib.suppress(ProtocolError, ConnectionError):
        message, _ = decode(raw)
        assert isinstance(message.header["kind"], str)
        assert all(array.dtype in comms._DTYPES.values() for array in message.arrays.values())


def test_every_flipped_bit_is_a_reason_to_reconnect_and_not_to_give_up():
    for bit in range(8 * len(CHECKED)):
        damaged = bytearray(CHECKED)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ConnectionError, match="damaged"):
            decode(bytes(damaged), checked=True)


@settings(max_examples=600)
@given(st.integers(0, len(CHECKED)), st.binary(max_size=9), st.integers(0, 9))
def test_any_change_to_a_checked_frame_is_detected(at, inserted, removed):
    if not (raw := CHECKED[:at] + inserted + CHECKED[at + removed :]).startswith(CHECKED):
        with pytest.raises(ConnectionError):
            decode(raw + bytes(64) * (not CHECKED.startswith(raw.rstrip(b"\0"))), checked=True)


def test_a_message_is_checked_against_its_type_and_may_have_unknown_fields():
    hello = comms.unnamed(comms.Hello(3, []))
    assert comms.named(Message(hello.header | {"new": 1})) == comms.Hello(3, [])
    with pytest.raises(ProtocolError, match="'room'"):
        comms.named(Message(hello.header | {"room": "3"}))


def test_a_worker_refuses_a_trainer_that_only_echoes_its_proof():
    heard = []

    def impostor():
        link = comms.Link(listener.accept()[0])
        link.write(Message({"kind": "challenge", "nonce": "n"}))
        heard.append(link.read().header)
        link.write(Message(heard[0] | {"timeout": 9}))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=impostor).start()
        with pytest.raises(RefusedError, match="wrong secret"):
            Client(f"127.0.0.1:{listener.getsockname()[1]}", HELLO)
    assert "a secret for tests" not in str(heard)


def test_the_secret_file_is_private_and_stable(tmp_path, monkeypatch):
    monkeypatch.delenv("TANDEM_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert comms.secret() == comms.secret() == (tmp_path / "tandem/token").read_bytes().strip()
    (tmp_path / "tandem/token").chmod(0o644)
    with pytest.raises(RefusedError, match="chmod 600"):
        comms.secret()


def test_a_user_with_no_home_and_no_name_still_gets_a_secret(tmp_path, monkeypatch):
    for name in ("TANDEM_TOKEN", "HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert comms.secret() == next(tmp_path.glob("tandem-*/token")).read_bytes().strip()
