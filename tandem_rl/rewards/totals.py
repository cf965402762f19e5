"""From what each reward function gave to an episode's one reward."""

import math

from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.episode import Episode


def checked(name: str, reward: object) -> float | None:
    """NaN means unscored, as None does."""
    if reward is None:
        return None
    if isinstance(reward, str) or not hasattr(reward, "__float__"):
        raise UserError(f"{name} gave {reward!r:.80} as a reward; it must be a number, or None")
    if abs(number := float(reward)) >= 1e30:
        raise UserError(f"{name} returned {number}; a reward must be finite, or None")
    return None if math.isnan(number) else number


def add_up(config: Config, group: list[Episode], cut_short: list[Episode]) -> None:
    """Sets each reward to the weighted sum. It is None only if every function said None.

    Episodes that were cut short and not scored get 0, or less if a sibling earned less.
    """
    weights = dict(zip(config.reward_names, config.reward_weights, strict=False))
    for episode in group:
        terms = [weights.get(name, 1) * x for name, x in episode.rewards.items() if x is not None]
        episode.reward = math.fsum(terms) if terms else None
    floor = min(0.0, *(episode.reward or 0.0 for episode in group))
    for episode in cut_short:
        episode.reward = floor
