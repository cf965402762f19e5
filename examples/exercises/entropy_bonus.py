"""An entropy bonus, which needs no logits.

    python -m examples.exercises.entropy_bonus --recipe demo

The gradient of a position's entropy is the mean of -log p * grad(log p) over its samples. So it is
enough to add -log p to each token's advantage.
"""

import numpy as np

from tandem_rl.episode import Group
from trainer_worker import Trainer, launch

BONUS = 0.01


class WithEntropyBonus(Trainer):
    def advantages(self, group: Group) -> list[np.ndarray]:
        pairs = zip(super().advantages(group), group.episodes, strict=True)
        return [advantage - BONUS * e.logprobs[e.mask == 1] for advantage, e in pairs]


if __name__ == "__main__":
    launch(WithEntropyBonus)
