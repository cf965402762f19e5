"""What has gone wrong in a run, judged from metrics.jsonl alone, a line at a time.

The console and the page both use this, so they agree. Each kind is reported once.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any, NamedTuple

from tandem_rl.config import Config
from tandem_rl.metrics import Line, deciding

WINDOW = 3  # steps for which something must hold


class Finding(NamedTuple):
    title: str
    evidence: str
    advice: str
    step: int = 0


def _mean(lines: Iterable[Line], name: str) -> float:
    """NaN, which fails every comparison, if it was never measured."""
    return fmean([line[name] for line in lines if line.get(name) is not None] or [math.nan])


class Watch:
    def __init__(self, settings: dict[str, Any]) -> None:
        """`settings` are the run's flags."""
        self._config = Config(
            reward=settings.get("reward", ()), pass_reward=settings.get("pass_reward", "")
        )
        self._first: list[Line] = []
        self._last = deque[Line](maxlen=WINDOW)
        self._best: Line = {"reward": -math.inf}
        self._has_learned = False
        self._peaks: dict[str, tuple[Line, list[Line]]] = {}  # with the steps around each
        self.found: dict[str, Finding] = {}

    def see(self, line: Line) -> list[Finding]:
        """Returns those that are new."""
        if "eval/problems" in line:
            seen = [*self._hacking(line)]
        else:
            cut = line.get("status/truncated", 0) / (line.get("episodes_sampled") or 1)
            self._last.append(line := line | {"cut": cut})
            self._first += [line] if len(self._first) < WINDOW else []
            self._has_learned |= (line.get("tied_groups") or 0) < 1
            if _mean([line], "reward") > self._best["reward"]:
                self._best = line
            is_ready = len(self._last) == WINDOW
            seen = [*self._stall(), *self._growth(), *self._drift()] if is_ready else []
        new = {x.title: x._replace(step=line["step"]) for x in seen if x.title not in self.found}
        self.found |= new
        return [*new.values()]

    def _stall(self) -> Iterator[Finding]:
        """Groups tie when the model has collapsed, cannot begin to learn, or has finished."""
        tied, reward, entropy = (_mean(self._last, n) for n in ("tied_groups", "reward", "entropy"))
        if not tied >= 0.9:
            return
        names = [name.removeprefix("reward/") for name in self._last[-1] if "reward/" in name]
        right = _mean(self._last, f"reward/{deciding(self._config, names)}")
        best = self._best
        start = _mean(self._first[:1], "entropy")
        has_fallen = best["reward"] - reward > max(abs(best["reward"]), 1) / 4
        has_changed = entropy < start / 5 or entropy > 2 * start + 0.5
        if self._has_learned and (has_fallen or (has_changed and not right >= 0.85)):
            yield Finding(
                "The model has collapsed",
                f"{tied:.0%} of groups tie. Entropy has gone from {start:.2f} to {entropy:.2f}. "
                f"The reward is {reward:.3f}, where step {best['step']} had {best['reward']:.3f}.",
                "It will seldom recover. Start again, from the model or an earlier checkpoint, "
                "with a lower --learning_rate.",
            )
        elif tied == 1 and not (self._has_learned and right >= 0.85):
            if math.isnan(right):
                advice = "Read the replies, and name the reward that is a pass with --pass_reward."
            elif right >= 1:
                advice = "They are all right: the task is solved, or needs harder problems."
            elif right > 0:
                advice = "Each problem is always right or always wrong: raise --temperature."
            elif _mean(self._last, "cut") == 1:
                advice = "They are all wrong, and were all cut off: raise --max_response_length."
            else:
                advice = "They are all wrong: check the reward, or give partial credit."
            evidence = f"That teaches nothing, and has lasted {WINDOW} steps, at {reward:.3f}."
            yield Finding("Every group's rewards have tied", evidence, advice)

    def _growth(self) -> Iterator[Finding]:
        before, now = (_mean(lines, "cut") for lines in (self._first, self._last))
        short, long = (_mean(lines, "response_length") for lines in (self._first, self._last))
        if now > before + 0.3 and long > 1.2 * short:
            yield Finding(
                "Replies are growing into the length limit",
                f"Their mean has gone from {short:.0f} to {long:.0f} tokens, and the share that is "
                f"cut off from {before:.0%} to {now:.0%}.",
                "If they need the room, raise --max_response_length. If they ramble, see whether "
                "the reward pays for length, and add --overlong_filter.",
            )

    def _drift(self) -> Iterator[Finding]:
        gap = min(line.get("logprob_gap") or 0 for line in self._last)
        lag = _mean(self._last, "staleness")
        if gap > (0.25 if lag else 0.1):
            yield Finding(
                "The sampler has drifted from the trainer",
                f"For {WINDOW} steps their log-probs have differed by over {gap:.2f} a token, at a "
                f"staleness of {lag:.1f}.",
                "Lower --max_staleness or --learning_rate, or mask episodes with --max_sampler_gap."
                if lag
                else "The weights are the same, so check the workers' code and hardware. Try "
                "--dtype float32 and --attention plain.",
            )

    def _hacking(self, line: Line) -> Iterator[Finding]:
        for name in (name for name in line if name.startswith("eval/pass@1")):
            peak, steps = self._peaks.get(name, (line, []))
            if name.endswith("stderr") or line[name] >= peak[name]:
                self._peaks[name] = line, [*self._last]
                continue
            then, now = (_mean(lines, "reward") for lines in (steps or self._first[:1], self._last))
            noise = math.sqrt(
                sum(x[name] * (1 - x[name]) for x in (peak, line)) / line["eval/problems"]
            )
            if peak[name] - line[name] > max(2 * noise, 0.05) and now > then + abs(then) / 10:
                yield Finding(
                    "The reward is rising while held-out passes fall",
                    f"Since step {peak['step']} the reward has gone from {then:.3f} to {now:.3f}, "
                    f"and {name} from {peak[name]:.3f} to {line[name]:.3f}.",
                    "The model may be hacking the reward, or overfitting. Read the episodes that "
                    "earn most, and mend the reward. --patience ends such a run early.",
                )
