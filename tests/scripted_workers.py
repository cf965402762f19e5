"""Workers that need no model, and that do what a test tells them to."""

import contextlib

import numpy as np
from helpers import OPEN, exported, lines, make_episode

import comms
from tandem_rl import episode


def honest(ticket, version):
    """Episodes that depend only on the ticket's seed and problem, as real ones do."""
    rng = np.random.RandomState(ticket["seed"])
    prompt = ticket["problem"]["prompt"].encode()[:16]
    episodes = [
        make_episode(prompt, rng.randint(256, size=3), reward=rng.rand())
        for _ in range(ticket["episodes"])
    ]
    facts, arrays = episode.to_wire(episodes)
    header = {"kind": "group", "ticket": ticket["ticket"], "version": version, "episodes": facts}
    return header, arrays


def failing(ticket, version):
    return {"kind": "failed", "ticket": ticket["ticket"], "error": "out of cheese"}, {}


def stuck(ticket, version):
    """It never answers, though its heartbeats go on."""


def failing_if(condition):
    return lambda ticket, version: (failing if condition(ticket) else honest)(ticket, version)


class Died(Exception):
    """Raised by a script. All that the worker holds is lost."""


class Scripted:
    """Answers each ticket with `play(ticket, version)`, on a thread of its own."""

    def __init__(self, address, play=honest, restarts=False, **hello):
        self.held = []  # every (ticket, version) that it was given
        self.weights = {}  # by version
        self.error = None  # that ended it
        self._join = lambda: comms.Client(address, {"room": 99, "code": []} | hello)
        self.client = self._join()
        self.index = self.client.welcome["index"]
        self.thread = comms.spawn(self._live, play, restarts)
        OPEN.callback(lambda: self.client.close())

    def _live(self, play, restarts):
        try:
            while True:
                with contextlib.closing(self.client), contextlib.suppress(Died):
                    return self._serve(play)
                if not restarts:
                    return
                self.client = self._join()
        except OSError as error:
            self.error = error

    def _serve(self, play):
        while (message := self.client.receive()).header["kind"] != "done":
            if message.header["kind"] == "weights":
                version = message.header["version"]
                self.weights[version] = message.arrays
            tickets = message.header.get("tickets", [])
            self.held += [(ticket, version) for ticket in tickets]
            for answer in filter(None, [play(ticket, version) for ticket in tickets]):
                self.client.send(*answer)


def outcome(trainer):
    """Trains to the end. Returns what was trained on, and the weights that came of it."""
    list(trainer.steps())
    names = "step", "ticket", "sample", "row", "attempt", "tokens", "reward"
    episodes = [[e[name] for name in names] for e in lines(trainer.run.path / "episodes.jsonl")]
    return episodes, {name: x.tobytes() for name, x in exported(trainer.run.path).items()}
