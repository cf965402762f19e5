"""Reward functions in TRL's convention. Each gets a group's completions, and returns a list.

python trainer_worker.py --recipe demo --output_dir runs/brief \
    --reward examples/reward.py:correct --reward examples/reward.py:brief --reward_weights 1 0.2
"""

from typing import Any

from tandem_rl.rewards import numeric_answer


def correct(completions: list[str], answer: list[str], **columns: Any) -> list[float | None]:
    """Every column of the dataset arrives as a keyword. None leaves an episode unscored."""
    return numeric_answer(completions, answer)


def brief(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    return [1 / len(ids) for ids in completion_ids]
