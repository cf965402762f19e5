"""The trainer's side of the conversation, over real loopback sockets."""

import contextlib
import json
import pickle
import socket
import time

import numpy as np
import pytest
from helpers import OPEN, make_episode, until
from proxy import Proxy
from tandem_rl.addons.user_code import importing as user_code
from tandem_rl.joining import Connection
from tandem_rl.scheduling import dispatch
from tandem_rl.scheduling import server as serving
from tandem_rl.scheduling.tickets import Tickets
from tandem_rl.scheduling.weights import Publisher
from test_comms import HELLO, frame

import comms
from comms import Message, RefusedError
from tandem_rl import episode
from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.tasks import problems


@pytest.fixture
def serve():
    def serve(timeout=30, weights=None, **settings):
        config = Config(
            dataset="builtin:sums", batch_size=1, num_generations=2, max_staleness=0, **settings
        )
        server = OPEN.enter_context(
            contextlib.closing(serving.Server("127.0.0.1:0", timeout, print))
        )
        job = dispatch.Job(config, user_code.fingerprints(config), {}, 10, {}, "float32", "")
        tickets = Tickets(config, problems.training(config), None, 0, config.max_steps)
        publisher = Publisher({"base": np.ones(3, np.float32)})
        dispatcher = dispatch.Dispatcher(server, publisher, job, tickets)
        dispatcher.publish(0, weights or {"w": np.zeros(5000, np.float32)})
        server.start(dispatcher.hear)
        return server, dispatcher

    return serve


def Client(address, hello):
    return OPEN.enter_context(contextlib.closing(comms.Client(address, hello)))


def result(dispatcher, ticket=0):
    """As the trainer waits."""
    return next(filter(None, (dispatcher.take(ticket, 0.05) for _ in range(1000))))


def join(server, **hello):
    client = Client(server.address, HELLO | hello)
    return client, client.receive(), client.receive().header["tickets"][0]


def group(number=0, version=0, count=2, **changes):
    facts, joined = episode.to_wire([make_episode([1, 2], [3], reward=1.0)] * count)
    facts = [fact | {k: v for k, v in changes.items() if k not in joined} for fact in facts]
    joined |= {k: np.tile(v, count) for k, v in changes.items() if k in joined}
    return {"kind": "group", "ticket": number, "version": version, "episodes": facts}, joined


def dial(server):
    return socket.create_connection(comms.split_address(server.address), timeout=20)


def silent_peer(server):
    """Authenticates, and then neither reads nor sends heartbeats."""
    link = comms.Link(dial(server))
    nonces = link.read().header["nonce"], "n"
    proof = comms._proof(comms.secret(), "worker", nonces)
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
    assert dispatcher._publisher.take_sent()["bytes_synced"] > 20000
    dispatcher.publish(1, {"w": new})
    second = client.receive()
    assert 0 < dispatcher._publisher.take_sent()["bytes_synced"] < 400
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
        (group(versions=[[2, 1]]), "versions must be published"),
        (group(versions=[[3, 0]]), "versions must be"),
        (group(tokens=np.int32([1, 2, 10])), "vocabulary"),
        (group(tokens=np.int32([1, 2, -1])), "vocabulary"),
        (group(tokens=np.float32([1, 2, 3])), "int32"),
        (group(tokens=np.int32([1, 2])), "shape"),
        (group(mask=np.uint8([1, 0, 1])), "mask"),
        (group(logprobs=np.float32([0, 0, np.nan])), "finite"),
        (group(branches=[[2, 2]]), "must follow an earlier token"),
        (group(branches=[[2, -1]]), "or be a prompt"),
        (group(reward="1"), "reward"),
        (group(status="fine"), "status"),
        (group(messages=json.loads('[{"a": ' * 300 + "1" + "}]" * 300)), "nested"),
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
    assert until(lambda: dispatcher.holders(0) == [1])
    client, _, order = join(server)
    assert order["ticket"] == 0
    assert dispatcher.take(0, timeout=2.5) is None
    client.send(*group())
    assert dispatcher.take(0, 20).worker == client.welcome["index"]
    frozen.socket.close()


def test_a_worker_that_does_not_read_delays_nobody(serve):
    server, dispatcher = serve(timeout=600, weights={"w": np.ones(2**23, np.float32)})
    stuck = silent_peer(server)
    assert until(lambda: dispatcher.connected())
    dispatcher.publish(1, {"w": np.zeros(2**23, np.float32)})
    assert Client(server.address, HELLO).receive().header["version"] == 1
    stuck.socket.close()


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
    monkeypatch.setattr(comms, "HANDSHAKE_SECS", 2)
    server, _ = serve()
    idle = [dial(server) for _ in range(300)]
    assert join(server)[2]["ticket"] == 0
    for sock in idle:
        with sock:
            assert len(sock.makefile("rb").read()) < 200  # a challenge, and then the end


