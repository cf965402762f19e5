"""The ledger's rules, under any order of events and in simulated runs."""

import heapq
from collections import Counter

import pytest
from helpers import lines_run
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from tandem_rl.scheduling.ledger import Ledger

BATCH, STEPS = 2, 5


class Run(RuleBasedStateMachine):
    """Workers come, go, fail, stall and answer late; rows are bad; the trainer restarts."""

    @initialize(
        staleness=st.integers(0, 2), bad=st.sets(st.tuples(st.integers(0, 9), st.integers(0, 1)))
    )
    def begin(self, staleness, bad):
        self.staleness, self.bad, self.trained, self.next_worker, self.now = (
            staleness,
            bad,
            [],
            0,
            0,
        )
        self.restart()

    @rule()
    def restart(self):
        self.step = len(self.trained) // BATCH
        self.ledger = Ledger(BATCH, 4, self.staleness, self.step, STEPS)
        self.ledger.publish(self.step)
        self.held = []  # (order, the version that plays it)

    @rule(room=st.integers(1, 12))
    def join(self, room=1):
        self.next_worker += 1
        self.ledger.join(self.next_worker, room)

    @precondition(lambda self: self.ledger.workers)
    @rule(data=st.data(), error=st.sampled_from(["", "it crashed"]))
    def leave(self, data, error):
        worker = data.draw(st.sampled_from(sorted(self.ledger.workers)))
        self.ledger.leave(worker, error)
        self.held = [entry for entry in self.held if entry[0].worker != worker]

    @rule(seconds=st.sampled_from([0.01, 1, 100]))
    def wait(self, seconds):
        self.now += seconds

    @precondition(lambda self: self.held)
    @rule(data=st.data(), fails=st.booleans())
    def answer(self, data, fails):
        self.finish(data.draw(st.sampled_from(self.held)), fails)

    def finish(self, entry, fails):
        self.held.remove(entry)
        (worker, ticket, _), version = entry
        self.now += 0.001
        if fails or (ticket.number, ticket.attempt) in self.bad:
            self.ledger.fail(worker, ticket.number, "no", self.now)
        elif wanted := self.ledger.deliver(worker, ticket.number, version, self.now):
            assert wanted is ticket and not ticket.is_probe
            assert ticket.number not in [*self.ledger.results, *self.trained]
            self.ledger.close(ticket, version)

    @invariant()
    def advance(self):
        ledger = self.ledger
        while all(self.step * BATCH + i in ledger.results for i in range(BATCH)):
            for number in range(self.step * BATCH, (self.step + 1) * BATCH):
                assert 0 <= self.step - ledger.results.pop(number) <= self.staleness
                self.trained.append(number)
            self.step += 1
            ledger.publish(self.step)
        while ledger.bad:
            ledger.retry(ledger.bad.pop())
        self.held += [(order, self.step) for order in ledger.assign(self.now)]
        assert (
            max(Counter((o.worker, o.ticket.number) for o, _ in self.held).values(), default=1) == 1
        )
        allowed = range(self.step * BATCH, min(self.step + 1 + self.staleness, STEPS) * BATCH)
        assert sorted([*ledger.open, *ledger.results]) == list(allowed)

    def teardown(self):
        """From any state, one healthy worker finishes the run. The others fail, or never answer."""
        if not hasattr(self, "ledger"):
            return
        self.join()
        for _ in range(2000):
            self.now += 50
            self.advance()
            for entry in list(self.held):
                if (healthy := entry[0].worker == self.next_worker) or entry[0].worker % 2:
                    self.finish(entry, fails=not healthy)
            if self.step == STEPS:
                break
        assert self.trained == list(range(BATCH * STEPS))


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=150, stateful_step_count=40)


def simulate(workers, outcome, steps=20, batch=16):
    """`outcome(worker, ticket, now)` is (seconds, whether it fails). Returns time, and counts."""
    ledger, events, now, counts = Ledger(batch, 8, 1, 0, steps), [], 0.0, Counter()
    for worker in range(workers):
        ledger.join(worker, 16)
    for step in range(steps):
        ledger.publish(step)
        while not all(step * batch + i in ledger.results for i in range(batch)):
            while ledger.bad:
                counts["replaced", ledger.bad[-1].number] += 1
                ledger.retry(ledger.bad.pop())
            for worker, ticket, _ in ledger.assign(now):
                seconds, fails = outcome(worker, ticket, now)
                heapq.heappush(events, (now + seconds, worker, ticket.number, step, fails))
            now = min(events[0][0] if events else 1e9, now + 0.1)
            assert now < 5000
            while events and events[0][0] <= now:
                _, worker, number, version, fails = heapq.heappop(events)
                counts["failures"] += fails
                if fails:
                    ledger.fail(worker, number, "no", now)
                elif ticket := ledger.deliver(worker, number, version, now):
                    ledger.close(ticket, None)
    return now, +counts


