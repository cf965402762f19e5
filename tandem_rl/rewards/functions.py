"""Calls the user's reward functions as TRL does."""

import copy
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from tandem_rl import user_code
from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.episode import Episode
from tandem_rl.rewards.numeric import last_reply


def checked(name: str, reward: Any) -> float | None:
    if reward is None or math.isnan(reward := float(reward)):
        return None
    if abs(reward) >= 1e30:
        raise ValueError(f"{name} returned {reward}; a reward must be finite, or None")
    return reward


class Played(NamedTuple):
    episode: Episode
    opening: int  # how many of its messages are the prompt
    environment: Any


def _as_lists(played: list[Played], problem: dict[str, Any]) -> dict[str, list[Any]]:
    """As in TRL, a completion has the form of its prompt: text, or a list of messages."""
    lists = {name: [value] * len(played) for name, value in problem.items() if name != "prompt"}
    if isinstance(problem.get("prompt"), str):
        lists["prompts"] = [problem["prompt"]] * len(played)
        lists["completions"] = [last_reply(p.episode.messages) for p in played]
    else:
        lists["prompts"] = [p.episode.messages[: p.opening] for p in played]
        lists["completions"] = [p.episode.messages[p.opening :] for p in played]
    lists["completion_ids"] = [p.episode.tokens[p.episode.prompt_length :].tolist() for p in played]
    return copy.deepcopy(lists) | {"environments": [p.environment for p in played]}


def _arguments(name: str, function: Callable, offered: dict[str, Any]) -> dict[str, Any]:
    """The offered keywords that the function takes."""
    signature = inspect.signature(function)
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    arguments = {key: offered[key] for key in offered if takes_all or key in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"{name} is {error}; it can take the keywords {sorted(offered)}") from None
    return arguments


class RewardFunctions:
    """The user's --reward functions. Each is called once for a group, with lists."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._functions: dict[str, Callable] = {}
        for i, spec in enumerate(config.reward):
            name = spec.rpartition(":")[2]
            self._functions[f"{name}_{i}" if name in self._functions else name] = user_code.load(
                spec
            )

    def score(self, played: list[Played], problem: dict[str, Any], step: int) -> None:
        """Sets each reward to the weighted sum. It is None only if every function says None."""
        episodes = [p.episode for p in played]

        def log_metric(name: str, value: float) -> None:
            for episode in episodes:
                episode.rewards[name] = checked(name, value)

        state = SimpleNamespace(global_step=step, max_steps=self._config.max_steps)
        offered: dict[str, Any] = {"trainer_state": state, "log_metric": log_metric}
        offered |= _as_lists(played, problem)
        offered["log_extra"] = lambda column, values: None  # TRL's table of completions
        weights = self._config.reward_weights or [1.0] * len(self._functions)
        for (name, function), weight in zip(self._functions.items(), weights, strict=True):
            arguments = _arguments(name, function, offered)
            with user_code.Caller() as call:
                scores = call(self._config.reward_timeout_secs, function, **arguments)
            if not hasattr(scores, "__len__") or len(scores) != len(episodes):
                raise UserError(f"{name} must return {len(episodes)} rewards, not {scores!r:.80}")
            for episode, score in zip(episodes, scores, strict=True):
                episode.rewards[name] = score = checked(name, score)
                if score is not None:
                    episode.reward = (episode.reward or 0.0) + weight * score
