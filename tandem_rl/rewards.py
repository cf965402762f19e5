"""The built-in answer check, and calling reward functions as TRL does."""

import copy
import inspect
import math
import re
from collections.abc import Callable
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, NamedTuple

from tandem_rl import user_code
from tandem_rl.chat import without_thinking
from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.episode import Episode

__all__ = ["numeric_answer"]

# Nothing is evaluated and nothing backtracks far, so no reply can make the check hang.
_NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<minus>-)[$€£]?)?"  # in 5-3 the hyphen is no sign
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?"
    r"(?: ?/ ?(?P<denominator>\d+)(?!\.?\d))?"
)


def numeric_answer(completions: list[Any], answer: list[Any], **columns: Any) -> list[float | None]:
    """1 where a completion's final number equals its answer, else 0. None without a gold number.

    The final number is in the last \\boxed{}, else after ####, else the last one written.
    Thinking is ignored. A completion is text, or a list of messages ending with the reply.
    """
    scores: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        reply = completion if isinstance(completion, str) else _last_reply(completion)
        try:
            expected = gold_number(gold)
        except ValueError:
            scores.append(None)
            continue
        scores.append(float(_final_number(without_thinking(reply or ""), last=True) == expected))
    return scores


def gold_number(gold: Any) -> Fraction | int:
    """A dataset's answer. Unlike a reply, it must leave no doubt about which number is meant."""
    text = str(gold)
    if text.isdecimal():
        return int(text)
    doubtful = re.fullmatch(r"\([^a-z]*\)|.*\d-|#[A-Z].*", text.strip())  # (5), 5- and #DIV/0!
    if doubtful or (value := _final_number(text, last=False)) is None:
        raise ValueError(
            f"the answer {text[-60:]!r} is not one plain number; put one after ####, "
            "or give a --reward"
        )
    return value


def _final_number(text: str, last: bool) -> Fraction | None:
    """Without a box or ####, takes the `last` number, or else only a number that stands alone."""
    text = re.sub("[\u2212\u2013]", "-", text).replace("\\$", "$")
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"\{,\}|,\\!|(?<=\d)(?:\\,|[\xa0\u202f])(?=\d{3})", ",", text)
    if "\\boxed{" in text:
        text, depth = text.rpartition("\\boxed{")[2], 1
        for brace in re.finditer("[{}]", text):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                text = text[: brace.start()]
                break
        text, last = text.rpartition("=")[2], False
    elif "####" in text and (first := _NUMBER.search(text.rpartition("####")[2])):
        return _value(first)
    found = list(_NUMBER.finditer(text))
    alone = len(found) == 1 and not re.search(r"\\sqrt|\\pi|[√π]", text)
    return _value(found[-1]) if found and (last or alone) else None


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > 400 or not (denominator := int(number["denominator"] or 1)):
        return None
    value = Fraction(f"{number['digits'].replace(',', '')}e{number['exponent'] or 0}") / denominator
    return -value if number["minus"] else value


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
        lists["completions"] = [_last_reply(p.episode.messages) for p in played]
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


def _last_reply(messages: list[dict[str, Any]]) -> str:
    replies = [m["content"] for m in messages if m.get("role", "assistant") == "assistant"]
    return replies[-1] if replies else ""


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
