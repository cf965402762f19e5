"""Calls a reward function in verl's convention, which takes one episode at a time."""

import asyncio
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tandem_rl import rewards, user_code


def call(name: str, function: Callable, offered: rewards.Keywords, responses: list) -> Any:
    """`offered` is what TRL's would get, and `responses` each episode's text and replies.

    Returns the scores; or, if the function is async, a coroutine that does.
    """

    def column(key: str) -> Any:
        return offered.get(key, [None])[0]

    def scores(results: list) -> list:
        """Each is a number, or a dict with a "score", whose other numbers are logged."""
        dicts = [x if isinstance(x, Mapping) and "score" in x else {"score": x} for x in results]
        has_acc = any(isinstance(each.get("acc"), numbers.Real | np.bool_) for each in dicts)
        for each in dicts:
            if has_acc:
                offered["log_metric"](rewards.ACC, each.get("acc") or 0)
            for key, value in each.items():
                if key not in ("score", "acc") and isinstance(value, numbers.Real):
                    offered["log_metric"](key, value)
        return [each["score"] for each in dicts]

    async def later() -> list:
        return scores(await asyncio.gather(*map(user_code.without_exit, results)))

    model = column("reward_model")
    truth = model.get("ground_truth") if isinstance(model, dict) else column("answer")
    extra = column("extra_info") or {}
    results = []
    for text, replies in responses:
        keywords = {"data_source": column("data_source"), "solution_str": text}
        # verl's count of turns includes the prompt and the tools' results.
        info = {"num_turns": 2 * replies} | extra if isinstance(extra, dict) else extra
        keywords |= {"ground_truth": truth, "extra_info": info}
        results.append(rewards.call_with(name, function, keywords))
    return later() if inspect.isawaitable(results[0]) else scores(results)
