"""The user's reward functions: how they are called, where they run, and how they add up.

A function is called as TRL calls it, but for one group at a time. It runs in a helper process,
where a hang or a crash costs one call. It runs in the worker's own process if it is async or an
object, if it may need the episodes' tasks, or if this copy of Tandem has no helpers.
"""

import copy
import inspect
import math
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Set
from concurrent import futures
from itertools import repeat
from types import SimpleNamespace
from typing import Any

from tandem_rl import parts, user_code
from tandem_rl.config import OBJECT, Config
from tandem_rl.console import FatalError, UserError
from tandem_rl.episode import HIT_A_LIMIT, Episode
from tandem_rl.tasks import EpisodeState

__all__ = ["numeric_answer"]

RESPONSES = "verl's responses"  # among the keywords, but not for a function of TRL's kind
ACC = "verl's acc"  # among what is logged: whether each episode is right
Keywords = dict[str, Any]  # that a function may take
Logged = dict[str, list[float]]  # with log_metric
Scored = tuple[list[float | None], Logged]


def numeric_answer(completions: list[Any], answer: list[Any], **columns: Any) -> list[float | None]:
    """The built-in grader as a reward: 1 where a completion's final answer is its gold, else 0.

    None where nothing could grade the gold. Thinking is ignored. A completion is text, or a list
    of messages ending with the reply.
    """
    names = "prompts", "first_words", "was_cut_off"
    about = [columns.get(name) or [""] * len(completions) for name in names]
    return [parts.grade(*each) for each in zip(completions, answer, *about, strict=True)]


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

    A bad ending is never the best. If an error or a limit leaves an episode in which the model has
    acted with no score, that earns 0, or its group's lowest reward if that is less.
    """
    weights = dict(zip(config.reward_names, config.reward_weights or repeat(1), strict=False))
    for episode in group:
        terms = [weights[n] * x for n in weights if (x := episode.rewards.get(n)) is not None]
        episode.reward = math.fsum(terms) if terms else None
    earned = [episode.reward for episode in group if episode.reward is not None]
    for episode in group:
        # If no sibling has a score either, None says that the problem cannot be scored.
        is_unscored_at_limit = earned and episode.reward is None and episode.status in HIT_A_LIMIT
        if episode in cut_short or is_unscored_at_limit:
            episode.reward = min([0.0, *earned])


# TRL's convention


def keywords(played: list[EpisodeState], problem: dict[str, Any], progress: Keywords) -> Keywords:
    chat = played[0].chat
    assert chat
    episodes = [each.episode for each in played]
    turns = [each.turn for each in played if each.turn]
    offered: Keywords = {"trainer_state": SimpleNamespace(**progress)}
    offered["first_words"] = [turn.first_words for turn in turns]
    offered["was_cut_off"] = [turn.was_cut_off for turn in turns]
    offered |= {name: [x] * len(episodes) for name, x in problem.items() if name != "prompt"}
    if isinstance(problem.get("prompt"), str):  # a completion has the form of its prompt
        offered["prompts"] = [problem["prompt"]] * len(episodes)
        offered["completions"] = [turn.text for turn in turns]
    else:
        offered["prompts"] = [e.messages[: e.replies[0]] for e in episodes]
        offered["completions"] = [e.messages[e.replies[0] :] for e in episodes]
    offered["completion_ids"] = [each.response for each in played]
    offered[RESPONSES] = [(chat.reply(each.response), each.episode.turns) for each in played]
    return offered


def call_with(name: str, function: Callable, offered: Keywords) -> Any:
    """Passes the offered keywords that the function takes."""
    signature = inspect.signature(function)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    taken = {key: x for key, x in offered.items() if takes_all or key in signature.parameters}
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise FatalError(f"{name} is {error}; it can take {sorted(offered)!s:.1000}") from None
    return function(**taken)


def begin(function: Callable, name: str, offered: Keywords, seconds: float) -> Callable[[], Scored]:
    """Calls the function. What it returns waits for the scores, if the function is async."""
    logged: Logged = {}
    count = len(offered["completions"])

    def log_metric(metric: str, value: Any) -> None:
        if (number := checked(metric, value)) is not None:
            logged.setdefault(str(metric), []).append(number)

    def finish() -> Scored:
        scores = user_code.resolved(result, seconds, name)
        is_list = hasattr(scores, "__len__") and not isinstance(scores, str | bytes | Mapping | Set)
        if not is_list or len(scores) != count:
            raise UserError(f"{name} must return a list of {count} rewards, not {scores!r:.80}")
        return [checked(name, score) for score in scores], logged

    # log_extra is for TRL's table of completions, which has no counterpart here.
    offered = {"log_metric": log_metric, "log_extra": lambda column, values: None} | offered
    responses = offered.pop(RESPONSES)
    if "solution_str" in inspect.signature(function).parameters:
        result = parts.call_as_verl(name, function, offered, responses)
    else:
        result = call_with(name, function, offered)
    return finish


# Where functions run


class Rewards:
    """The run's functions. Any number of threads may `score` at once."""

    def __init__(self, own: Config, given: list[Any]) -> None:
        """`given` has what was passed for each: its name again, or the function itself."""
        self._helpers = parts.helpers(own.reward_workers)
        self._turn = threading.Lock()
        self._lent = user_code.Caller(has_own_thread=False)
        self._callers = list[user_code.Caller]()  # the first idle one makes a call in this process
        self._functions: dict[str, Callable | str] = {}  # for a helper, only its name
        # A reward may share anything with the user's task, unless the user says that it does not.
        may_leave = own.has_harmless_tasks or own.reward_workers > 1
        for name, spec, function in zip(own.reward_names, own.reward, given, strict=False):
            if spec == "task":
                continue
            leaves = may_leave and not spec.startswith(OBJECT)
            if leaves and self._helpers and self._helpers.can_run(spec):
                self._functions[name] = spec
            else:
                self._functions[name] = user_code.load(spec, function)

    def score(self, played: list[EpisodeState], problem: dict[str, Any], progress: dict) -> None:
        """Calls each function once for the group."""
        first = played[0]
        seconds = first.config.reward_timeout_secs
        offered = keywords(played, problem, progress)
        live = {"environments": [each.environment for each in played]}
        for name, function in self._functions.items():
            if not isinstance(function, str):
                own_copy = copy.deepcopy(offered) | live
                scores, logged = self._call_here(function, name, own_copy, seconds)
            elif self._helpers:
                scores, logged = self._helpers.score(function, name, offered, seconds)
            for each, score in zip(played, scores, strict=True):
                each.episode.rewards[name] = score
            for each, is_right in zip(played, logged.pop(ACC, ()), strict=False):
                each.episode.rewards.setdefault("acc", is_right)
            for metric, values in logged.items():
                metric = f"{name}/{metric}" if metric in first.config.reward_names else metric
                first.episode.logged.setdefault(metric, []).extend(values)

    def _call_here(
        self, function: Callable, name: str, offered: Keywords, seconds: float
    ) -> Scored:
        """Plain calls take turns, and async ones overlap. One that is late keeps its thread."""
        with self._turn:
            if not any(caller.is_idle for caller in self._callers):
                self._callers.append(user_code.Caller())
            caller = next(caller for caller in self._callers if caller.is_idle)
            begun = caller.submit(lambda: begin(function, name, offered, seconds))
            if not futures.wait([begun], seconds).done:
                raise user_code.TimeLimitError(name, seconds)
        return begun.result()()

    def lend_this_thread(self) -> None:
        """The main thread makes calls until `close`, which interrupts one that hangs."""

        def interrupt(number: int, frame: object) -> None:
            if not self._lent.is_idle:
                sys.exit()

        signal.signal(signal.SIGURG, interrupt)
        self._callers.insert(0, self._lent)
        try:
            self._lent.serve()
        finally:
            self._callers.remove(self._lent)

    def close(self) -> None:
        if self._helpers:
            self._helpers.close()
        if not self._lent.is_idle:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        for caller in (self._lent, *self._callers):
            caller.close()
