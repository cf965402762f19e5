"""Frames, the handshake, weights and the dispatcher's checks, over real loopback sockets."""

import contextlib
import io
import json
import pickle
import socket
import struct
import threading

import ml_dtypes
import numpy as np
import pytest
from helpers import make_episode, until
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import comms
from comms import Client, Message, ProtocolError, RefusedError
from tandem_rl import episode
from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.data import problems as data
from tandem_rl.scheduling.dispatch import Dispatcher, Job

HELLO = {"room": 99, "code": []}
FRAME = b"".join(comms._encode(Message({"kind": "x", "é": [1]}, {"a": np.eye(2, dtype="f")})))


def decode(raw):
    stream = io.BytesIO(raw)

    def read(size):
        assert size <= 4096
        if len(piece := stream.read(size)) < size:
            raise ConnectionError
        return np.frombuffer(piece, np.uint8)

    return comms._decode(read, comms._Limits(4096, 4096)), stream.read()


def frame(header, version=1):
    text = json.dumps(header).encode()
    return struct.pack("!4sHI", b"TNDM", version, len(text)) + text


def test_a_frame_round_trips_and_leaves_what_follows():
    message, rest = decode(FRAME + b"next")
    assert (message.header, rest) == ({"kind": "x", "é": [1]}, b"next")
    assert message.arrays["a"].tolist() == [[1, 0], [0, 1]]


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


@pytest.mark.parametrize("dtype, bits", [(ml_dtypes.bfloat16, np.uint16), (np.float32, np.uint32)])
@given(data=st.data())
def test_a_delta_restores_every_bit(dtype, bits, data):
    special = np.array([0.0, -0.0, np.nan, -np.nan, np.inf], dtype).view(bits).tolist()
    values = st.sampled_from(special) | st.integers(0, np.iinfo(bits).max)
    old = data.draw(arrays(bits, (2, data.draw(st.integers(1, 900))), elements=values))
    new = old.copy()
    for at, value in data.draw(st.dictionaries(st.integers(0, old.size - 1), values)).items():
        new.flat[at] = value
    kept = old.copy()
    message = comms._difference("w", old.view(dtype), new.view(dtype))
    assert sum(array.nbytes for array in message.arrays.values()) <= new.nbytes
    np.testing.assert_array_equal(comms._patch(old.view(dtype), message).view(bits), new)
    np.testing.assert_array_equal(old, kept)


def test_a_delta_on_the_wrong_base_is_caught():
    old = np.zeros(1000, np.float32)
    with pytest.raises(ConnectionError, match="checksum"):
        comms._patch(old + 1, comms._difference("w", old, old))


@pytest.fixture
def serve():
    servers = []

    def serve(timeout=30, weights=None):
        config = Config(dataset="builtin:sums", batch_size=1, num_generations=2, max_staleness=0)
        servers.append(server := comms.Server("127.0.0.1:0", timeout, print))
        dispatcher = Dispatcher(server, Job(config, data.training(config), None, 10, {}), 0)
        dispatcher.publish(0, weights or {"w": np.zeros(5000, np.float32)})
        server.start(frozen={"base": np.ones(3, np.float32)})
        return server, dispatcher

    yield serve
    for server in servers:
        server.close(None)


def join(server, **hello):
    client = Client(server.address, HELLO | hello)
    return client, client.receive(), client.receive().header["tickets"][0]


def group(number=0, version=0, count=2, **changes):
    facts, joined = episode.to_wire([make_episode([1, 2], [3], reward=1.0)] * count)
    facts = [fact | {k: v for k, v in changes.items() if k not in joined} for fact in facts]
    joined |= {k: np.tile(v, count) for k, v in changes.items() if k in joined}
    return {"kind": "group", "ticket": number, "version": version, "episodes": facts}, joined


def dial(server):
    return socket.create_connection(comms._split_address(server.address), timeout=20)


def silent_peer(server):
    """Authenticates, and then neither reads nor sends heartbeats."""
    link = comms._Link(dial(server))
    nonces = link.read().header["nonce"], "n"
    proof = comms._proof(comms._secret(), "worker", *nonces)
    for piece in comms._encode(Message({"kind": "proof", "nonce": "n", "proof": proof})):
        for byte in bytes(piece):  # a frame may arrive in any pieces
            link.socket.send(bytes([byte]))
    link.read()
    link.write(Message({"kind": "hello", **HELLO}))
    return link


def test_deltas_go_to_current_workers_and_full_copies_to_new_ones(serve):
    server, dispatcher = serve()
    client, first, _ = join(server)
    new = np.zeros(5000, np.float32)
    new[777] = -0.0
    assert server.take_synced()[0] > 20000
    dispatcher.publish(1, {"w": new})
    second = client.receive()
    assert 0 < server.take_synced()[0] < 400
    assert second.arrays["base"] is first.arrays["base"]
    assert first.arrays["w"].tobytes() != new.tobytes() == second.arrays["w"].tobytes()
    late = Client(server.address, HELLO)
    assert late.receive().arrays["w"].tobytes() == new.tobytes()
    assert (client.welcome["index"], late.welcome["index"]) == (1, 2)  # 0 is the local worker's


