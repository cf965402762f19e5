"""From --task and --reward to the code that one worker runs."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from tandem_rl.config import HARMLESS_TASKS, Config
from tandem_rl.console import UserError
from tandem_rl.optional import addon
from tandem_rl.rewards import numeric
from tandem_rl.tasks import calls
from tandem_rl.tasks.builtin import Calculator, Exact, Math
from tandem_rl.tasks.task import EpisodeState, Task

_BUILTIN: dict[str, Callable] = {"math": Math, "calculator": Calculator, "exact": Exact}


class Code(contextlib.ExitStack):
    """What is broken is refused here, before any model is loaded. Use it in a `with`."""

    def __init__(self, own: Config) -> None:
        super().__init__()
        self.threads = self.enter_context(contextlib.closing(calls.Threads()))
        self._starting = threading.Lock()
        self._formulas: Any = None
        if own.task not in HARMLESS_TASKS:
            self._make = addon("user_code").task_maker(own)
        self.rewards: Any = None
        if own.reward:
            self.rewards = addon("user_code").RewardFunctions(own, self.threads)
            self.callback(self.rewards.close)

    def new_task(self, state: EpisodeState) -> Task:
        """The run's task may be a built-in one that this worker did not name."""
        if builtin := _BUILTIN.get(state.config.task):
            task = builtin(self._same_formula)
        else:
            task = self._make(state.config)
        state.environment = task
        if not isinstance(task, Task):
            task = addon("tools").ToolTask(task)
        task._tandem = state
        return task

    def _same_formula(self, answer: numeric.Answer, gold: Any, seconds: float) -> float:
        """Without math-verify, a formula is never taken for a gold that is a plain number."""
        try:
            with self._starting:  # the grader has a process of its own
                if not self._formulas:
                    self._formulas = addon("symbolic").Grader()
                    self.callback(self._formulas.close)
        except UserError:
            if numeric.is_plain(gold):
                return 0.0
            raise
        return self._formulas.grade(answer, gold, seconds)
