"""Connects the ledger to the network: admits workers, hands out tickets and checks results.

It runs on its own thread, so workers stay busy while the trainer computes.
"""

import itertools
import queue
import threading
import time
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tandem_rl import episode, user_code
from tandem_rl.config import Config
from tandem_rl.console import UserError, say, warn
from tandem_rl.data.problems import Problems
from tandem_rl.episode import Group
from tandem_rl.scheduling.ledger import Ledger, Ticket

MAX_DRAWS = 1000  # over-long prompts in a row that count as "none fits"


class Server(Protocol):
    """The part of comms.Server that is used here."""

    events: queue.Queue

    def admit(self, peer: int, welcome: dict[str, Any]) -> None: ...
    def send(self, peer: int, header: dict[str, Any]) -> None: ...
    def refuse(self, peer: int, reason: str) -> None: ...
    def publish(self, version: int, tensors: dict[str, np.ndarray]) -> None: ...


@dataclass(frozen=True)
class Job:
    """What the workers are asked to do."""

    config: Config
    problems: Problems | None
    held_out: Problems | None
    vocabulary: int
    welcome: dict[str, Any]  # the run's config, the model's config and its tokenizer


class Dispatcher:
    def __init__(self, server: Server, job: Job, step: int) -> None:
        c = job.config
        self._server, self._job, self._code = server, job, user_code.fingerprints(c)
        self._ledger = Ledger[Group](
            c.batch_size, c.num_generations, c.max_staleness, step, c.max_steps
        )
        self._changed = threading.Condition()  # guards everything here
        self._failure: BaseException | None = None
        self._warned_of_length, self._outage_ends = False, 0.0
        self.workers: dict[int, int] = {}  # the index of each admitted peer
        self.productive: set[int] = set()  # indices that delivered, until a reader clears them
        threading.Thread(target=self._run, daemon=True).start()

    def publish(self, version: int, weights: dict[str, np.ndarray]) -> None:
        with self._changed:
            self._server.publish(version, weights)
            self._ledger.publish(version)
            self._hand_out()

    def evaluate(self) -> range:
        with self._changed:
            tickets = self._ledger.evaluate(len(self._job.held_out or ()))
            self._hand_out()
            return tickets

    def take(self, ticket: int, timeout: float) -> Group | None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or ticket in self._ledger.results, timeout)
            if self._failure:
                raise self._failure
            return self._ledger.results.pop(ticket, None)

    def holder(self, number: int) -> int | None:
        with self._changed:
            ticket = self._ledger.open.get(number)
            return None if not ticket or ticket.holder is None else self.workers[ticket.holder]

    def _run(self) -> None:
        while True:
            peer, header, arrays = self._server.events.get()
            with self._changed:
                try:
                    self._handle(peer, header, arrays)
                    self._hand_out()
                except BaseException as error:
                    self._failure = self._failure or error
                self._changed.notify_all()

    def _handle(self, peer: int, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        kind = header["kind"]
        try:
            if kind == "hello" and peer not in self.workers:
                self._admit(peer, header)
            elif peer not in self.workers:
                return  # it was refused, and these are its last words
            elif kind == "group":
                self._accept(peer, header, arrays)
            elif kind == "ready":
                note = " ".join(f"{key}={header[key]!a:.200}" for key in ("devices", "thinking"))
                say(f"worker {self.workers[peer]} joined from {header['host']}: {note}")
            elif kind == "failed":
                self._fail(peer, header["ticket"], str(header["error"]))
            elif kind == "crashed":
                for ticket in [t for t in self._ledger.open.values() if t.holder == peer][:1]:
                    self._fail(peer, ticket.number, str(header["error"]))
            elif kind == "left":
                self._lose(peer, header["reason"])
            else:
                raise ValueError("no such message is expected")
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            what = "cannot join" if kind == "hello" else f"bad {kind!a:.40} message"
            self._server.refuse(peer, f"{what}: {reason}")
            self._ledger.leave(peer)
            self.workers.pop(peer, None)

    def _admit(self, peer: int, hello: dict[str, Any]) -> None:
        if hello["code"] != self._code:
            ours, theirs = (
                " ".join(code) or "no such flag" for code in (self._code, hello["code"])
            )
            raise ValueError(
                f"the run has {ours}, and the worker {theirs}. A worker only runs code that its "
                "own command line names: give it the same --task and --reward, and the same files"
            )
        index, room = hello.get("index"), hello["room"]
        if index is None:
            unused = itertools.count(self._job.config.local_workers)
            index = next(i for i in unused if i not in self.workers.values())
        if type(index) is not int or type(room) is not int or index < 0 or room < 1:
            raise ValueError("index must be 0 or more, and room 1 or more")
        self._server.admit(peer, {"kind": "welcome", "index": index, **self._job.welcome})
        self.workers[peer] = index
        self._ledger.join(peer, room)

    def _accept(self, peer: int, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        job, number, version = self._job, header["ticket"], header["version"]
        if type(number) is not int or type(version) is not int:
            raise ValueError("ticket and version must be whole numbers")
        if not (ticket := self._ledger.open.get(number)):
            return  # the first result won
        if ticket.holder != peer:
            raise ValueError(f"ticket {number} was not given to this worker")
        episodes = episode.from_wire(header["episodes"], arrays, job.config, job.vocabulary)
        if len(episodes) not in (0, ticket.episodes):
            raise ValueError(f"ticket {number} needs {ticket.episodes} episodes")
        self.productive.add(self.workers[peer])
        problems, row = self._problem(ticket)
        if not episodes:
            self._note_long_prompt(ticket, problems, row)
        if not episodes and ticket.held_out_row is None:
            return self._ledger.redraw(number)
        idle = float(header.get("idle_seconds", 0))
        group = Group(number, row, self.workers[peer], version, episodes, ticket.draw, idle)
        self._ledger.complete(number, version, group)

    def _note_long_prompt(self, ticket: Ticket, problems: Problems, row: int) -> None:
        limit = f"--max_prompt_length {self._job.config.max_prompt_length}"
        if ticket.draw >= min(len(problems), MAX_DRAWS):
            raise UserError(f"no prompt tried in {problems.name} fits {limit}; raise that limit")
        if not self._warned_of_length:
            warn(f"row {row} of {problems.name} is over {limit}; such rows are skipped and counted")
        self._warned_of_length = True

    def _fail(self, peer: int, number: int, error: str) -> None:
        self._ledger.fail(number, peer)
        if ticket := self._ledger.open.get(number):
            last_line = error.strip().rpartition("\n")[2]
            warn(f"ticket {number} failed on worker {self.workers[peer]}: {last_line}")
            self._give_up_if_hopeless(ticket, f"Worker {self.workers[peer]} said:\n{error}")

    def _lose(self, peer: int, reason: str) -> None:
        index, held = self.workers.pop(peer), self._ledger.leave(peer)
        rows = sorted({self._problem(ticket)[1] for ticket in held})
        if self._ledger.open:
            handover = f"; rows {rows} go to others" if rows else ""
            say(f"worker {index} left ({reason}){handover}")
        # One outage takes many workers, each inheriting the last one's tickets. It counts once.
        if not held or time.monotonic() < self._outage_ends:
            return
        self._outage_ends = time.monotonic() + 2 * self._job.config.heartbeat_timeout_secs
        for ticket in held:
            ticket.losses += 1
            self._give_up_if_hopeless(ticket, f"Its workers vanish; see the log of worker {index}")

    def _give_up_if_hopeless(self, ticket: Ticket, why: str) -> None:
        if self._ledger.is_hopeless(ticket):
            problems, row = self._problem(ticket)
            raise UserError(
                f"ticket {ticket.number} (row {row} of {problems.name}) keeps failing. {why}"
            )

    def _problem(self, ticket: Ticket) -> tuple[Problems, int]:
        job = self._job
        if job.held_out and ticket.held_out_row is not None:
            return job.held_out, ticket.held_out_row
        assert job.problems
        return job.problems, job.problems.draw(job.config.seed, ticket.number, ticket.draw)

    def _hand_out(self) -> None:
        config, assigned = self._job.config, self._ledger.assign()
        last = {ticket.holder: ticket for ticket in assigned}
        for ticket in assigned:
            problems, row = self._problem(ticket)
            training = ticket.held_out_row is None
            order = {
                "kind": "ticket",
                "ticket": ticket.number,
                "problem": problems[row],
                "episodes": ticket.episodes,
                "temperature": config.temperature if training else 0.0,
                "seed": [config.seed, max(ticket.number, 0)],
                "more": ticket is not last[ticket.holder],
            }
            assert ticket.holder is not None
            self._server.send(ticket.holder, order)
