"""Tasks: what the model is asked, what it is told after each reply, and what it earns."""

import functools
import inspect
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from tandem_rl import swe, tools, user_code
from tandem_rl.chat import Chat, Messages, is_messages, without_thinking
from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.rewards import numeric_answer

__all__ = ["Task"]


class Task:
    """Subclass this for `--task FILE.py:Class`. Each episode gets an instance and a thread.

    As it stands it is the one-turn task: ask the row's prompt, and end after the reply.
    """

    def reset(self, row: dict[str, Any]) -> Messages:
        """Returns the opening messages."""
        prompt = row.get("prompt") or ""
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def step(self, reply: str) -> Messages | None:
        """Returns what the model is told next, or None to end the episode."""
        return None

    def reward(self) -> float | None:
        """Called once the episode is over, unless --reward replaces it. None means unscored."""
        raise NotImplementedError(
            "give the task a reward method, or pass --reward FILE.py:function"
        )

    def close(self) -> None:
        """Always called, however the episode ended."""


class Math(Task):
    def reset(self, row: dict[str, Any]) -> Messages:
        self.answer, self.reply = row.get("answer"), ""
        return super().reset(row)

    def step(self, reply: str) -> Messages | None:
        self.reply = reply
        return None

    def reward(self) -> float | None:
        return numeric_answer([self.reply], [self.answer])[0]


class Calculator(Math):
    """Arithmetic with a calculator, called in plain text that a very small model can write."""

    EXAMPLE = (
        ("user", "What is 23 * 47?"),
        ("assistant", "calc(23 * 47)"),
        ("user", "Result: 1081"),
        ("assistant", "1081"),
    )
    CALL = re.compile(r"calc\(([^()\n]*)\)")
    SUM = re.compile(r" *(-?\d{1,30}(?:\.\d{1,30})?) *([-+*/]) *(-?\d{1,30}(?:\.\d{1,30})?) *")
    OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}

    def reset(self, row: dict[str, Any]) -> Messages:
        asked = super().reset(row)
        system = asked[:1] if asked[0]["role"] == "system" else []
        example = [{"role": role, "content": content} for role, content in self.EXAMPLE]
        return system + example + asked[len(system) :]

    def step(self, reply: str) -> Messages | None:
        if not (call := self.CALL.search(without_thinking(reply))):
            return super().step(reply)
        if not (parts := self.SUM.fullmatch(call[1])) or (parts[2], float(parts[3])) == ("/", 0):
            return [{"role": "user", "content": "Error: write one sum, such as calc(23 * 47)"}]
        value = self.OPERATORS[parts[2]](Fraction(parts[1]), Fraction(parts[3]))
        shown = value if value.denominator == 1 else float(value)
        return [{"role": "user", "content": f"Result: {shown}"}]


class ToolTask(Task):
    """Adapts a class in TRL's environment convention, whose public methods are the tools.

    Two additions: `close()` is clean-up rather than a tool, and a tool may end the episode by
    setting `episode_over`.
    """

    def __init__(self, make: Callable[[], Any], native: bool, system_prompt: str) -> None:
        self.env, self.native, self.system_prompt = make(), native, system_prompt
        members = inspect.getmembers(type(self.env), inspect.isfunction)
        public = [
            n for n, _ in members if not n.startswith("_") and n not in ("reset", "get_reward")
        ]
        self.closes = "close" in public and not inspect.signature(self.env.close).parameters
        names = [name for name in public if not (self.closes and name == "close")]
        self.schemas = {name: tools.schema(getattr(self.env, name)) for name in names}

    def reset(self, row: dict[str, Any]) -> Messages:
        *messages, last = with_system(super().reset(row), self.system_prompt)
        observation = user_code.resolved(self.env.reset(**row))
        messages.append(last | {"content": last["content"] + (observation or "")})
        if self.native or not self.schemas:
            return messages
        manual = tools.instructions(list(self.schemas.values()))
        if messages[0]["role"] == "system":
            manual = f"{messages.pop(0)['content']}\n\n{manual}"
        return with_system(messages, manual)

    def step(self, reply: str) -> Messages | None:
        results = []
        for call in tools.parse(without_thinking(reply)):
            results.append({"role": "tool", "name": call.name, "content": self._run(call)})
            if getattr(self.env, "episode_over", False):
                return None
        if results and not self.native:
            return [{"role": "user", "content": "\n\n".join(r["content"] for r in results)}]
        return results or None

    def _run(self, call: tools.Call) -> str:
        if call.error or call.name not in self.schemas:
            return f"Error: {call.error or f'no tool {call.name!r}; use {list(self.schemas)}'}"
        try:
            arguments = tools.typed(call.arguments, self.schemas[call.name])
            return str(user_code.resolved(getattr(self.env, call.name)(**arguments)))
        except Exception as error:  # the model's mistake, and its to learn from
            return f"Error: {type(error).__name__}: {error}"

    def reward(self) -> float | None:
        return self.env.get_reward() if hasattr(self.env, "get_reward") else super().reward()

    def close(self) -> None:
        if self.closes:
            user_code.resolved(self.env.close())


def with_system(messages: Messages, text: str) -> Messages:
    if not text or messages[0]["role"] == "system":
        return list(messages)
    return [{"role": "system", "content": text}, *messages]


def checked(messages: Any, method: str) -> Messages:
    """A task's mistake is best reported here, in its own terms."""
    if not messages or not is_messages(messages):
        raise UserError(
            f"the task's {method} must return a list of messages, each with role and content "
            f"text, not {messages!r:.200}"
        )
    return messages


def environment(task: Task | None) -> Any:
    """The user's own object, which reward functions get as `environments`."""
    return task.env if isinstance(task, ToolTask) else task


def template_tools(task: Task) -> list[dict[str, Any]]:
    """The tools that the chat template is to describe."""
    return list(task.schemas.values()) if isinstance(task, ToolTask) and task.native else []


def load(config: Config) -> Callable[[], Any]:
    """The class that --task names. Refuses now what could not work later."""
    if config.task == "swe":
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
