"""Another loss: drops a token that the sampler found far likelier or far less likely.

    python -m examples.exercises.masked_tokens --recipe demo --max_staleness 2

The default caps such a token's weight, and --max_sampler_gap drops whole episodes.
"""

import math

import jax.numpy as jnp
from jax import Array

from trainer_worker import Learner, Objective, Tokens, Trainer, launch, loss


class MaskingLearner(Learner):
    @staticmethod
    def loss(objective: Objective, tokens: Tokens) -> tuple[Array, dict[str, Array]]:
        gap = jnp.abs(tokens.old_logp - tokens.sampler_logp)
        is_near = gap <= math.log(objective.max_importance_weight)
        return loss(objective, tokens._replace(advantage=tokens.advantage * is_near))


class WithMaskedTokens(Trainer):
    learner_class = MaskingLearner


if __name__ == "__main__":
    launch(WithMaskedTokens)
