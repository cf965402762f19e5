"""Connects the tickets to the network: admits workers, hands out work and checks results.

Each worker's reading thread calls `hear`, so workers stay busy while the trainer computes.
"""

import dataclasses
import itertools
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import comms
from tandem_rl import episode, fingerprints
from tandem_rl.config import Config
from tandem_rl.console import Warnings, one_line, say
from tandem_rl.episode import Episode, Group
from tandem_rl.fingerprints import Fingerprints
from tandem_rl.scheduling.server import Left, Server
from tandem_rl.scheduling.tickets import Tickets
from tandem_rl.scheduling.weights import Publisher, Recipient

# The workers of the first two releases refuse flags that they do not know. No worker needs the
# trainer's local flags, so newer ones are never sent.
_UNKNOWN_TO_BOTH = ["memory_gb", "attention", "reward_workers"]
_UNKNOWN_TO_FIRST = (
    "pass_reward dataset_config dataset_split eval_split prompt_template chat_template "
    "policy_loss dynamic_sampling swe_images"
).split()


@dataclass(frozen=True)
class Job:
    """What a worker is told when it joins, and the code that it must have."""

    config: Config
    code: Fingerprints
    model: dict[str, Any]  # its config.json
    vocabulary: int
    chat: dict[str, Any]
    dtype: str
    began: str


@dataclass
class _Peer:
    index: int
    address: str
    host: str
    device_index: int  # among the workers of its host
    capacity: int  # in episodes
    weights: Recipient = field(default_factory=Recipient)
    last_words: str = ""


