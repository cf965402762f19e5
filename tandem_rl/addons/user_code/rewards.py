"""The run's reward functions, and where each one runs.

A function runs in a helper process, unless it could not work there: it was passed as an object,
it shares a file with the task, or it uses the episodes' environments.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tandem_rl.addons.background import Background
from tandem_rl.addons.user_code import conventions, importing
from tandem_rl.addons.user_code.in_process import InProcess
from tandem_rl.addons.user_code.pool import Pool
from tandem_rl.config import Config, Given
from tandem_rl.hub.chat import Chat
from tandem_rl.tasks import calls
from tandem_rl.tasks.task import EpisodeState

if TYPE_CHECKING:  # helper processes import this package, and start sooner without it
    import comms


def _homes(spec: str) -> set[object]:
    """Where its globals are: the module that it names, and the files that come with that."""
    return {spec.rpartition(":")[0], *importing.files_of(spec)}


class RewardFunctions:
    def __init__(self, own: Config, threads: calls.Threads) -> None:
        self._specs = {
            n: x for n, x in zip(own.reward_names, own.reward, strict=True) if x != "task"
        }
        of_task = _homes(own.task)
        self._here = {
            name: importing.load(spec)
            for name, spec in self._specs.items()
            if isinstance(spec, Given) or of_task & _homes(spec)
        }
        self._in_process = InProcess(threads)
        away = {name: spec for name, spec in self._specs.items() if name not in self._here}
        self._pool = Pool(list(away.values()), own.reward_workers) if away else None
        if self._pool:
            self._here |= {n: importing.load(x) for n, x in away.items() if x in self._pool.live}

    async def score(
        self, played: list[EpisodeState], ticket: "comms.TicketMessage", config: Config, chat: Chat
    ) -> None:
        """Calls each function once for the group."""
        progress = {"global_step": max(ticket.ticket, 0) // config.batch_size, "epoch": 0.0}
        progress |= {"max_steps": config.max_steps} | (ticket.progress or {})
        request = conventions.request(played, ticket.problem, progress, chat)
        for name in self._specs:
            result = await self._call(name, request, played, config.reward_timeout_secs)
            for each, score in zip(played, result["scores"], strict=True):
                each.episode.rewards[name] = score
            for metric, values in result["logged"].items():
                metric = f"{name}/{metric}" if metric in config.reward_names else metric
                played[0].episode.logged.setdefault(metric, []).extend(values)

    async def _call(
        self, name: str, request: dict, played: list[EpisodeState], seconds: float
    ) -> dict:
        spec = self._specs[name]
        if self._pool and name not in self._here:
            if result := await calls.on_thread(self._pool.call, spec, request, seconds):
                return result
            self._here[name] = importing.load(spec)  # it looked for environments in its **kwargs
        environments = [each.environment for each in played]
        ask = functools.partial(conventions.call, name, self._here[name], request, environments)
        return await self._in_process.call(name, ask, seconds)

    def wait_while(self, is_working: Callable[[], bool]) -> None:
        """If this is the main thread, it runs rewards meanwhile. Any other returns at once."""
        if threading.current_thread() is threading.main_thread():
            self._in_process.lend_main_thread(is_working)

    def run(self, coroutine: Any) -> Any:
        """As asyncio.run, but with the loop on another thread, so that this one is free."""
        with contextlib.closing(Background(lambda: coroutine, timeout=30)) as running:
            self.wait_while(lambda: not running.outcome.done())
            return running.outcome.result()

    def close(self) -> None:
        self._in_process.close()
        if self._pool:
            self._pool.close()
