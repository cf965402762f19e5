"""Connects the ledger to the network: admits workers, hands out tickets and checks results.

Each worker's reading thread calls `hear`, so workers stay busy while the trainer computes.
"""

import dataclasses
import itertools
import threading
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import comms
from tandem_rl import episode, user_code
from tandem_rl.config import Config
from tandem_rl.console import UserError, one_line, say, warn
from tandem_rl.data.problems import Problems
from tandem_rl.episode import Episode, Group
from tandem_rl.run import patience
from tandem_rl.run.metrics import LONE_EPISODES
from tandem_rl.scheduling.ledger import STRIKES, Ledger, Order, Ticket
from tandem_rl.scheduling.server import Left, Server
from tandem_rl.scheduling.weights import Publisher, Recipient

MAX_ATTEMPTS = 1000  # rows in a row that count as "none will do"
RECENT_ROWS = 100  # whose fates tell whether failures are widespread
# The workers of the first two releases refuse flags that they do not know. No worker needs the
# trainer's local flags, so newer ones are never sent.
_UNKNOWN_TO_BOTH = ["memory_gb", "attention"]
_UNKNOWN_TO_FIRST = (
    "pass_reward dataset_config dataset_split eval_split prompt_template chat_template "
    "policy_loss dynamic_sampling swe_images"
).split()


@dataclass(frozen=True)
class Job:
    """What the workers are asked to do."""

    config: Config
    problems: Problems | None
    held_out: Problems | None
    code: user_code.Fingerprints
    model: dict[str, Any]  # its config.json
    chat: dict[str, Any]
    dtype: str
    began: str


@dataclass
class _Peer:
    index: int
    address: str
    host: str
    seat: int
    room: int
    has: Recipient = field(default_factory=Recipient)
    last_words: str = ""


