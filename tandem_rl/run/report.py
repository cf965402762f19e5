"""Shows a run to a person: a progress bar, a line a step, samples and warnings."""

import math
from collections.abc import Iterator

from tandem_rl.console import one_line, printable, progress, say, warn
from tandem_rl.episode import Episode, Group
from tandem_rl.run.metrics import WRONG_POLICY, Line, passed

_SHOWN = {"reward": ".3f", "loss": "+.4f", "grad_norm": ".2f", "response_length": ".1f"}
_SHOWN |= {"entropy": ".2f", "tied_groups": ".0%", "logprob_gap": ".1e", "staleness_max": "d"}
_SHOWN |= {"seconds": ".1f"}


def best_and_worst(step: int, groups: list[Group]) -> Iterator[str]:
    """Lines for samples.txt, from the group whose rewards differ most."""

    def reward(episode: Episode) -> float:
        return episode.reward or 0

    group = max(groups, key=lambda g: max(map(reward, g.episodes)) - min(map(reward, g.episodes)))
    shown = None
    for title, choose in (("best", max), ("worst", min)):
        episode = choose(group.episodes, key=reward)
        opening = episode.replies[0] if episode.replies else 0
        if (prompt := episode.messages[:opening]) != shown:
            yield f"=== step {step}, row {group.row}: the prompt"
            yield from _transcript(episode, range(opening))
            shown = prompt
        yield f"=== step {step}, row {group.row}, {title}: reward {episode.reward} {episode.status}"
        yield from _transcript(episode, range(opening, len(episode.messages)))


def _transcript(episode: Episode, indices: range) -> Iterator[str]:
    for index in indices:
        message = episode.messages[index]
        mark = " (sampled)" if index in episode.replies else ""
        yield printable(f"--- {one_line(message.get('role')):.40}{mark}")
        yield from (f"    {line}" for line in printable(str(message.get("content"))).split("\n"))
    yield ""


class Report:
    def __init__(self, step: int, max_steps: int, pass_reward: str) -> None:
        self._bar = progress(total=max_steps, initial=step, unit="step")
        self._pass_reward = pass_reward
        self._tied_steps = 0
        self._suspects = set[str]()

    def step(self, line: Line, groups: list[Group]) -> None:
        shown = [f"{n} {line[n]:{form}}" for n, form in _SHOWN.items() if line.get(n) is not None]
        if line.get("turns") not in (None, 0, 1):
            shown.append(f"turns {line['turns']:.1f}")
        if failed := line.get("status/failed"):
            shown.append(f"failed {failed} of {line['episodes_sampled']}")
        say("  ".join([f"step {line['step']}", *shown]))
        self._bar.update()
        self._tied_steps = self._tied_steps + 1 if line["tied_groups"] == 1 else 0
        if self._tied_steps == 3:
            self._explain_ties(line["step"], [e for group in groups for e in group.episodes])
        for name in line.keys() - self._suspects:
            if name.endswith("/logprob_gap") and (line[name] is None or line[name] > WRONG_POLICY):
                self._suspects.add(name)
                warn(
                    f"the log-probs of worker {name.split('/')[1]} are off by "
                    f"{line[name] or math.nan:.1f} a token. Unless the learning rate is far too "
                    "high, it is not sampling from this policy: check its code and its hardware"
                )

    def _explain_ties(self, step: int, episodes: list[Episode]) -> None:
        right = sum(passed(episode, self._pass_reward) for episode in episodes)
        if right == len(episodes):
            verdict = "They are all right: the task is solved, or needs harder problems"
        elif right:
            verdict = (
                f"Some groups are all right and the rest all wrong ({right} of {len(episodes)} "
                "episodes pass). If the replies are all alike, the model has collapsed: lower "
                "--learning_rate"
            )
        elif all(episode.status == "truncated" for episode in episodes):
            verdict = "They are all wrong, and every reply was cut off: raise --max_response_length"
        else:
            verdict = (
                "They are all wrong: give partial credit or easier problems, or check the reward"
            )
        warn(f"for 3 steps every group's rewards have tied, which teaches nothing. {verdict}")
        self.sample(step, min(episodes, key=lambda episode: episode.reward or 0))

    def evaluation(self, step: int, result: Line) -> None:
        say(f"step {step}  held-out pass@1 {result['pass@1']:.3f} on {result['problems']} problems")

    def sample(self, step: int, episode: Episode) -> None:
        """The end of an episode."""
        say(f"a sample at step {step}, with reward {episode.reward}:")
        for message in episode.messages[-4:]:
            say(f"  {one_line(message.get('role')):.40}: {message.get('content')!r:.400}")

    def close(self) -> None:
        self._bar.close()
