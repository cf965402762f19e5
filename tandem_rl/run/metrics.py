"""Numbers about a step or an evaluation. Means are kept as sums and counts, and divided once."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from tandem_rl.console import UserError
from tandem_rl.episode import STATUSES, Group

Line = dict[str, float | None]


class Tally:
    def __init__(self) -> None:
        self.totals: dict[str, float] = defaultdict(int)
        self._means: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._maxima: dict[str, float] = {}

    def mean(self, name: str, total: float, count: float = 1) -> None:
        self._means[name][0] += total
        self._means[name][1] += count

    def maximum(self, name: str, value: float) -> None:
        self._maxima[name] = max(self._maxima.get(name, value), value)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.totals[name] += time.monotonic() - started

    def add_group(self, group: Group, step: int) -> None:
        """Everything that was sampled, whether or not it is trained on."""
        staleness = step - 1 - group.version
        self.mean("staleness", staleness)
        self.maximum("staleness_max", staleness)
        self.totals["prompts_skipped"] += group.skipped
        self.totals[f"worker/{group.worker}/groups"] += 1
        self.totals[f"worker/{group.worker}/wait_seconds"] += group.idle_seconds
        self.totals["worker_wait_seconds"] += group.idle_seconds
        for episode in group.episodes:
            self.totals["episodes_sampled"] += 1
            self.totals["tokens_sampled"] += episode.sampled
            self.totals["episodes_unscored"] += episode.reward is None
            self.mean("reward", episode.reward or 0, episode.reward is not None)
            for name, reward in episode.rewards.items():
                self.mean(f"reward/{name}", reward or 0, reward is not None)
            self.mean("prompt_length", episode.prompt_length)
            self.mean("response_length", len(episode.tokens) - episode.prompt_length)
            self.maximum("response_length_max", len(episode.tokens) - episode.prompt_length)
            for status in STATUSES:
                self.totals[f"status/{status}"] += episode.status == status

    def line(self) -> Line:
        """A mean of nothing, or a number that JSON cannot hold, is None."""
        means = {name: total / n if n else math.nan for name, (total, n) in self._means.items()}
        values = means | self._maxima | self.totals
        return {name: v if math.isfinite(v) else None for name, v in sorted(values.items())}


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples include a pass (unbiased; Chen et al. 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def evaluation(groups: Iterable[Group], max_prompt_length: int) -> Line:
    """An episode passes with a reward of 1 or more. Failed and unscored ones do not pass."""
    tally, results = Tally(), []
    for group in groups:
        tally.add_group(group, group.version + 1)
        tally.totals["prompts_skipped"] += not group.episodes
        if group.episodes:
            results.append([(episode.reward or 0) >= 1 for episode in group.episodes])
    if not results:
        raise UserError(
            f"no prompt to evaluate fits --max_prompt_length {max_prompt_length}; raise it"
        )
    passes = np.array(results)  # [problems, samples]
    problems, samples = passes.shape
    # Samples of one problem are not independent, so the error is taken over problems.
    error = float(passes.mean(axis=1).std(ddof=1) / math.sqrt(problems)) if problems > 1 else None
    line: Line = {"problems": problems, "pass@1_stderr": error}
    for k in sorted({samples, *(2**i for i in range(samples.bit_length()))}):
        line[f"pass@{k}"] = float(np.mean([pass_at(k, samples, n) for n in passes.sum(axis=1)]))
    kept = ("reward", "response_length", "status/", "prompts_skipped", "episodes_unscored")
    return line | {name: value for name, value in tally.line().items() if name.startswith(kept)}


def off_policy(log_weights: np.ndarray, rewards: np.ndarray) -> Line:
    """Self-normalized importance sampling: sum(w r) / sum(w), worth sum(w)^2 / sum(w^2) samples."""
    weights = np.exp(log_weights - log_weights.max())
    return {
        "reward_recorded": float(rewards.mean()),
        "reward_estimate": float(weights @ rewards / weights.sum()),
        "effective_sample_size": float(weights.sum() ** 2 / (weights @ weights)),
    }
