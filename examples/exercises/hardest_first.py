"""A curriculum of one's own, which prefers rows that are seldom solved.

python -m examples.exercises.hardest_first --recipe demo
"""

import numpy as np

from tandem_rl.episode import Group
from trainer_worker import Trainer, launch


class HardestFirst(Trainer):
    def prepare(self) -> None:  # on resuming, what was saved replaces this
        self.state["pass_rate"] = np.zeros(len(self.problems.rows))

    def choose(self, ticket: int, attempt: int) -> int:
        rng = np.random.default_rng([self.config.seed, ticket, attempt])
        odds = 1.1 - self.state["pass_rate"][self.problems.usable]
        return rng.choice(self.problems.usable, p=odds / odds.sum())

    def advantages(self, group: Group) -> np.ndarray:
        self.state["pass_rate"][group.row] = np.mean(group.rewards >= 1)
        return super().advantages(group)


if __name__ == "__main__":
    launch(HardestFirst)
