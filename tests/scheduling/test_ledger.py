import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tandem_rl.scheduling.ledger import Ledger

BATCH, STEPS = 2, 6


class Run(RuleBasedStateMachine):
    """Workers come, go, fail and answer late or twice, and the trainer restarts."""

    @initialize(staleness=st.integers(0, 2))
    def begin(self, staleness):
        self.staleness, self.trained, self.next_worker = staleness, [], 0
        self.restart()

    @rule()
    def restart(self):
        self.step = len(self.trained) // BATCH
        self.ledger = Ledger(BATCH, 4, self.staleness, self.step, STEPS)
        self.ledger.publish(self.step)
        self.workers, self.sent, self.first = set(), [], {}

    @rule(room=st.integers(1, 12))
    def join(self, room=1):
        self.next_worker += 1
        self.workers.add(self.next_worker)
        self.ledger.join(self.next_worker, room)

    @precondition(lambda self: self.workers)
    @rule(data=st.data())
    def leave(self, data):
        worker = data.draw(st.sampled_from(sorted(self.workers)))
        self.workers.remove(worker)
        self.ledger.leave(worker)

    @precondition(lambda self: self.sent)
    @rule(data=st.data(), fails=st.booleans())
    def answer(self, data, fails):
        number, worker, version = result = data.draw(st.sampled_from(self.sent))
        if fails:
            self.ledger.fail(number, worker)
        else:
            self.deliver(result)

    def deliver(self, result):
        self.first.setdefault(result[0], result)
        self.ledger.complete(result[0], result[2], result)

    @invariant()
    def advance(self):
        while all(
            n in self.ledger.results for n in range(self.step * BATCH, (self.step + 1) * BATCH)
        ):
            for number in range(self.step * BATCH, (self.step + 1) * BATCH):
                result = self.ledger.results.pop(number)
                assert result == self.first[number]
                assert 0 <= self.step - result[2] <= self.staleness
                self.trained.append(number)
            self.step += 1
            self.ledger.publish(self.step)
        for ticket in self.ledger.assign():
            assert ticket.holder in self.workers
            self.sent.append((ticket.number, ticket.holder, self.step))
        allowed = range(self.step * BATCH, min(self.step + 1 + self.staleness, STEPS) * BATCH)
        assert sorted([*self.ledger.open, *self.ledger.results]) == list(allowed)

    def teardown(self):
        """From any state, one live worker finishes the run."""
        if not hasattr(self, "ledger"):
            return
        for worker in self.workers:
            self.ledger.leave(worker)
        self.join()
        for _ in range(BATCH * STEPS + 1):
            self.sent = []
            self.advance()
            for result in self.sent:
                self.deliver(result)
        assert self.trained == list(range(BATCH * STEPS))


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=100, stateful_step_count=40)


def test_work_is_spread_and_evaluation_goes_first():
    ledger = Ledger(4, 8, 0, 0, 1)
    ledger.publish(0)
    ledger.evaluate(2)
    ledger.join(7, 9)
    ledger.join(8, 9)
    assert [(t.number, t.holder) for t in ledger.assign()] == [(-2, 7), (-1, 8), (0, 7), (1, 8)]


def test_a_failed_ticket_tries_another_worker_and_then_gives_up():
    ledger = Ledger(1, 8, 0, 0, 1)
    ledger.publish(0)
    ledger.join(0, 99)
    ledger.join(1, 99)
    for holder in (0, 1, 0):
        (ticket,) = ledger.assign()
        assert (ticket.holder, ledger.is_hopeless(ticket)) == (holder, False)
        ledger.fail(0, holder)
    assert ledger.is_hopeless(ticket)
    ledger.join(2, 99)
    assert not ledger.is_hopeless(ticket)  # neither of the others has ever delivered anything


@pytest.mark.parametrize("version", [3, 6])
def test_a_version_outside_the_bound_is_refused(version):
    ledger = Ledger(1, 8, 1, 5, 9)
    ledger.publish(5)
    with pytest.raises(ValueError, match="from 4 to 5"):
        ledger.complete(5, version, None)