class Dispatcher:
    def __init__(self, server: Server, publisher: Publisher, job: Job, tickets: Tickets) -> None:
        self._server = server
        self._publisher = publisher
        self._job = job
        self._tickets = tickets
        self._ledger = tickets.ledger
        self._changed = threading.Condition()  # guards everything here
        self._peers: dict[int, _Peer] = {}
        self._fatal: BaseException | None = None
        self._source = fingerprints.of_tandem()
        self._warnings = Warnings()
        self.delivered = Counter[int]()  # results, by worker index

    # For the trainer

    def publish(self, version: int, weights: comms.Arrays) -> None:
        with self._changed:
            self._publisher.publish(version, weights)
            for number, peer in self._peers.items():
                self._server.send(number, self._publisher.catch_up(peer.weights))
            self._ledger.publish(version)
            self._hand_out()

    def evaluate(self, rows: int) -> range:
        with self._changed:
            tickets = self._ledger.evaluate(rows)
            self._hand_out()
            return tickets

    def take(self, ticket: int, timeout: float) -> Group | None:
        with self._changed:
            results = self._ledger.results
            if not self._changed.wait_for(lambda: self._fatal or ticket in results, timeout):
                self._hand_out()  # a rest may be over, or a ticket overdue
            if self._fatal:
                raise self._fatal
            return results.pop(ticket, None)

    def holders(self, number: int) -> list[int]:
        with self._changed:
            ticket = self._ledger.open.get(number)
            return sorted(self._peers[peer].index for peer in ticket.holders) if ticket else []

    def connected(self) -> set[int]:
        with self._changed:
            return {peer.index for peer in self._peers.values()}

    def _hand_out(self) -> None:
        for worker, tickets in self._tickets.assign().items():
            tickets[-1].more = False  # the worker starts them together, when it has the last
            self._server.send(worker, tickets)

    # From workers

    def hear(self, number: int, address: str, message: Any) -> None:
        with self._changed:
            try:
                self._handle(number, address, message)
                self._hand_out()
            except comms.RefusedError:
                self._ledger.leave(number)
                raise
            except Exception as error:
                self._fatal = self._fatal or error
            self._changed.notify_all()

    def _handle(self, number: int, address: str, message: Any) -> None:
        match message, self._peers.get(number):
            case comms.Hello(), None:
                self._admit(number, address, message)
            case comms.Ready(devices, thinking), _Peer() as peer:
                note = f"devices={devices!a:.200} thinking={thinking!a:.200}"
                say(f"worker {peer.index} joined from {peer.address}: {note}")
                if number not in self._ledger.workers:
                    self._ledger.join(number, peer.capacity)
            case comms.GroupMessage(), _Peer() as peer if number in self._ledger.workers:
                self._accept(number, peer.index, message)
            case comms.Failed(ticket, error), _Peer() as peer if number in self._ledger.workers:
                self._tickets.fail(number, peer.index, ticket, str(error))
            case comms.Crashed(error), _Peer() as peer:
                peer.last_words = str(error)
            case Left(reason), _Peer():
                self._lose(number, reason)
            case Left(), None:
                pass
            case _:
                raise comms.RefusedError(f"no such message as {type(message).__name__} is expected")

    def _admit(self, number: int, address: str, hello: comms.Hello) -> None:
        job = self._job
        about = hello.about or {}
        self._compare_code(hello.code, about)
        if hello.room < 1 or (hello.index or 0) < 0:
            raise comms.RefusedError("cannot join: index must be 0 or more, and room 1 or more")
        host = f"{address} {about.get('host')}"
        index = device_index = hello.index or 0
        if hello.index is None:
            local = set(range(job.config.local_workers))
            on_host = {peer.device_index for peer in self._peers.values() if peer.host == host}
            index = _first_free(self.connected() | local)
            if address in ("127.0.0.1", "::1"):
                on_host |= local
            device_index = _first_free(on_host)
        self._peers[number] = peer = _Peer(index, address, host, device_index, hello.room)
        unsent = _UNKNOWN_TO_BOTH if "source" in about else _UNKNOWN_TO_BOTH + _UNKNOWN_TO_FIRST
        settings = {
            name: x for name, x in dataclasses.asdict(job.config).items() if name not in unsent
        }
        welcome = comms.Welcome(
            index=index,
            config=settings,
            model=job.model,
            chat=job.chat,
            dtype=job.dtype,
            seat=device_index,
            began=job.began,
            understands=["branches"],
        )
        self._server.send(number, [welcome])
        self._server.send(number, self._publisher.catch_up(peer.weights))
        if not about.get("says_ready"):  # or else it holds no ticket until it has the weights
            self._ledger.join(number, hello.room)

    def _compare_code(self, code: list, about: dict[str, Any]) -> None:
        ours = self._job.code
        theirs = Fingerprints(code, about.get("imports", ours.imports))
        if theirs != ours and about.get("local"):
            self._warnings.once(
                "a --task or --reward file was edited; restarted workers run the new one"
            )
        elif theirs != ours:
            wanted, given = ours.code, theirs.code
            if wanted == given:
                wanted, given = ours.imports, theirs.imports
            raise comms.RefusedError(
                f"cannot join: the run has {wanted or 'no --task or --reward file'}, but this "
                f"worker has {given or 'none'}. A worker only runs code that it was given "
                "itself: give it the trainer's --task and --reward, and the same files"
            )
        if about.get("source") != self._source:
            self._warnings.once(
                "a worker's source differs from this trainer's. If either is a fork, the fields "
                "that it adds to episodes may be missing: run the same Tandem on every host"
            )

    def _accept(self, number: int, index: int, sent: comms.GroupMessage) -> None:
        try:
            order = self._ledger.check_result(number, sent.ticket, sent.version)
            episodes = self._checked(sent, order.ticket.episodes) if order else []
            group = Group(
                sent.ticket, row=-1, worker=index, version=sent.version, episodes=episodes
            )
            group.idle_seconds = float(sent.idle_seconds)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise comms.RefusedError(f"bad group message: {reason}") from None
        self.delivered[index] += 1
        self._tickets.deliver(number, group, sent.prompt_length)

    def _checked(self, sent: comms.GroupMessage, count: int) -> list[Episode]:
        c = self._job.config
        episodes = episode.from_wire(sent.episodes, sent.arrays, self._job.vocabulary)
        if len(episodes) not in (0, count):
            raise ValueError(f"ticket {sent.ticket} needs {count} episodes")
        for e in episodes:
            if len(e.branches) >= c.max_turns:
                raise ValueError("an episode has more branches than --max_turns")
            first, *later = map(len, e.paths())
            if e.sampled and e.prompt_length > c.max_prompt_length:
                raise ValueError("a prompt is over --max_prompt_length")
            longest = c.max_prompt_length + c.max_response_length
            if first - e.prompt_length > c.max_response_length or max(later, default=0) > longest:
                raise ValueError("a reply is over --max_response_length")
            if not all(sent.version <= used <= self._ledger.version for _, used in e.versions):
                raise ValueError(
                    "an episode's versions must be published, and none below its group's"
                )
        return episodes

    def _lose(self, number: int, reason: str) -> None:
        peer = self._peers.pop(number)
        why = peer.last_words or f"its workers vanish; the last was {peer.index} ({reason})"
        held = self._ledger.leave(number, why)
        rows = sorted({self._tickets.row_of(ticket)[1] for ticket in held})
        if self._ledger.open:
            handover = f"; rows {rows!s:.200} go to others" if rows else ""
            say(f"worker {peer.index} left ({one_line(reason):.300}){handover}")
        if peer.last_words:
            self._tickets.note_failure(f"Worker {peer.index} crashed:\n{peer.last_words}")


def _first_free(taken: set[int]) -> int:
    return next(i for i in itertools.count() if i not in taken)