def test_a_wrong_secret_or_other_code_is_refused(serve, monkeypatch):
    server, _ = serve()
    with pytest.raises(RefusedError, match=r"no --task or --reward file.*--task swe"):
        Client(server.address, HELLO | {"code": ["--task swe"]})
    monkeypatch.setenv("TANDEM_TOKEN", "another")
    with pytest.raises(RefusedError, match="TANDEM_TOKEN"):
        Client(server.address, HELLO)


def test_a_flipped_bit_in_either_direction_ends_only_that_connection(serve):
    server, dispatcher = serve()
    link = OPEN.enter_context(contextlib.closing(Proxy(server.address)))
    client, *_ = join(link)
    link.flips["to trainer"] = 1
    client.send(*group())
    with pytest.raises(ConnectionError):
        client.receive()
    assert dispatcher.take(0, 0) is None
    client, *_ = join(link)
    link.flips["to worker"] = 1
    dispatcher.publish(1, {"w": np.ones(5000, np.float32)})
    with pytest.raises(ConnectionError, match="damaged"):
        client.receive()


def test_a_worker_that_pings_but_never_answers_shares_its_ticket(serve, monkeypatch):
    monkeypatch.setattr("tandem_rl.scheduling.ledger.SLOW_AT_FIRST", 0.2)
    server, dispatcher = serve()
    stuck, *_ = join(server)
    other = Client(server.address, HELLO)
    other.receive()
    assert until(lambda: dispatcher.take(0, 0.05) or len(dispatcher.holders(0)) == 2)
    other.send(*group())
    assert result(dispatcher).worker == other.welcome["index"]
    stuck.send(*group())  # late, and no error
    assert until(lambda: dispatcher.delivered[stuck.welcome["index"]])


def test_a_link_that_always_breaks_backs_off_and_holds_no_ticket(serve):
    server, dispatcher = serve(weights={"w": np.ones(10**6, np.float32)})
    link = OPEN.enter_context(contextlib.closing(Proxy(server.address, most_bytes=10**5)))
    joiner, pauses = Connection(Config(trainer=link.address)), []

    def pause(seconds):
        pauses.append(seconds)
        assert not dispatcher.holders(0)
        return len(pauses) > 9

    joiner.stopping.wait = pause
    joiner.work(lambda client, welcome: client.receive())
    assert pauses == sorted(pauses) and pauses[-1] == 30
    assert join(server)[2]["seed"] == [0, 0]  # still the first attempt: no row was blamed


def test_a_worker_that_has_joined_outlasts_many_damaged_handshakes(serve):
    server, _ = serve()
    joiner, joins = Connection(Config(trainer=server.address)), []
    connect, damaged = comms.Client, iter([False, *[True] * 5, False])

    def sometimes_damaged(*args, **options):
        if next(damaged):
            raise comms.ProtocolError("the peer does not speak Tandem's protocol")
        return connect(*args, **options)

    def lose_the_first_connection(client, welcome):
        joins.append(welcome.index)
        if len(joins) == 1:
            raise ConnectionError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comms, "Client", sometimes_damaged)
        joiner.work(lose_the_first_connection)
    assert len(joins) == 2


def test_a_run_ends_with_the_workers_error_only_after_a_long_outage(serve, monkeypatch):
    monkeypatch.setattr("tandem_rl.scheduling.tickets.FIRST_OUTAGE_SECS", 1)
    server, dispatcher = serve()
    client, _, order = join(server)
    started = time.monotonic()
    with pytest.raises(UserError, match=r"(?s)every ticket keeps failing.*out of cheese"):
        client.send(comms.Failed(order["ticket"], "out of cheese"))
        while not dispatcher.take(0, 0.02):
            if message := client.receive(wait=False):
                client.send(comms.Failed(message.header["tickets"][0]["ticket"], "out of cheese"))
    assert time.monotonic() > started + 1


def test_workers_of_one_host_get_a_device_each_whoever_joins_between(serve):
    server, _ = serve(local_workers=0)
    hosts = [Client(server.address, HELLO | {"about": {"host": name}}) for name in "aba"]
    assert [(c.welcome["index"], c.welcome["seat"]) for c in hosts] == [(0, 0), (1, 0), (2, 1)]


def test_a_different_helper_file_is_refused_and_a_fork_is_warned_of(serve, tmp_path, capsys):
    for host, value in (("a", 1), ("b", -1)):
        (tmp_path / host).mkdir()
        (tmp_path / host / "reward.py").write_text("from helper import score")
        (tmp_path / host / "helper.py").write_text(f"score = lambda **row: [{value}]")
    server, _ = serve(reward=(f"{tmp_path}/a/reward.py:score",))
    same, other = (
        Connection(Config(reward=(f"{tmp_path}/{h}/reward.py:score",)))._hello for h in "ab"
    )
    with pytest.raises(RefusedError, match=r"helper\.py"):
        Client(server.address, other)
    Client(server.address, same)
    assert "source differs" not in capsys.readouterr().err
    Client(server.address, same | {"about": same["about"] | {"source": "a fork's"}})
    assert "source differs" in capsys.readouterr().err
