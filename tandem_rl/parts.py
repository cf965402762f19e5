"""Turns flags into objects. This is the one file that knows the add-ons.

Each is imported when a flag asks for it. Without it, a run says what it lacks, or does with less.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tandem_rl import flags, problems, user_code
from tandem_rl.config import HARMLESS_TASKS, OBJECT, Config, LearnsFrom
from tandem_rl.console import FatalError, UserError, warn
from tandem_rl.engine import families, pretrained
from tandem_rl.engine.chat import ChatFiles
from tandem_rl.engine.families import Architecture, Tensors
from tandem_rl.engine.pretrained import Pretrained
from tandem_rl.episode import Group
from tandem_rl.metrics import Line
from tandem_rl.problems import Problems
from tandem_rl.tasks import Exact, Task

if TYPE_CHECKING:  # rewards and tasks import this file, and must not have to import JAX
    from tandem_rl.addons.curriculum import Curriculum
    from tandem_rl.addons.helpers import Helpers
    from tandem_rl.engine.placement import Model, Sizes
    from tandem_rl.fleet import Fleet
    from tandem_rl.local_workers import Launch
    from tandem_rl.run import Run


def _has(addon: str) -> bool:
    return any(Path(__file__).parent.glob(f"addons/{addon}*"))


def with_recorded(typed: dict[str, Any]) -> dict[str, Any]:
    """A run that resumes keeps the flags that it had, and so does a model that is evaluated."""
    if not _has("recorded"):
        return typed
    from tandem_rl.addons import recorded

    return recorded.for_evaluating(typed) if typed.get("evaluate") else recorded.for_resuming(typed)


# Problems. `given` is the keywords, which have the rows themselves if those were passed in Python.


def training(c: Config, given: dict, learns_from: LearnsFrom = "rewards") -> Problems | None:
    return _problems(c, given, "dataset", "dataset_split", False, learns_from)


def held_out(c: Config, given: dict) -> Problems | None:
    is_within = not c.eval_dataset and (c.eval_split or "builtin:" in str(c.dataset))
    return _problems(c, given, "dataset" if is_within else "eval_dataset", "eval_split", True)


def for_evaluation(c: Config) -> Problems:
    """What --evaluate plays."""
    found = held_out(c, {}) or _problems(c, {}, "dataset", "dataset_split", True) or training(c, {})
    if not found:
        raise UserError(f"{c.eval_dataset} has no held-out problems; give it as --dataset")
    return found


def _problems(
    c: Config, given: dict, flag: str, split: str, is_test: bool, kind: LearnsFrom = "rewards"
) -> Problems | None:
    if not (name := getattr(c, flag)):
        return None
    if isinstance(name, tuple) or len(c.tasks) > 1 or c.dataset_weights[1:]:
        from tandem_rl.addons import mixes

        load = partial(_problems, flag=flag, split=split, is_test=is_test, kind=kind)
        return mixes.load(c, given, flag, is_test, load)
    rows = flags.listed(given[flag])[0] if name.startswith(OBJECT) else None
    if name == "builtin:compare":
        return Problems(name, problems.comparisons()[is_test])
    if not _has("datasets"):
        return Problems(name, problems.read_jsonl(name) if rows is None else list(rows))
    from tandem_rl.addons import datasets

    return datasets.load(name, rows, c, datasets.Split(split, is_test), kind)


# Tasks and rewards


def task_makers(own: Config, given: Any) -> list[Callable[[Config], Any]]:
    """Given the run's config, each makes one episode's task. What could not work is refused now."""
    objects = flags.listed(given or own.task)
    return [_task_maker(own, spec, each) for spec, each in zip(own.tasks, objects, strict=True)]


def _task_maker(own: Config, spec: str, given: Any) -> Callable[[Config], Any]:
    if spec in HARMLESS_TASKS:  # and the run's may be another of them
        return _builtin_task
    if spec == "swe":
        from tandem_rl.addons import swe

        return swe.task_maker(own)
    make: Any = user_code.load(spec, given)
    if isinstance(make, type):
        if not hasattr(make, "reset"):
            raise UserError(f"{spec} must be a class with a reset method; see docs/tasks.md")
        is_task = issubclass(make, Task)
        has_reward = make.reward is not Task.reward if is_task else hasattr(make, "get_reward")  # type: ignore[attr-defined]
        if "task" in own.reward_names and not has_reward:
            raise UserError(
                f"{spec} has no reward: give it get_reward(), subclass tandem_rl.tasks.Task "
                "with a reward(), or pass --reward FILE.py:function"
            )
        if has_reward and "task" not in own.reward_names:
            warn(f"--reward replaces the reward of {spec}; to keep it too, add --reward task")
    return lambda config: make()


def _builtin_task(c: Config) -> Task:
    if _has("math_tasks"):
        from tandem_rl.addons import math_tasks

        return math_tasks.TASKS[c.tasks[0]]()
    if c.task == "exact" or (c.task == "math" and "task" not in c.reward_names):
        return Exact()
    raise FatalError(f"--task {c.task} needs tandem_rl.addons; give --task exact, or a --reward")


def helpers(count: int) -> "Helpers | None":
    if not _has("helpers"):
        return None
    from tandem_rl.addons import helpers

    return helpers.Helpers(count)


def as_task(environment: Any) -> Task:
    """Any other class is one in TRL's convention."""
    if isinstance(environment, Task):
        return environment
    from tandem_rl.addons import tools

    return tools.ToolTask(environment)


def agent_class() -> type[Task]:
    from tandem_rl.addons import agents

    return agents.OpenAIAgent


def grade(completion: Any, gold: Any, *about: Any) -> float | None:
    from tandem_rl.addons import grader

    return grader.grade_completion(completion, gold, *about)


