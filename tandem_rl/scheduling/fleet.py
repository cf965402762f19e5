"""The trainer's workers as one thing: it is given weights, and groups come back.

This is what stands between the two halves of examples/one_page.py, its sampling and its learning.
It leads to dispatch.py (connections), which leads to tickets.py (rows) and ledger.py (rules).
"""

import contextlib
import dataclasses
import time
from typing import Any

import comms
from tandem_rl.config import Config
from tandem_rl.console import UserError, say, warn
from tandem_rl.episode import Group
from tandem_rl.model.memory import Plan
from tandem_rl.run.record import Run
from tandem_rl.scheduling.dispatch import Dispatcher, Job
from tandem_rl.scheduling.local_workers import LocalWorker
from tandem_rl.scheduling.server import Server
from tandem_rl.scheduling.tickets import Tickets
from tandem_rl.scheduling.weights import Publisher


class StopRequested(Exception):
    """Raised in the trainer's thread after `stop`, at a place where it is safe to save."""


class Fleet:
    def __init__(self, config: Config) -> None:
        """Listens at once, so that workers wait in the queue while the model loads."""
        self._config = config
        self._server = _listen(config)
        self.address = self._server.address
        self.stopping = False
        self._local: list[LocalWorker] = []

    def start_local_workers(self, plan: Plan) -> None:
        for index in range(plan.workers):
            self._local.append(LocalWorker(self._config, self.address, index, plan.worker))

    def accept(self, run: Run, dtype: str, frozen: comms.Arrays) -> None:
        c = run.config
        source = run.source
        chat = dataclasses.asdict(run.chat)
        job = Job(c, run.code, source.config, source.arch.vocabulary, chat, dtype, run.folder.began)
        last_step = c.max_steps if run.samples else 0  # supervised steps need no tickets
        tickets = Tickets(c, run.problems, run.held_out, run.step, last_step)
        tickets.on_first_episode = run.show_first_episode
        self.publisher = Publisher(frozen)
        self.dispatcher = Dispatcher(self._server, self.publisher, job, tickets)
        self._server.start(self.dispatcher.hear)

    def stop(self) -> None:
        """From any thread, or a signal handler."""
        self.stopping = True

    def check_stop(self) -> None:
        if self.stopping:
            raise StopRequested

    def wait_for(self, ticket: int) -> Group:
        started = time.monotonic()
        next_notice = 20
        self.check_stop()
        while not (group := self.dispatcher.take(ticket, timeout=0.1)):
            self.check_stop()
            connected = self.dispatcher.connected()
            for index, worker in enumerate(self._local):
                worker.check(index in connected, self.dispatcher.delivered[index])
            if time.monotonic() - started > next_notice:
                what = f"ticket {ticket}" if ticket >= 0 else "its held-out problems"
                if holders := self.dispatcher.holders(ticket):
                    who = f"worker {holders[0]} to finish {what}"
                elif connected:
                    who = f"a worker to take {what}"
                else:
                    who = f"a worker to connect to {self.address}"
                say(f"waiting for {who} ({next_notice} s so far)")
                next_notice += min(next_notice, 300)
        return group

    def close(self, *farewell: comms.Done | comms.Refused) -> None:
        """Without a farewell, remote workers wait for the trainer to come back."""
        with contextlib.ExitStack() as later:
            while self._local:
                later.callback(self._local.pop().stop, timeout=2 if farewell else 0)
            self._server.close(*farewell)

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if isinstance(error, UserError):
            self.close(comms.Refused(f"the run failed: {error}".splitlines()[0]))
        self.close()


def _listen(config: Config) -> Server:
    address = config.listen or Config.trainer
    try:
        server = Server(address, config.heartbeat_timeout_secs, warn)
    except comms.RefusedError as error:
        raise UserError(str(error)) from None
    except OSError as error:
        if config.listen:
            raise UserError(f"cannot listen on {address} ({error}); change --listen") from None
        server = Server("127.0.0.1:0", config.heartbeat_timeout_secs, warn)
        if not config.local_workers:
            warn(f"{address} is taken, so workers need --trainer {server.address}")
    say(f"listening for workers on {server.address}")
    if not config.local_workers:
        say("with --local_workers 0, start tandem-rollout or a Worker yourself")
    return server
