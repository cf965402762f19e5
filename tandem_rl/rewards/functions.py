"""The run's rewards together: where each one runs, and how they add up."""

import contextlib
import functools
import math
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

import comms
from tandem_rl import calls, user_code
from tandem_rl.config import Config, Given
from tandem_rl.console import warn
from tandem_rl.episode import Episode
from tandem_rl.rewards import conventions
from tandem_rl.rewards.pool import Pool

Played = tuple[Episode, int, Any]  # with how many of its messages are the prompt, and its task
_SYMBOLIC = "tandem_rl.rewards.symbolic:same_formula"


class RewardFunctions:
    """Each is called once for a group. Those that cannot leave this process run on its threads."""

    def __init__(self, specs: tuple[str, ...], task: str, threads: calls.Threads) -> None:
        self._specs = specs or ("task",)
        self._names, self._threads = user_code.reward_names(self._specs), threads
        self._pools: dict[str, Pool] = {}
        self._starting = threading.Lock()
        self._here: dict[str, Callable] = {}  # by name
        by_folder: dict[Any, list[str]] = {}  # so that each folder's `helper.py` is its own
        stay = [spec for spec in specs if isinstance(spec, Given) or _may_share_state(spec, task)]
        for spec in specs:
            if spec not in ("task", *stay):
                path = user_code.source_file(spec)
                by_folder.setdefault(path and path.parent, []).append(spec)
        with contextlib.ExitStack() as unless_all_is_well:
            unless_all_is_well.callback(self.close)
            for together in by_folder.values():
                self._pools |= dict.fromkeys(together, Pool(together))
            for name, spec in zip(self._names, self._specs, strict=True):
                if spec in stay or (spec != "task" and spec in self._pools[spec].live):
                    self._here[name] = user_code.load(spec)
            unless_all_is_well.pop_all()
        if self._here and "math_verify" in sys.modules:
            warn(
                f"{list(self._here)} run on threads, where math-verify's time limits raise errors. "
                "Pass it parsing_timeout=None and timeout_seconds=None, or use FILE.py:function"
            )

    async def score(self, played: list[Played], ticket: comms.Ticket, config: Config) -> None:
        """Sets each reward to the weighted sum. It is None only if every function says None."""
        episodes, seconds = [episode for episode, *_ in played], config.reward_timeout_secs
        progress = {"global_step": max(ticket.ticket, 0) // config.batch_size, "epoch": 0.0}
        progress |= {"max_steps": config.max_steps} | (ticket.progress or {})
        for name, spec in zip(self._names, self._specs, strict=True):
            if spec == "task" or not played:  # episodes come with their task's reward
                continue
            request = conventions.request([each[:2] for each in played], ticket.problem, progress)
            with contextlib.closing(calls.Caller(self._threads)) as call:
                if function := self._here.get(name):
                    live = [environment for *_, environment in played]
                    ask = functools.partial(conventions.call, name, function, request, live)
                    ask.__qualname__ = name  # type: ignore[attr-defined]
                    result = await call(seconds, ask)
                else:
                    result = await call(None, self._pools[spec].call, spec, request, seconds)
            for episode, score in zip(episodes, result["scores"], strict=True):
                episode.rewards[name] = score
            for metric, values in result["logged"].items():
                metric = f"{name}/{metric}" if metric in self._names else metric
                episodes[0].logged.setdefault(metric, []).extend(values)
        weights = dict(zip(self._names, config.reward_weights, strict=False))
        for episode in episodes:
            terms = [weights.get(n, 1) * r for n, r in episode.rewards.items() if r is not None]
            episode.reward = math.fsum(terms) if terms else None

    def same_formula(self, reply: str, gold: Any, seconds: float) -> float:
        """For the math task, on an episode's thread. Its helper starts when it is first needed."""
        with self._starting:
            if _SYMBOLIC not in self._pools:
                self._pools[_SYMBOLIC] = Pool([_SYMBOLIC])
        lists = {"prompts": [""], "completions": [reply], "answer": [gold]}
        request = {"lists": lists, "replies": [reply], "progress": {}}
        return self._pools[_SYMBOLIC].call(_SYMBOLIC, request, seconds)["scores"][0]

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()


def _may_share_state(reward: str, task: str) -> bool:
    """It may read what the task left in a module that both use. A need for signals comes first."""
    own = user_code.files_of(reward)
    needs_main = any(re.search(rb"math_verify|\bsignal\.", path.read_bytes()) for path in own)
    return not needs_main and bool({*own} & {*user_code.files_of(task)})


def penalize(cut_short: list[Episode], group: list[Episode]) -> None:
    """Gives unscored episodes that hit a limit a reward of 0, or less if a sibling earned less."""
    floor = min([0.0, *(episode.reward for episode in group if episode.reward is not None)])
    for episode in cut_short:
        episode.reward = floor
