"""From --task to a new Task for each episode."""

import functools
from collections.abc import Callable
from typing import Any

from tandem_rl import user_code
from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.model.chat import Chat
from tandem_rl.tasks.builtin import Calculator, Math
from tandem_rl.tasks.environments import ToolTask
from tandem_rl.tasks.task import Task


def load(config: Config) -> Callable[[], Any]:
    """The class that --task names. Refuses now what could not work later."""
    if config.task == "swe":
        from tandem_rl import swe

        make = functools.partial(
            swe.RepairEnv,
            config.sandbox,
            config.step_timeout_secs / 2,
            config.reward_timeout_secs * 0.9,
        )
        make().close()
        return make
    found = {"math": Math, "calculator": Calculator}.get(config.task) or user_code.load(config.task)
    if not isinstance(found, type) or not hasattr(found, "reset"):
        raise UserError(f"{config.task} must be a class with a reset method; see docs/tasks.md")
    own = (
        found.reward is not Task.reward if issubclass(found, Task) else hasattr(found, "get_reward")
    )
    if not own and not config.reward:
        raise UserError(
            f"{config.task} has no reward: give it get_reward(), subclass tandem_rl.tasks.Task "
            "with a reward(), or pass --reward"
        )
    return found


def create(make: Callable[[], Any], config: Config, chat: Chat) -> Task:
    if isinstance(make, type) and issubclass(make, Task):
        return make()
    native = chat.knows_tools and config.tool_format == "auto"
    return ToolTask(make, native, config.system_prompt)
