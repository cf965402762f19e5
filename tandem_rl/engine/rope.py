"""Rotary position embeddings (Su et al. 2021), and the ways in which a config stretches them."""

import math
from typing import Any, NamedTuple

import numpy as np

from tandem_rl.console import UserError


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # radians a position, for each pair of a head's numbers
    scale: float = 1.0  # of the rotated queries and keys


def read(settings: dict[str, Any], head_dim: int) -> Rope:
    """Every type slows some waves by `factor`, keeps others, and blends those between."""
    theta = settings["rope_theta"]
    kind = settings["rope_type"]
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise UserError(f"the model's rope_type = {kind!r} is not supported; use one without it")
    pairs = np.arange(head_dim // 2)
    frequencies = theta ** (-2 * pairs / head_dim)
    scale = 1.0
    if kind == "default":
        return Rope(tuple(frequencies.tolist()))
    longest = settings.get("max_position_embeddings", 0)
    original = settings.get("original_max_position_embeddings") or longest
    factor = settings["factor"] or longest / original
    kept = np.zeros(len(pairs))
    if kind == "llama3":  # by how often a wave turns over the original context
        turns = original * frequencies / (2 * np.pi)
        kept = np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [0, 1])
    if kind == "yarn":  # Peng et al. 2023. Likewise, but the blend is linear in the pair's index.
        fast, slow = (
            head_dim / 2 * math.log(original / (2 * math.pi * turns), theta)
            for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
        )
        if settings.get("truncate", True):
            fast = math.floor(fast)
            slow = math.ceil(slow)
        fast = max(fast, 0)
        slow = min(slow, head_dim - 1)
        kept = 1 - np.clip((pairs - fast) / (slow - fast or 1e-3), 0, 1)
        above = settings.get("mscale")
        below = settings.get("mscale_all_dim")
        above, below = (above, below) if above and below else (1, 0)
        growth = 0.1 * math.log(max(factor, 1))
        scale = settings.get("attention_factor") or (1 + above * growth) / (1 + below * growth)
    return Rope(tuple((frequencies * (kept + (1 - kept) / factor)).tolist()), scale)
