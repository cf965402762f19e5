"""Who is playing which ticket. No sockets, JAX or clock: events in, decisions out.

Staleness:
  1. Step t (from 1) consumes tickets (t - 1) * batch_size and on, and then publishes version t.
  2. They are issued once version t - 1 - max_staleness is out, and are played with that version
     or a newer one. So lag is bounded when work is issued, and no result is dropped for its age.
  3. A ticket is open until its first result arrives. Later results are ignored.
  4. Open tickets that nobody holds go, lowest number first, to the least busy worker with space.
     Evaluation tickets have negative numbers, so they go first.

Faults. A failure alone does not say whether the row, the worker or a service is at fault, so it
is judged by what that worker does with the next work that it is given.
  5. If that succeeds, the failure counts against the row. Twice, and the row is bad.
  6. If that fails too, the row is cleared. The worker is set aside: it gets only probes, at
     growing intervals, until one succeeds. A probe is a ticket whose result nobody uses.
     An outage is just every worker set aside.
  7. If a worker dies holding a ticket, that is a loss. The ticket goes to a proven worker, one that
     has delivered and is not overdue, if there is any. After two losses it is played alone, by the
     one that has delivered most. After four, its row is bad.
  8. A ticket that takes far longer than usual is also given to an idle worker. If that finishes
     first, the slow worker is passed over for a while, for longer each time.
"""

import heapq
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

Result = TypeVar("Result")
STRIKES = 2  # failures that count against a row, or failures in a row on a worker
LOSSES_ALONE = 2
LOSSES_BAD = 4
FIRST_REST_SECS = 0.2  # of a worker that is set aside, between probes
LONGEST_REST_SECS = 30.0
LONGEST_PASSED_OVER_SECS = 600.0
SLOW = 3  # a ticket is overdue after this many times the usual duration ...
LEAST_SLOW = 1.0  # ... and these seconds; or, before any has come back, ...
SLOW_AT_FIRST = 20.0  # ... these seconds


@dataclass(eq=False)
class Ticket:
    number: int
    episodes: int
    oldest_version: int  # that may play it
    held_out_row: int | None = None  # for an evaluation
    is_probe: bool = False
    attempt: int = 0  # each has another row
    # About this attempt:
    holders: set[int] = field(default_factory=set)
    strikes: int = 0
    struck_at: float = float("-inf")
    losses: int = 0
    error: str = ""

    @property
    def is_suspect(self) -> bool:
        return self.losses >= LOSSES_ALONE


class Order(NamedTuple):
    """A ticket in one worker's hands."""

    worker: int
    ticket: Ticket
    issued: float


@dataclass
class WorkerState:
    capacity: int  # the episodes that it can hold
    orders: dict[int, Order] = field(default_factory=dict)
    load: int = 0  # their episodes
    delivered: int = 0
    unjudged: list[Order] = field(default_factory=list)  # failures that await rule 5 or 6
    strikes: int = 0
    struck_at: float = float("-inf")
    rests_until: float = float("-inf")
    outrun: int = 0  # times in a row
    passed_over_until: float = float("-inf")