def call_as_verl(name: str, function: Callable, offered: dict, responses: list) -> Any:
    from tandem_rl.addons import verl

    return verl.call(name, function, offered, responses)


# The model


def architecture(resolved: families.Settings) -> Architecture:
    if resolved.get("model_type") in families.LLAMAS:
        return families.read(resolved)
    from tandem_rl.addons import models

    return models.read(resolved)


def model(
    model_id: str, revision: str | None = None, check_fits: pretrained.Check = lambda arch: None
) -> Pretrained:
    """`check_fits` may refuse it before any of its weights are downloaded or read."""
    folder = pretrained.locate(model_id, revision, architecture, check_fits)
    is_checkpoint = (folder / "state.json").exists() and not (folder / "config.json").exists()
    if not is_checkpoint and not (folder / "adapter_config.json").exists():
        return pretrained.read(folder, architecture, check_fits).named(model_id, folder)
    from tandem_rl.addons import derived_models

    return derived_models.read(folder, check_fits).named(model_id, folder)


def trained_weights(c: Config, source: Pretrained) -> Tensors:
    """Those that a new run begins with."""
    if not c.lora_rank:
        return source.tensors()
    from tandem_rl.addons import lora

    return lora.initial(source.arch, c.lora_rank, c.seed)


def whole_model(run: "Run", source: Pretrained, trained: Callable[[], Tensors]) -> Callable:
    """What gives the tensors for model/. With LoRA, adapter/ is written first."""
    if not run.config.lora_rank:
        return trained
    from tandem_rl.addons import lora

    return lora.export(run, dict(trained()), source)


# Devices


class Plan(NamedTuple):
    sizes: "Sizes | None" = None  # of the trainer's passes
    worker: float = 0  # the bytes that a local worker is offered, if it shares the trainer's memory
    description: str = ""


def planner(c: Config, workers: int) -> Callable[[Architecture], Plan]:
    """The plan refuses a model that cannot fit beside so many local workers."""
    if not _has("memory"):
        return lambda arch: Plan()
    from tandem_rl.addons import memory

    return memory.planner(c, workers)


def fit_worker(model: "Model", c: Config) -> tuple["Model", int]:
    """The model with passes that fit, and how many tokens the cache may hold."""
    if not _has("memory"):
        return model, 2**30
    from tandem_rl.addons import memory

    return memory.for_worker(model, c)


def local_worker(c: Config, index: int, plan: Plan) -> "Launch":
    from tandem_rl import local_workers

    if not plan.worker:
        return partial(local_workers.Process, local_workers.settings(c, index), {})
    from tandem_rl.addons import sharing

    return sharing.local_worker(c, index, plan.worker)


def in_every_process(c: Config, learner_class: type) -> Any:
    """With several trainer processes, each call on the learner is made in all of them."""
    if not c.coordinator:
        return learner_class
    from tandem_rl.addons import cluster

    return cluster.Everywhere(learner_class)


def in_first_process(c: Config, train: Callable, learner_class: type, *tuples: type) -> None:
    if not c.coordinator:
        return train()
    from tandem_rl.addons import cluster

    cluster.run(c, train, learner_class, *tuples)


# What watches


class Observer(Protocol):
    def see(self, line: Line, groups: list[Group]) -> None:
        """A line of metrics.jsonl, with the groups of its step or evaluation."""

    def close(self) -> None: ...


def preview(
    c: Config, source: Pretrained, rows: Problems, held_out: Problems | None, typed: dict | None
) -> list[Observer]:
    """Says at once what the model will be asked, and refuses flags that it cannot honour.

    `typed` is None for a run that resumes.
    """
    if not _has("preview"):
        return []
    from tandem_rl.addons import preview

    return [preview.Preview(c, source, rows, held_out, typed)]


def curriculum(c: Config, rows: Problems | None, state: dict[str, Any]) -> "Curriculum | None":
    if not c.curriculum or not rows:
        return None
    from tandem_rl.addons.curriculum import Curriculum

    return Curriculum(c, rows, state)


def receiver(fleet: "Fleet", learner: Any) -> Callable[[Future[Group]], Group]:
    """What waits for a group, and makes sure that it was sampled from the learner's policy."""
    if not _has("audit"):
        return fleet.wait_for
    from tandem_rl.addons import audit

    return audit.Audit(fleet, learner).wait_for


def summary(c: Config) -> Callable[[Line], str]:
    """What turns a line of metrics.jsonl into one for the console."""
    if not _has("progress"):
        shown = "step", "reward", "loss", "eval/pass@1"
        return lambda line: "  ".join(f"{name} {line[name]}" for name in shown if name in line)
    from tandem_rl.addons import progress

    return progress.Progress(c).summary


def observers(run: "Run", state: dict[str, Any], chat: ChatFiles) -> list[Observer]:
    found: list[Observer] = []
    if run.config.patience:
        from tandem_rl.addons import patience

        found.append(patience.Patience(run, state))
    if _has("advice"):
        from tandem_rl.addons import advice

        found.append(advice.Advice(run, chat))
    if _has("charts"):
        from tandem_rl.addons import charts

        found.append(charts.Charts(run))
    return found


def predictions(c: Config, source: Pretrained, rows: Problems, group: Group) -> list[dict]:
    """For predictions.jsonl, if the episodes changed a repository."""
    source_rows, _ = rows.locate(group.row)
    has_patch = any(episode.patch is not None for episode in group.episodes)
    if c.tasks[source_rows.task] != "swe" and not has_patch:
        return []
    from tandem_rl.addons import swe

    return [swe.prediction(c, source, rows[group.row], group)]


def score(c: Config) -> Line:
    from tandem_rl.addons import scoring

    return scoring.score(c)


def repair_class() -> type:
    from tandem_rl.addons import swe

    return swe.RepairEnv
