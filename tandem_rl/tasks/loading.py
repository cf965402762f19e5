"""From --task to a new Task for each episode."""

import functools
from collections.abc import Callable
from typing import Any

from tandem_rl import calls, user_code
from tandem_rl.config import Config
from tandem_rl.console import UserError, warn
from tandem_rl.rewards.functions import RewardFunctions
from tandem_rl.tasks.builtin import Calculator, Exact, Math
from tandem_rl.tasks.environments import Scene, TaskWithTools, ToolTask
from tandem_rl.tasks.task import Task


class Code:
    """The user's code in one worker. What is broken is refused before any model is loaded."""

    def __init__(self, own: Config) -> None:
        self.threads = calls.Threads()
        if own.task not in user_code.HARMLESS_TASKS:
            _load(own, explain=True)
        self.rewards = RewardFunctions(own.reward, own.task, self.threads)

    def task_maker(self, config: Config) -> Callable[[], Any]:
        """`config` is the run's, whose task may be a built-in one that this worker did not name."""
        if task := {"math": Math, "calculator": Calculator, "exact": Exact}.get(config.task):
            grade = functools.partial(self.rewards.same_formula, seconds=config.reward_timeout_secs)
            return functools.partial(task, grade)
        return _load(config)

    def __enter__(self) -> "Code":
        return self

    def __exit__(self, *error: object) -> None:
        self.rewards.close()
        self.threads.close()


def _load(config: Config, explain: bool = False) -> Callable[[], Any]:
    """The class or factory that --task names. Refuses now what could not work later."""
    if config.task == "swe":
        from tandem_rl import swe

        make = functools.partial(
            swe.RepairEnv,
            config.sandbox,
            config.step_timeout_secs / 2,
            config.reward_timeout_secs * 0.9,
            images=config.swe_images,
        )
        make().close()
        return make
    found = user_code.load(config.task)
    if not callable(found):
        raise UserError(
            "each episode needs a task of its own, so give its class and not an instance"
        )
    if not isinstance(found, type):
        return found
    if not hasattr(found, "reset"):
        raise UserError(f"{config.task} must be a class with a reset method; see docs/tasks.md")
    own = (
        found.reward is not Task.reward if issubclass(found, Task) else hasattr(found, "get_reward")
    )
    wanted = "task" in (config.reward or ["task"])
    if wanted and not own:
        raise UserError(
            f"{config.task} has no reward: give it get_reward(), subclass tandem_rl.tasks.Task "
            "with a reward(), or pass --reward FILE.py:function"
        )
    if explain and own and not wanted:
        warn(f"--reward replaces the reward of {config.task}; to keep it too, add --reward task")
    return found


def create(make: Callable[[], Any], scene: Scene) -> Task:
    task = made if isinstance(made := make(), Task) else ToolTask(made)
    if isinstance(task, TaskWithTools):
        task._scene = scene
    return task