@pytest.mark.parametrize(
    "bad, reason",
    [
        (group(count=1), "needs 2 episodes"),
        (group(version=1), "version"),
        (group(tokens=np.int32([1, 2, 10])), "vocabulary"),
        (group(tokens=np.int32([1, 2, -1])), "vocabulary"),
        (group(tokens=np.float32([1, 2, 3])), "int32"),
        (group(tokens=np.int32([1, 2])), "shape"),
        (group(mask=np.uint8([1, 0, 1])), "mask"),
        (group(logprobs=np.float32([0, 0, np.nan])), "finite"),
        (group(reward="1"), "reward"),
        (group(status="fine"), "status"),
        (({"kind": "group"}, {}), "lacks 'ticket'"),
        (({"kind": "dance"}, {}), "no such message"),
    ],
)
def test_a_bad_group_is_refused_and_its_ticket_reissued(serve, bad, reason):
    server, dispatcher = serve()
    client, _, order = join(server)
    client.send(*bad)
    with pytest.raises(RefusedError, match=reason):
        client.receive()
    other, _, again = join(server)
    assert again == order
    other.send(*group())
    assert len(dispatcher.take(0, 20).episodes) == 2


def test_a_frozen_worker_loses_its_ticket_but_a_quiet_one_does_not(serve):
    server, dispatcher = serve(timeout=1)
    frozen = silent_peer(server)
    assert until(lambda: dispatcher.holder(0) == 1)
    client, _, order = join(server)
    assert order["ticket"] == 0
    assert dispatcher.take(0, timeout=2.5) is None
    client.send(*group())
    assert dispatcher.take(0, 20).worker == client.welcome["index"]
    frozen.socket.close()


def test_a_worker_that_does_not_read_delays_nobody(serve):
    server, dispatcher = serve(timeout=600, weights={"w": np.ones(2**23, np.float32)})
    stuck = silent_peer(server)
    assert until(lambda: dispatcher.workers)
    dispatcher.publish(1, {"w": np.zeros(2**23, np.float32)})
    assert Client(server.address, HELLO).receive().header["version"] == 1
    stuck.socket.close()


def test_a_ticket_that_keeps_failing_ends_the_run_with_the_workers_error(serve):
    server, dispatcher = serve()
    client, *_ = join(server)
    for _ in range(3):
        client.send({"kind": "failed", "ticket": 0, "error": "out of cheese"})
    with pytest.raises(UserError, match="out of cheese"):
        dispatcher.take(0, 20)


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_strangers_are_told_why_and_nothing_runs(serve, tmp_path):
    server, _ = serve()
    for raw, reason in [
        (pickle.dumps(Bomb(tmp_path / "ran"))[:10], b"does not speak"),
        (frame({}, version=2)[:10], b"version 2"),
        (frame("x" * 5000)[:10], b"over the limit of 4096"),
        (frame({"kind": "proof", "arrays": [["a", "uint8", [1]]]}), b"over the limit of 0"),
        (frame({"kind": "hello", "arrays": [], **HELLO}), b"wrong secret"),
    ]:
        with dial(server) as sock:
            sock.sendall(raw)
            assert reason in sock.makefile("rb").read()
    with dial(server) as sock, contextlib.suppress(ConnectionError):
        sock.sendall(pickle.dumps(Bomb(tmp_path / "ran")))
        sock.makefile("rb").read()
    assert not (tmp_path / "ran").exists()
    assert join(server)[2]["ticket"] == 0


def test_idle_strangers_are_dropped_and_cannot_starve_a_worker(serve, monkeypatch):
    monkeypatch.setattr(comms, "_HANDSHAKE_SECS", 2)
    server, _ = serve()
    idle = [dial(server) for _ in range(300)]
    assert join(server)[2]["ticket"] == 0
    for sock in idle:
        with sock:
            assert len(sock.makefile("rb").read()) < 200  # a challenge, and then the end


def test_a_wrong_secret_or_other_code_is_refused(serve, monkeypatch):
    server, _ = serve()
    with pytest.raises(RefusedError, match=r"no such flag.*--task swe"):
        Client(server.address, HELLO | {"code": ["--task swe"]})
    monkeypatch.setenv("TANDEM_TOKEN", "another")
    with pytest.raises(RefusedError, match="TANDEM_TOKEN"):
        Client(server.address, HELLO)


def test_a_worker_refuses_a_trainer_that_only_echoes_its_proof():
    heard = []

    def impostor():
        link = comms._Link(listener.accept()[0])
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
    assert comms._secret() == comms._secret() == (tmp_path / "tandem/token").read_bytes().strip()
    (tmp_path / "tandem/token").chmod(0o644)
    with pytest.raises(RefusedError, match="chmod 600"):
        comms._secret()
