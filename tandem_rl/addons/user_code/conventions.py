"""How a reward function is called, and what it may return, in TRL's convention and in verl's.

A request is JSON, and so is the result, so the function may be in this process or in another.
"""

import ast
import asyncio
import copy
import inspect
import numbers
from collections.abc import Callable, Collection, Mapping, Set
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tandem_rl.addons.user_code import importing
from tandem_rl.config import Given
from tandem_rl.console import UserError
from tandem_rl.hub.chat import Chat
from tandem_rl.rewards.totals import checked
from tandem_rl.tasks import calls
from tandem_rl.tasks.task import EpisodeState

RewardRequest = dict[str, Any]
_TRL = "prompts completions completion_ids environments trainer_state log_metric log_extra".split()
_VERL = "data_source solution_str ground_truth extra_info".split()


def request(
    played: list[EpisodeState], problem: dict[str, Any], progress: dict, chat: Chat
) -> RewardRequest:
    episodes = [each.episode for each in played]
    lists = {name: [value] * len(played) for name, value in problem.items() if name != "prompt"}
    if isinstance(problem.get("prompt"), str):  # a completion has the form of its prompt
        lists["prompts"] = [problem["prompt"]] * len(played)
        lists["completions"] = [e.messages[e.replies[-1]]["content"] for e in episodes]
    else:
        lists["prompts"] = [e.messages[: e.replies[0]] for e in episodes]
        lists["completions"] = [e.messages[e.replies[0] :] for e in episodes]
    lists["completion_ids"] = [e.tokens[e.prompt_length :].tolist() for e in episodes]
    # verl decodes all that follows the prompt. Its count of turns includes the prompt and tools'.
    responses = [chat.reply(ids) for ids in lists["completion_ids"]]
    turns = [2 * len(e.replies) for e in episodes]
    return {"lists": lists, "progress": progress, "responses": responses, "turns": turns}


def call(spec: str, function: Callable, request: RewardRequest, environments: Any) -> Any:
    """Returns {"scores", "logged"}; or, if the function is async, a coroutine that does."""
    name = spec.rpartition(":")[2]
    signature = inspect.signature(function)
    is_verl = "solution_str" in signature.parameters
    lists = copy.deepcopy(request["lists"])
    count = len(lists["prompts"])
    logged: dict[str, list[float]] = {}

    def log_metric(metric: str, value: Any) -> None:
        if (number := checked(metric, value)) is not None:
            logged.setdefault(str(metric), []).append(number)

    def finish(results: list) -> dict[str, Any]:
        scores = [_verl_score(x, log_metric) for x in results] if is_verl else results[0]
        wrong = isinstance(scores, str | bytes | Mapping | Set)
        if wrong or not hasattr(scores, "__len__") or len(scores) != count:
            raise UserError(f"{name} must return a list of {count} rewards, not {scores!r:.80}")
        return {"scores": [checked(name, score) for score in scores], "logged": logged}

    async def finish_later(results: list) -> dict[str, Any]:
        return finish(await asyncio.gather(*map(calls.without_exit, results)))

    if is_verl:
        rows = ({column: lists[column][i] for column in lists} for i in range(count))
        offers = list(map(_for_verl, rows, request["responses"], request["turns"]))
    else:
        helpers = {
            "trainer_state": SimpleNamespace(**request["progress"]),
            "log_metric": log_metric,
        }
        helpers["log_extra"] = lambda column, values: None  # TRL's table of completions
        offers = [helpers | lists | {"environments": environments}]
    results = [function(**{key: x[key] for key in _taken(name, signature, x)}) for x in offers]
    return finish_later(results) if inspect.isawaitable(results[0]) else finish(results)


def _for_verl(row: dict[str, Any], response: str, turns: int) -> dict[str, Any]:
    model = row.get("reward_model")
    truth = model.get("ground_truth") if isinstance(model, dict) else row.get("answer")
    extra = row.get("extra_info") or {}
    extra = {"num_turns": turns} | extra if isinstance(extra, dict) else extra
    values = row.get("data_source"), response, truth, extra
    return dict(zip(_VERL, values, strict=True))


def _verl_score(result: Any, log_metric: Callable) -> Any:
    """A number, or a dict with a "score", whose other numbers are logged."""
    if not isinstance(result, Mapping) or "score" not in result:
        return result
    for name, value in result.items():
        if name != "score" and isinstance(value, numbers.Real):
            log_metric(name, value)
    return result["score"]


def _taken(name: str, signature: inspect.Signature, offered: Collection[str]) -> list[str]:
    """The offered keywords that the function takes."""
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    taken = [key for key in offered if takes_all or key in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        raise UserError(
            f"{name} is {error}; it can take the keywords {sorted(offered)!s:.1000}"
        ) from None
    return taken


def check_signatures(specs: Collection[str], columns: Collection[str]) -> None:
    """Before a model loads. It imports nothing, since a trainer's host may lack the packages."""
    for spec in specs:
        name = spec.rpartition(":")[2]
        path = importing.source_file(spec)
        function = spec.value if isinstance(spec, Given) else path and _empty_copy(path, name)
        if function:
            if not callable(function):
                raise UserError(f"a reward must be a function, not {function!r:.80}")
            signature = inspect.signature(function)
            for_trl = [*_TRL, *(column for column in columns if column != "prompt")]
            _taken(name, signature, _VERL if "solution_str" in signature.parameters else for_trl)


def _empty_copy(path: Path, name: str) -> Callable | None:
    """A function with the parameters of a plain `def name` in the file, and none of its code."""
    for node in reversed(importing.parsed(path).body):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
            given = node.args
            given.defaults = [ast.Constant(0) for _ in given.defaults]
            given.kw_defaults = [value and ast.Constant(0) for value in given.kw_defaults]
            for argument in ast.walk(given):
                argument.annotation = None  # type: ignore[attr-defined]
            return None if node.decorator_list else eval(f"lambda {ast.unparse(given)}: 0")
        if any(isinstance(x, ast.Name) and x.id == name for x in getattr(node, "targets", ())):
            break
    return None
