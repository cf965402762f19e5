"""Watches a run for a person: writes samples.txt, and says when something looks wrong."""

from collections.abc import Iterator
from pathlib import Path

from tandem_rl.config import Config
from tandem_rl.console import one_line, printable, say, warn
from tandem_rl.episode import Episode, Group
from tandem_rl.metrics import Line, deciding, passed

SAMPLE_EVERY = 5  # steps


def without_effect(c: Config) -> Iterator[str]:
    """A sentence for each choice that cannot change what is learned."""
    chosen = [
        f"--{name} {getattr(c, name)}"
        for name in ("policy_loss", "epsilon", "epsilon_high")
        if getattr(c, name) != getattr(Config, name)
    ]
    if chosen and c.groups_per_update == c.batch_size:
        yield (
            f"{', '.join(chosen)} can have no effect on clipping: with one update a step, every "
            "ratio is 1. For more updates, set --mini_batch_size below --batch_size"
        )
    if c.policy_loss == "cispo" and c.epsilon_high is not None and c.epsilon != Config.epsilon:
        yield "--epsilon can have no effect: cispo clips only at 1 + --epsilon_high"
    if c.lr_schedule != "constant" and c.warmup_steps >= c.max_steps:
        yield "--lr_schedule can have no effect: --warmup_steps lasts for the whole run"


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


class Advice:
    def __init__(self, config: Config, folder: Path) -> None:
        self._config = config
        self._samples = folder / "samples.txt"
        self._tied_steps = 0
        self._is_evaluated = False
        for sentence in without_effect(config) if config.max_steps else ():
            warn(sentence)

    def see(self, line: Line, groups: list[Group]) -> None:
        step = line["step"]
        last = self._config.max_steps
        episodes = [episode for group in groups for episode in group.episodes]
        if "eval/problems" in line:
            self._is_evaluated = True
            if step in (0, last):
                _show(step, episodes[0])
            return
        if step in (1, last) and not self._is_evaluated and groups[0].worker >= 0:
            _show(step - 1, episodes[0])
        if step % SAMPLE_EVERY == 0 or step in (1, last):
            self._write(best_and_worst(step, groups))
        self._tied_steps = self._tied_steps + 1 if line["tied_groups"] == 1 else 0
        if self._tied_steps == 3:
            self._explain_ties(step, episodes)

    def close(self) -> None:
        pass

    def _write(self, lines: Iterator[str]) -> None:
        try:
            with self._samples.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(line + "\n" for line in lines)
        except OSError as error:
            warn(f"cannot write samples.txt ({error}); the run goes on")

    def _explain_ties(self, step: int, episodes: list[Episode]) -> None:
        name = deciding(self._config, episodes[0].rewards)
        right = sum(passed(episode, name) for episode in episodes)
        if not name:
            verdict = "Read the replies, and name the reward that says what is right: --pass_reward"
        elif right == len(episodes):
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
        _show(step, min(episodes, key=lambda episode: episode.reward or 0))


def _show(step: int, episode: Episode) -> None:
    """The end of an episode."""
    say(f"a sample at step {step}, with reward {episode.reward}:")
    for message in episode.messages[-4:]:
        say(f"  {one_line(message.get('role')):.40}: {message.get('content')!r:.400}")