class Ledger(Generic[Result]):
    def __init__(
        self,
        batch_size: int,
        generations: int,
        max_staleness: int,
        step: int,
        max_steps: int,
        is_known_bad: Callable[[Ticket], bool] = lambda ticket: False,
    ) -> None:
        """`step` is the number of steps already trained."""
        self._is_known_bad = is_known_bad
        self._batch_size = batch_size
        self._generations = generations
        self._max_staleness = max_staleness
        self._max_steps = max_steps
        self.version = step
        self.workers: dict[int, WorkerState] = {}
        self.open: dict[int, Ticket] = {}
        self.results: dict[int, Result] = {}  # until the trainer takes them
        self.bad: list[Ticket] = []  # until the caller retries or closes them
        self._unheld: list[int] = []  # a heap, which may also hold tickets that no longer are
        self._issued = step * batch_size
        self._lowest = 0
        self._durations: deque[float] = deque(maxlen=64)

    # Tickets open and close

    def publish(self, version: int) -> None:
        self.version = version
        last_step = min(version + 1 + self._max_staleness, self._max_steps)
        while self._issued < last_step * self._batch_size:
            oldest = max(self._issued // self._batch_size - self._max_staleness, 0)
            self._offer(Ticket(self._issued, self._generations, oldest))
            self._issued += 1

    def evaluate(self, rows: int, episodes: int = 1) -> range:
        """Opens a ticket for each held-out row. Publish nothing until they are all back."""
        self._lowest -= rows
        numbers = range(self._lowest, self._lowest + rows)
        for row, number in enumerate(numbers):
            self._offer(Ticket(number, episodes, self.version, held_out_row=row))
        return numbers

    def retry(self, ticket: Ticket) -> None:
        """Gives a ticket its next attempt. Whoever is still playing the last one is ignored."""
        attempt = ticket.attempt + 1
        self._offer(Ticket(ticket.number, ticket.episodes, ticket.oldest_version, attempt=attempt))

    def close(self, ticket: Ticket, result: Result) -> None:
        self.results[ticket.number] = result
        del self.open[ticket.number]

    def _offer(self, ticket: Ticket) -> None:
        self.open[ticket.number] = ticket
        if self._is_known_bad(ticket):
            self.bad.append(ticket)
        else:
            heapq.heappush(self._unheld, ticket.number)

    def _is_wanted(self, ticket: Ticket) -> bool:
        return self.open.get(ticket.number) is ticket and ticket not in self.bad

    # What workers do

    def join(self, worker: int, capacity: int) -> None:
        self.workers[worker] = WorkerState(capacity)

    def leave(self, worker: int, error: str = "") -> list[Ticket]:
        """Returns the tickets that it held. With an `error`, they may have been its undoing."""
        orders = self.workers.pop(worker, WorkerState(0)).orders.values()
        held = [order.ticket for order in orders if self._is_wanted(order.ticket)]
        for ticket in held:
            self._give_back(worker, ticket)
            if error and not ticket.holders:
                ticket.losses += 1
            ticket.error = error
            if ticket.losses >= LOSSES_BAD:
                self.bad.append(ticket)
        return held

    def check_result(self, worker: int, number: int, version: int) -> Order | None:
        """Raises ValueError if the worker had no right to send it. None: it is long gone."""
        order = self.workers[worker].orders.get(number)
        if not order and number in self.open:
            raise ValueError(f"ticket {number} was not given to this worker")
        if order and self._is_wanted(order.ticket):
            oldest = order.ticket.oldest_version
            if not oldest <= version <= self.version:
                allowed = f"{oldest} to {self.version}"
                raise ValueError(f"it used version {version}, but needs one from {allowed}")
        return order

    def deliver(self, worker: int, number: int, version: int, now: float) -> Ticket | None:
        """Returns the ticket if its result is still wanted. The caller closes it or retries it."""
        if not (order := self.check_result(worker, number, version)):
            return None
        state = self.workers[worker]
        ticket = order.ticket
        self._hand_in(state, number)
        state.delivered += 1
        if order.issued > state.struck_at:  # rule 5
            for failure in state.unjudged:
                self._strike(failure, now)
            state.unjudged = []
            state.strikes = 0
        if not self._is_wanted(ticket):
            return None
        for other in (self.workers[w] for w in ticket.holders - {worker}):
            if other.orders[number].issued < order.issued:  # rule 8
                other.outrun += 1
                rest = self._overdue_after * 4 ** min(other.outrun, 9)
                other.passed_over_until = now + min(rest, LONGEST_PASSED_OVER_SECS)
        self._durations.append(now - order.issued)
        state.outrun = 0
        state.passed_over_until = now
        return ticket

    def fail(self, worker: int, number: int, error: str, now: float) -> None:
        state = self.workers[worker]
        if number not in state.orders:
            return
        order = self._hand_in(state, number)
        if order.issued > state.struck_at:  # rule 6; work that fails together counts once
            state.unjudged = []
            state.strikes += 1
            state.struck_at = now
            if state.strikes >= STRIKES:
                rest = FIRST_REST_SECS * 2 ** min(state.strikes - STRIKES, 20)
                state.rests_until = now + min(rest, LONGEST_REST_SECS)
        if self._is_wanted(order.ticket):
            order.ticket.error = error
            state.unjudged.append(order)
            self._give_back(worker, order.ticket)

    @staticmethod
    def _hand_in(state: WorkerState, number: int) -> Order:
        state.load -= state.orders[number].ticket.episodes
        return state.orders.pop(number)

    def _give_back(self, worker: int, ticket: Ticket) -> None:
        ticket.holders.discard(worker)
        heapq.heappush(self._unheld, ticket.number)

    def _strike(self, failure: Order, now: float) -> None:
        ticket = failure.ticket
        if self._is_wanted(ticket) and failure.issued >= ticket.struck_at:
            ticket.strikes += 1
            ticket.struck_at = now
            if ticket.strikes >= STRIKES:
                self.bad.append(ticket)

    # Decisions

    def assign(self, now: float) -> list[Order]:
        """Call it after every event, and now and then."""
        awake = {
            w: s for w, s in self.workers.items() if now >= s.rests_until and now > s.struck_at
        }
        trusted = {w: s for w, s in awake.items() if s.strikes < STRIKES}
        quick = {w: s for w, s in trusted.items() if now >= s.passed_over_until} or trusted
        return (
            self._first_orders(quick, now)
            + self._second_orders(trusted, now)
            + self._probes(awake, now)
        )

    def _first_orders(self, workers: dict[int, WorkerState], now: float) -> list[Order]:
        """Rules 4 and 7: tickets that nobody holds."""

        def has_capacity(state: WorkerState) -> bool:
            return state.load < state.capacity and not self._is_alone(state)

        if not self._unheld:
            return []
        free = {worker: state for worker, state in workers.items() if has_capacity(state)}
        orders = []
        passed = set()
        while self._unheld and free:
            ticket = self.open.get(heapq.heappop(self._unheld))
            if not ticket or ticket.holders or ticket in self.bad:
                continue
            worker = self._taker(ticket, workers, free, now)
            if worker is None or worker not in free or (ticket.is_suspect and free[worker].orders):
                passed.add(ticket.number)
                if worker in free:  # it gets nothing more, so that it can play this ticket alone
                    del free[worker]
                continue
            orders.append(self._order(worker, ticket, now))
            if not has_capacity(free[worker]):
                del free[worker]
        for number in passed:
            heapq.heappush(self._unheld, number)
        return orders

    def _taker(
        self,
        ticket: Ticket,
        workers: dict[int, WorkerState],
        free: dict[int, WorkerState],
        now: float,
    ) -> int | None:
        """Who should play it. For a suspect ticket, that may be a worker that is still busy."""

        def is_proven(state: WorkerState) -> bool:
            on_time = all(
                now - order.issued <= self._overdue_after for order in state.orders.values()
            )
            return bool(state.delivered) and on_time and self._may_take(state, ticket)

        proven = [worker for worker, state in workers.items() if ticket.losses and is_proven(state)]
        if proven and ticket.is_suspect:
            return max(proven, key=lambda worker: workers[worker].delivered)
        able = [w for w in proven or free if w in free and self._may_take(free[w], ticket)]
        return min(able, key=lambda worker: free[worker].load, default=None)

    def _second_orders(self, workers: dict[int, WorkerState], now: float) -> list[Order]:
        """Rule 8: overdue tickets."""
        idle = {worker: state for worker, state in workers.items() if not state.orders}
        if not idle:
            return []
        held = {order.ticket for state in self.workers.values() for order in state.orders.values()}
        orders = []
        overdue_after = self._overdue_after
        for ticket in sorted(filter(self._is_wanted, held), key=lambda ticket: ticket.number):
            latest = max(self.workers[w].orders[ticket.number].issued for w in ticket.holders)
            able = [w for w, s in idle.items() if s.load < s.capacity and self._may_take(s, ticket)]
            if able and now - latest > overdue_after * len(ticket.holders):
                orders.append(self._order(min(able, key=lambda w: idle[w].load), ticket, now))
        return orders

    def _probes(self, workers: dict[int, WorkerState], now: float) -> list[Order]:
        """Rules 5 and 6: work by which to judge a failure, for workers that have no other."""
        if not self.open:
            return []
        orders = []
        for worker, state in workers.items():
            on_trial = state.unjudged or state.strikes >= STRIKES
            if on_trial and not any(o.issued > state.struck_at for o in state.orders.values()):
                self._lowest -= 1
                probe = Ticket(self._lowest, self._generations, self.version, is_probe=True)
                orders.append(self._order(worker, probe, now))
        return orders

    @property
    def _overdue_after(self) -> float:
        if not self._durations:
            return SLOW_AT_FIRST
        return max(SLOW * statistics.median(self._durations), LEAST_SLOW)

    def _is_alone(self, state: WorkerState) -> bool:
        """Whether it is playing a suspect ticket, and so may take no other."""
        return len(state.orders) == 1 and any(
            order.ticket.is_suspect and self._is_wanted(order.ticket)
            for order in state.orders.values()
        )

    @staticmethod
    def _may_take(state: WorkerState, ticket: Ticket) -> bool:
        """A result names only its ticket, so a worker may not hold two attempts of one."""
        failed = any(order.ticket is ticket for order in state.unjudged)
        return ticket.number not in state.orders and not failed

    def _order(self, worker: int, ticket: Ticket, now: float) -> Order:
        state = self.workers[worker]
        state.orders[ticket.number] = order = Order(worker, ticket, now)
        state.load += ticket.episodes
        ticket.holders.add(worker)
        return order