class Dispatcher:
    def __init__(
        self, server: Server, publisher: Publisher, job: Job, step: int, last_step: int
    ) -> None:
        c = job.config
        self._server, self._publisher, self._job = server, publisher, job
        self._ledger = Ledger[Group](
            c.batch_size, c.num_generations, c.max_staleness, step, last_step
        )
        self._changed = threading.Condition()  # guards everything here
        self._peers: dict[int, _Peer] = {}
        self._fatal: BaseException | None = None
        self._source, self._said = user_code.own_source(), set[str]()
        self._bad_rows: dict[int, list[int]] = defaultdict(list)  # that each open ticket drew
        self._tied: dict[int, list[Group]] = defaultdict(list)  # likewise
        self._fates: deque[tuple[tuple[Problems, int], bool]] = deque(maxlen=RECENT_ROWS)  # bad?
        self._failing_since: float | None = None
        self.delivered = Counter[int]()  # results, by worker index

    # For the trainer

    def publish(self, version: int, weights: comms.Arrays) -> None:
        with self._changed:
            self._publisher.publish(version, weights)
            for number, peer in self._peers.items():
                self._server.send(number, self._publisher.catch_up(peer.has))
            self._ledger.publish(version)
            self._hand_out()

    def evaluate(self) -> range:
        with self._changed:
            tickets = self._ledger.evaluate(len(self._job.held_out or ()))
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
                    self._ledger.join(number, peer.room)
            case comms.Group(), _Peer() if number in self._ledger.workers:
                self._accept(number, message)
            case comms.Failed(ticket, error), _Peer() if number in self._ledger.workers:
                self._fail(number, ticket, str(error))
            case comms.Crashed(error), _Peer() as peer:
                peer.last_words = str(error)
            case Left(reason), _Peer():
                self._lose(number, reason)
            case Left(), None:
                pass
            case _:
                raise comms.RefusedError(f"no such message as {type(message).__name__} is expected")

    def _admit(self, number: int, address: str, hello: comms.Hello) -> None:
        job, about, index = self._job, hello.about or {}, hello.index
        self._compare_code(hello.code, about)
        if hello.room < 1 or (index or 0) < 0:
            raise comms.RefusedError("cannot join: index must be 0 or more, and room 1 or more")
        host = f"{address} {about.get('host')}"
        if index is None:
            unused = itertools.count(job.config.local_workers)
            index = next(i for i in unused if i not in self.connected())
        seats = {peer.seat for peer in self._peers.values() if peer.host == host}
        if address in ("127.0.0.1", "::1"):
            seats |= {*range(job.config.local_workers)}
        seat = next(i for i in itertools.count() if i not in seats)
        seat = seat if hello.index is None else hello.index
        self._peers[number] = peer = _Peer(index, address, host, seat, hello.room)
        unsent = _UNKNOWN_TO_BOTH if "source" in about else _UNKNOWN_TO_BOTH + _UNKNOWN_TO_FIRST
        settings = {
            name: x for name, x in dataclasses.asdict(job.config).items() if name not in unsent
        }
        welcome = comms.Welcome(index, settings, job.model, job.chat, job.dtype, seat, job.began)
        self._server.send(number, [welcome])
        self._server.send(number, self._publisher.catch_up(peer.has))
        if not about.get("says_ready"):  # or else it holds no ticket until it has the weights
            self._ledger.join(number, hello.room)

    def _compare_code(self, code: list, about: dict[str, Any]) -> None:
        ours = self._job.code
        theirs = user_code.Fingerprints(code, about.get("imports", ours.imports))
        if theirs != ours and about.get("local"):
            self._warn_once(
                "a --task or --reward file was edited; restarted workers run the new one"
            )
        elif theirs != ours:
            part = theirs.code == ours.code
            raise comms.RefusedError(
                f"cannot join: the run has {ours[part] or 'no --task or --reward file'}, but this "
                f"worker has {theirs[part] or 'none'}. A worker only runs code that it was given "
                "itself: give it the trainer's --task and --reward, and the same files"
            )
        if about.get("source") != self._source:
            self._warn_once(
                "a worker's source differs from this trainer's. If either is a fork, the fields "
                "that it adds to episodes may be missing: run the same Tandem on every host"
            )

    def _accept(self, number: int, sent: comms.Group) -> None:
        order = self._ledger.workers[number].orders.get(sent.ticket)
        try:
            episodes = self._checked(sent, order) if order else []
            ticket = self._ledger.deliver(number, sent.ticket, sent.version, time.monotonic())
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise comms.RefusedError(f"bad group message: {reason}") from None
        index = self._peers[number].index
        self.delivered[index] += 1
        self._failing_since = None
        if not ticket:
            return
        problems, row = self._problem(ticket)
        if episodes:
            self._fates.append(((problems, row), False))
        else:
            limit = f"--max_prompt_length {self._job.config.max_prompt_length}"
            self._warn_once(
                f"rows of {problems.name} that are over {limit} are skipped and counted"
            )
            if ticket.held_out_row is None:
                return self._retry(ticket, f"no prompt tried in {problems.name} fits {limit}")
        group = Group(ticket.number, row, index, sent.version, episodes, attempt=ticket.attempt)
        group.idle_seconds = float(sent.idle_seconds)
        may_redraw = ticket.number >= 0 and self._job.config.dynamic_sampling
        if group.is_tied and len(self._tied.get(ticket.number, ())) < may_redraw:
            self._tied[ticket.number].append(group)
            return self._ledger.retry(ticket)
        group.bad_rows = tuple(self._bad_rows.pop(ticket.number, ()))
        group.replaced = tuple(self._tied.pop(ticket.number, ()))
        group.skipped = ticket.attempt - len(group.bad_rows) - len(group.replaced)
        self._ledger.close(ticket, group)

    def _checked(self, sent: comms.Group, order: Order) -> list[Episode]:
        c = self._job.config
        episodes = episode.from_wire(sent.episodes, sent.arrays, self._job.model["vocab_size"])
        if len(episodes) not in (0, order.ticket.episodes):
            raise ValueError(f"ticket {sent.ticket} needs {order.ticket.episodes} episodes")
        for e in episodes:
            if e.sampled and e.prompt_length > c.max_prompt_length:
                raise ValueError("a prompt is over --max_prompt_length")
            if len(e.tokens) - e.prompt_length > c.max_response_length:
                raise ValueError("a reply is over --max_response_length")
            if not all(sent.version <= used <= self._ledger.version for _, used in e.versions):
                raise ValueError(
                    "an episode's versions must be published, and none below its group's"
                )
        return episodes

    # Faults

    def _fail(self, number: int, ticket: int, error: str) -> None:
        state, index = self._ledger.workers[number], self._peers[number].index
        trusted = state.strikes < STRIKES
        self._ledger.fail(number, ticket, error, time.monotonic())
        if trusted:
            last_line = error.strip().rpartition("\n")[2]
            warn(f"ticket {ticket} failed on worker {index}: {one_line(last_line):.300}")
        if trusted and state.strikes >= STRIKES:
            warn(f"worker {index} keeps failing, so it is set aside until it passes a test ticket")
        self._note_failure(f"Worker {index} said:\n{error}")

    def _lose(self, number: int, reason: str) -> None:
        peer = self._peers[number]
        why = peer.last_words or f"its workers vanish; the last was {peer.index} ({reason})"
        rows = sorted({self._problem(ticket)[1] for ticket in self._ledger.leave(number, why)})
        del self._peers[number]
        if self._ledger.open:
            handover = f"; rows {rows!s:.200} go to others" if rows else ""
            say(f"worker {peer.index} left ({one_line(reason):.300}){handover}")
        if peer.last_words:
            self._note_failure(f"Worker {peer.index} crashed:\n{peer.last_words}")

    def _note_failure(self, error: str) -> None:
        """Ends the run if nothing but failures has come back for a long time."""
        now, workers = time.monotonic(), self._ledger.workers.values()
        self._failing_since = self._failing_since or now
        limit = patience.outage_secs(has_worked=bool(self.delivered))
        if now - self._failing_since > limit and all(w.strikes >= STRIKES for w in workers):
            raise UserError(f"every ticket keeps failing, and has for {limit} s. {error}")

    def _replace_bad_rows(self) -> None:
        while self._ledger.bad:
            ticket = self._ledger.bad.pop()
            problems, row = self._problem(ticket)
            fate = "replaced" if ticket.held_out_row is None else "counted as a miss"
            last_line = one_line(ticket.error.strip().rpartition("\n")[2])
            what = f"row {row} of {problems.name} keeps failing"
            self._warn_once(f"{what}, so it is {fate}: {last_line:.300}")
            self._fates.append(((problems, row), True))
            why = f"most rows of {problems.name} keep failing. Row {row}:\n{ticket.error}"
            why += "" if ticket.held_out_row is None else LONE_EPISODES
            tried = len(dict(self._fates))
            if patience.is_widespread(tried - len(self._good_rows()), tried, len(problems)):
                raise UserError(why)
            if ticket.held_out_row is None:
                self._bad_rows[ticket.number].append(row)
                self._retry(ticket, why)
            else:
                failed = [Episode(status="failed", error=ticket.error)]
                group = Group(ticket.number, row, -1, self._ledger.version, failed, 0, (row,))
                self._ledger.close(ticket, group)

    def _good_rows(self) -> list[tuple[Problems, int]]:
        return list(dict.fromkeys(row for row, is_bad in self._fates if not is_bad))

    def _retry(self, ticket: Ticket, why_not: str) -> None:
        # Each tied group shows that some row will do, and begins the count again.
        tied = self._tied.get(ticket.number)
        in_vain = ticket.attempt - (tied[-1].attempt + 1 if tied else 0)
        if in_vain >= min(len(self._problem(ticket)[0]) + patience.BAD_ROWS, MAX_ATTEMPTS):
            raise UserError(why_not)
        self._ledger.retry(ticket)

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            warn(message)
        self._said.add(message)

    # To workers

    def _problem(self, ticket: Ticket) -> tuple[Problems, int]:
        job = self._job
        if job.held_out and ticket.held_out_row is not None:
            return job.held_out, job.held_out.usable[ticket.held_out_row]
        problems = job.problems or job.held_out
        assert problems
        if ticket.is_probe:
            good = self._good_rows() or [
                (problems, problems.draw(job.config.seed, -ticket.number, 1))
            ]
            return good[ticket.number % len(good)]
        return problems, problems.draw(job.config.seed, ticket.number, ticket.attempt)

    def _hand_out(self) -> None:
        self._replace_bad_rows()
        c, by_worker = self._job.config, defaultdict(list)
        for worker, ticket, _ in self._ledger.assign(time.monotonic()):
            problems, row = self._problem(ticket)
            temperature = c.temperature if ticket.held_out_row is None else 0.0
            number = abs(ticket.number) if ticket.held_out_row is None else 0  # probes differ too
            seed = [c.seed, number, *[ticket.attempt] * bool(ticket.attempt)]
            step = ticket.number // c.batch_size if ticket.number >= 0 else self._ledger.version
            epoch = step * c.batch_size / len(self._job.problems or problems)
            order = ticket.number, problems[row], ticket.episodes, temperature, seed
            by_worker[worker].append(
                comms.Ticket(*order, more=True, progress={"global_step": step, "epoch": epoch})
            )
        for worker, tickets in by_worker.items():
            tickets[-1].more = False
            self._server.send(worker, tickets)
