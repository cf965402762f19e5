"""Who is playing which ticket. No sockets, JAX or clock: events in, decisions out.

The rules:
  1. Step t (from 1) consumes tickets (t - 1) * batch_size and on, and then publishes version t.
  2. They are issued once version t - 1 - max_staleness is out, and are played with that version
     or a newer one. So lag is bounded when work is issued, and no result is dropped for its age.
  3. A ticket is open until its first result arrives. Later results are ignored.
  4. An open ticket that nobody holds goes to the least busy worker with room, lowest number first.
  5. Evaluation tickets have negative numbers, so they go first.
"""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

Result = TypeVar("Result")
MAX_FAILURES = 3  # errors that a worker reported for one ticket
MAX_LOSSES = 10  # workers that vanished while holding it, which is usually not its fault


@dataclass
class Ticket:
    number: int
    episodes: int
    oldest_version: int  # that may play it
    held_out_row: int | None = None  # for an evaluation
    draw: int = 0  # how many of its problems had too long a prompt
    holder: int | None = None
    failed_on: list[int] = field(default_factory=list)
    losses: int = 0


class Ledger(Generic[Result]):
    def __init__(
        self, batch_size: int, generations: int, max_staleness: int, step: int, max_steps: int
    ) -> None:
        """`step` is the number of steps already trained."""
        self._batch_size, self._generations = batch_size, generations
        self._max_staleness, self._max_steps = max_staleness, max_steps
        self.version = step
        self.open: dict[int, Ticket] = {}
        self.results: dict[int, Result] = {}  # until the trainer takes them
        self._room: dict[int, int] = {}  # the episodes that each worker can hold
        self._proven: set[int | None] = set()  # workers that have delivered
        self._issued = step * batch_size
        self._evaluations = 0

    def publish(self, version: int) -> None:
        self.version = version
        last_step = min(version + 1 + self._max_staleness, self._max_steps)
        while self._issued < last_step * self._batch_size:
            oldest = max(self._issued // self._batch_size - self._max_staleness, 0)
            self.open[self._issued] = Ticket(self._issued, self._generations, oldest)
            self._issued += 1

    def evaluate(self, rows: int) -> range:
        """Opens a ticket for each held-out row. Publish nothing until they are all back."""
        self._evaluations += rows
        numbers = range(-self._evaluations, rows - self._evaluations)
        for row, number in enumerate(numbers):
            self.open[number] = Ticket(number, 1, self.version, held_out_row=row)
        return numbers

    def join(self, worker: int, room: int) -> None:
        self._room[worker] = room

    def leave(self, worker: int) -> list[Ticket]:
        """Returns the tickets that it held."""
        self._room.pop(worker, None)
        held = [ticket for ticket in self.open.values() if ticket.holder == worker]
        for ticket in held:
            ticket.holder = None
        return held

    def assign(self) -> list[Ticket]:
        """Returns the tickets that have just been given a holder."""
        load = dict.fromkeys(self._room, 0)
        for ticket in self.open.values():
            if ticket.holder is not None:
                load[ticket.holder] += ticket.episodes
        assigned = []
        for _, ticket in sorted(self.open.items()):
            if ticket.holder is None:
                # One broken worker must not use up a ticket's chances while others could try.
                willing = [w for w in load if w not in ticket.failed_on] or list(load)
                able = [w for w in willing if load[w] < self._room[w]]
                if able:
                    ticket.holder = min(able, key=load.__getitem__)
                    load[ticket.holder] += ticket.episodes
                    assigned.append(ticket)
                elif len(willing) == len(load):
                    break
        return assigned

    def complete(self, number: int, version: int, result: Result) -> None:
        if ticket := self.open.get(number):
            if not ticket.oldest_version <= version <= self.version:
                allowed = f"{ticket.oldest_version} to {self.version}"
                raise ValueError(f"it used version {version}, but needs one from {allowed}")
            self.results[number] = result
            self._proven.add(ticket.holder)
            del self.open[number]

    def fail(self, number: int, worker: int) -> None:
        if (ticket := self.open.get(number)) and ticket.holder == worker:
            ticket.failed_on.append(worker)
            ticket.holder = None

    def is_hopeless(self, ticket: Ticket) -> bool:
        """A worker that has never delivered may itself be broken, so others get their turn."""
        all_tried = self._room.keys() <= set(ticket.failed_on)
        failures = sum(all_tried or worker in self._proven for worker in ticket.failed_on)
        return failures >= MAX_FAILURES or ticket.losses >= MAX_LOSSES

    def redraw(self, number: int) -> None:
        self.open[number].draw += 1
        self.open[number].holder = None
