"""The ledger's tickets as problems: which row each one plays, and what becomes of bad rows.

The fault policy. A ticket that fails is played again. If it fails twice while its worker succeeds
at other work, its row is bad: the ticket draws another, and a row that has never worked is skipped
from then on. If the other work fails too, the worker is set aside until it passes a test ticket.
The run ends only if most rows are bad, or if nothing at all succeeds for a long time. ledger.py
keeps those counts. The trainer and --evaluate both go by this.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable

import comms
from tandem_rl.config import Config
from tandem_rl.console import UserError, Warnings, last_line, warn
from tandem_rl.episode import Episode, Group
from tandem_rl.run.metrics import LONE_EPISODES
from tandem_rl.scheduling.ledger import STRIKES, Ledger, Ticket
from tandem_rl.tasks.problems import Problems

OUTAGE_SECS = 900  # for which everything may fail
FIRST_OUTAGE_SECS = 60  # if nothing has ever worked, the code is most likely wrong
RECENT_ROWS = 100  # whose fates tell whether failures are widespread
BAD_ROWS = 20  # among those, this many cannot be chance
MAX_ATTEMPTS = 1000  # rows in a row that count as "none will do"

RowOf = tuple[Problems, int]


class Tickets:
    def __init__(
        self, c: Config, problems: Problems | None, held_out: Problems | None, step: int, last: int
    ) -> None:
        """`step` steps are trained already, and tickets are wanted up to step `last`."""
        self._config = c
        self._problems = problems
        self._held_out = held_out
        self.ledger = Ledger[Group](
            c.batch_size, c.num_generations, c.max_staleness, step, last, self._is_known_bad
        )
        self._good: set[RowOf] = set()  # rows that have worked
        self._bad: dict[RowOf, str] = {}  # and those that never have, with their errors
        self._recent: deque[tuple[RowOf, bool]] = deque(maxlen=RECENT_ROWS)  # (row, it worked)
        # What each open ticket drew before its present row:
        self._drew_bad: dict[int, list[int]] = defaultdict(list)
        self._drew_tied: dict[int, list[Group]] = defaultdict(list)
        self._failing_since: float | None = None
        self._warnings = Warnings()
        self.on_first_episode: Callable[[Episode], None] = lambda episode: None

    def row_of(self, ticket: Ticket) -> RowOf:
        if self._held_out and ticket.held_out_row is not None:
            return self._held_out, self._held_out.usable[ticket.held_out_row]
        problems = self._problems or self._held_out
        assert problems
        if not ticket.is_probe:
            return problems, problems.draw(self._config.seed, ticket.number, ticket.attempt)
        # A probe tests the worker, so it plays a row that is known to work, if there is one.
        if good := [row for row, worked in self._recent if worked]:
            return good[ticket.number % len(good)]
        return problems, problems.draw(self._config.seed, -ticket.number, 1)

    def assign(self) -> dict[int, list[comms.TicketMessage]]:
        """What to send to each worker now."""
        while self.ledger.bad:
            self._replace(self.ledger.bad.pop())
        c = self._config
        by_worker = defaultdict(list)
        for worker, ticket, _ in self.ledger.assign(time.monotonic()):
            problems, row = self.row_of(ticket)
            temperature = c.temperature
            seed = [c.seed, abs(ticket.number)]
            if ticket.attempt:
                seed.append(ticket.attempt)
            if ticket.held_out_row is not None:
                temperature = c.temperature if c.evaluate else 0.0
                seed = [c.seed, row]
            step = ticket.number // c.batch_size if ticket.number >= 0 else self.ledger.version
            epoch = step * c.batch_size / len(self._problems or problems)
            message = comms.TicketMessage(
                ticket.number, problems[row], ticket.episodes, temperature, seed, more=True
            )
            message.progress = {"global_step": step, "epoch": epoch}
            by_worker[worker].append(message)
        return by_worker

    # Results

    def deliver(self, worker: int, group: Group, prompt_length: int | None = None) -> None:
        """Takes a group whose row is yet to be filled in. With no episodes, it was too long."""
        ticket = self.ledger.deliver(worker, group.ticket, group.version, time.monotonic())
        self._failing_since = None
        if not ticket:
            return
        row = self.row_of(ticket)
        problems, group.row = row
        group.attempt = ticket.attempt
        if group.episodes:
            if not self._good:
                self.on_first_episode(max(group.episodes, key=lambda episode: episode.sampled))
            self._good.add(row)
            self._recent.append((row, True))
        else:
            limit = f"--max_prompt_length {self._config.max_prompt_length}"
            length = f"; row {group.row} has {prompt_length} tokens" if prompt_length else ""
            fate = "skipped" if ticket.held_out_row is None else "misses"
            self._warnings.once(
                f"rows of {problems.name} that are over {limit} are {fate}{length}", problems
            )
            if ticket.held_out_row is None:
                return self._draw_again(
                    ticket, f"no prompt tried in {problems.name} fits {limit}{length}"
                )
        redraws = self._config.dynamic_sampling if ticket.number >= 0 else 0
        tied_before = self._drew_tied[ticket.number]
        if len(tied_before) < redraws and group.is_tied(self._config.pass_reward):
            tied_before.append(group)
            return self.ledger.retry(ticket)
        group.bad_rows = tuple(self._drew_bad.pop(ticket.number, ()))
        group.replaced = tuple(self._drew_tied.pop(ticket.number, ()))
        group.skipped = ticket.attempt - len(group.bad_rows) - len(group.replaced)
        self.ledger.close(ticket, group)

    def fail(self, worker: int, name: int, number: int, error: str) -> None:
        """`name` is the worker's index, by which people know it."""
        state = self.ledger.workers[worker]
        was_trusted = state.strikes < STRIKES
        self.ledger.fail(worker, number, error, time.monotonic())
        if was_trusted:
            warn(f"ticket {number} failed on worker {name}: {last_line(error)}")
        if was_trusted and state.strikes >= STRIKES:
            warn(f"worker {name} keeps failing, so it is set aside until it passes a test ticket")
        self.note_failure(f"Worker {name} said:\n{error}")

    def note_failure(self, error: str) -> None:
        """Ends the run if nothing but failures has come back for a long time."""
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        limit = OUTAGE_SECS if self._good else FIRST_OUTAGE_SECS
        all_set_aside = all(worker.strikes >= STRIKES for worker in self.ledger.workers.values())
        if now - self._failing_since > limit and all_set_aside:
            raise UserError(f"every ticket keeps failing, and has for {limit} s. {error}")

    # Bad rows

    def _is_known_bad(self, ticket: Ticket) -> bool:
        return bool(self._bad) and self.row_of(ticket) in self._bad

    def _replace(self, ticket: Ticket) -> None:
        row = self.row_of(ticket)
        problems, number = row
        error = self._bad.get(row, ticket.error)
        is_held_out = ticket.held_out_row is not None
        fate = "counted as a miss" if is_held_out else "replaced"
        what = f"row {number} of {problems.name} keeps failing"
        self._warnings.once(f"{what}, so it is {fate}: {last_line(error)}", row)
        why = f"most rows of {problems.name} keep failing. Row {number}:\n{error}"
        if is_held_out and ticket.episodes == 1:
            why += LONE_EPISODES

        if row not in self._bad:  # known ones come in bursts, and tell nothing new
            self._recent.append((row, False))
        tried = len(dict(self._recent))
        bad = tried - len({each for each, worked in self._recent if worked})
        if bad > tried / 2 and (bad >= BAD_ROWS or bad > len(problems) / 2):
            raise UserError(why)
        # A row that has ever worked failed by chance. So may any, so half are always kept.
        if row not in self._good and len(self._bad) + 1 < len(problems) / 2:
            self._bad[row] = error

        if is_held_out:
            failed = [Episode(status="failed", error=error)] * ticket.episodes
            group = Group(ticket.number, number, -1, self.ledger.version, failed)
            group.bad_rows = (number,)
            self.ledger.close(ticket, group)
        else:
            self._drew_bad[ticket.number].append(number)
            self._draw_again(ticket, why)

    def _draw_again(self, ticket: Ticket, why_not: str) -> None:
        # Each tied group shows that some row will do, and begins the count again.
        tied = self._drew_tied[ticket.number]
        in_vain = ticket.attempt - (tied[-1].attempt + 1 if tied else 0)
        if in_vain >= min(len(self.row_of(ticket)[0]) + BAD_ROWS, MAX_ATTEMPTS):
            raise UserError(why_not)
        self.ledger.retry(ticket)
