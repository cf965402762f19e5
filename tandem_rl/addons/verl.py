"""Calls a reward function in verl's convention, which takes one episode at a time."""

import asyncio
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from tandem_rl import rewards, user_code


def call(name: str, function: Callable, offered: rewards.Keywords, responses: list) -> Any:
    """`offered` is what TRL's would get, and `responses` each episode's text and replies.

    Returns the scores; or, if the function is async, a coroutine that does.
    """

    def column(key: str) -> Any:
        return offered.get(key, [None])[0]

    def score(result: Any) -> Any:
        """A number, or a dict with a "score", whose other numbers are logged."""
        if not isinstance(result, Mapping) or "score" not in result:
            return result
        for key, value in result.items():
            if key != "score" and isinstance(value, numbers.Real):
                offered["log_metric"](key, value)
        return result["score"]

    async def later() -> list:
        return [*map(score, await asyncio.gather(*map(user_code.without_exit, results)))]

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
    return later() if inspect.isawaitable(results[0]) else [*map(score, results)]