@pytest.mark.parametrize("workers", [1, 16])
def test_a_bad_row_is_replaced_and_nothing_else_is(workers):
    _, counts = simulate(
        workers, lambda w, t, now: (1, (t.number, t.attempt) in [(37, 0), (319, 0)])
    )
    assert counts.pop("failures") <= 12
    assert counts == {("replaced", 37): 1, ("replaced", 319): 1}


@pytest.mark.parametrize("seconds", [2, 300])
@pytest.mark.parametrize("workers", [1, 16])
def test_an_outage_is_waited_out_with_back_off_and_costs_no_row(workers, seconds):
    calm, _ = simulate(workers, lambda w, t, now: (1, False))
    took, counts = simulate(workers, lambda w, t, now: (1, 5 < now < 5 + seconds))
    assert counts.pop("failures") < workers * (10 + seconds / 20)
    assert not counts
    assert took < calm + 1.2 * seconds + 5


@pytest.mark.parametrize("failures, strikes", [(1, 1), (2, 0)])
def test_a_failure_counts_against_a_row_only_if_the_next_work_succeeds(failures, strikes):
    ledger = Ledger(1, 8, 0, 0, 1)
    ledger.publish(0)
    ledger.join(0, 8)
    for now in range(failures):  # the ticket, and then a probe
        (order,) = ledger.assign(now)
        ledger.fail(0, order.ticket.number, "no", now + 0.1)
    (order,) = ledger.assign(failures)
    ledger.deliver(0, order.ticket.number, 0, failures + 0.1)
    assert ledger.open[0].strikes == strikes


def test_broken_workers_are_set_aside_and_cost_no_row():
    took, counts = simulate(16, lambda w, t, now: (0.01, True) if w < 4 and now > 3 else (1, False))
    assert counts.pop("failures") < 4 * 12
    assert not counts
    assert took < 1.6 * simulate(16, lambda w, t, now: (1, False))[0]


@pytest.mark.parametrize("slowness", [50, 10**6])
def test_the_others_set_the_pace_beside_a_slow_or_stuck_worker(slowness):
    took, _ = simulate(4, lambda w, t, now: (slowness if w == 0 else 1, False), steps=60)
    assert took < 1.1 * simulate(3, lambda w, t, now: (1, False), steps=60)[0]


def test_a_worker_that_keeps_vanishing_gets_no_row_blamed():
    ledger = Ledger(8, 8, 0, 0, 1)
    ledger.publish(0)
    ledger.join(0, 8)
    for now in range(1, 60):
        ledger.join(now, 99)
        ledger.assign(now)
        for number in list(ledger.workers[0].orders):
            ledger.close(ledger.deliver(0, number, 0, now + 0.5), None)
        ledger.leave(now, "its link broke")
        assert not ledger.bad
    assert len(ledger.results) == 8


def test_work_is_spread_and_evaluation_goes_first():
    ledger = Ledger(4, 8, 0, 0, 1)
    ledger.publish(0)
    ledger.evaluate(2, episodes=8)
    ledger.join(7, 9)
    ledger.join(8, 9)
    assert [(o.ticket.number, o.worker) for o in ledger.assign(0)] == [
        (-2, 7),
        (-1, 8),
        (0, 7),
        (1, 8),
    ]


def test_evaluating_many_rows_is_linear():
    def evaluate(rows):
        ledger = Ledger(1, 8, 0, 0, 0)
        ledger.evaluate(rows)
        ledger.join(0, 64)
        held = ledger.assign(0)
        while held:
            ledger.close(ledger.deliver(0, held.pop(0).ticket.number, 0, 0), None)
            held += ledger.assign(0)
        assert len(ledger.results) == rows

    assert lines_run(evaluate, 2000) < 4.4 * lines_run(evaluate, 500)


@pytest.mark.parametrize("version", [3, 6])
def test_a_version_outside_the_bound_is_refused(version):
    ledger = Ledger(1, 8, 1, 5, 9)
    ledger.publish(5)
    ledger.join(0, 99)
    ledger.assign(0)
    with pytest.raises(ValueError, match="from 4 to 5"):
        ledger.deliver(0, 5, version, 0)
