"""Another optimizer: Muon for the projections, with AdamW for the embedding and the norms.

    python -m examples.exercises.muon --recipe demo

It has optax's defaults, and ignores --weight_decay and the --adam flags.
"""

from typing import Any

import optax

from tandem_rl.config import Config
from trainer_worker import Learner, Trainer, launch

MATRIX = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)


def matrices(weights: dict[str, Any]) -> dict[str, Any]:
    return {
        name: MATRIX if "_proj" in name and x.ndim == 2 else None for name, x in weights.items()
    }


class MuonLearner(Learner):
    @staticmethod
    def optimizer(config: Config, learning_rate: Any) -> optax.GradientTransformation:
        return optax.contrib.muon(learning_rate, muon_weight_dimension_numbers=matrices)


class WithMuon(Trainer):
    learner_class = MuonLearner


if __name__ == "__main__":
    launch(WithMuon)
