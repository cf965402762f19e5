"""--evaluate: one worker plays a dataset's tickets with no trainer, under the same fault policy."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import Awaitable, Callable

import comms
from tandem_rl.config import Config
from tandem_rl.console import progress
from tandem_rl.episode import Group, from_wire
from tandem_rl.hub.pretrained import Pretrained
from tandem_rl.optional import addon
from tandem_rl.run import preview
from tandem_rl.run.metrics import Evaluation, Line
from tandem_rl.run.results import Results
from tandem_rl.scheduling.tickets import Tickets
from tandem_rl.tasks import calls
from tandem_rl.tasks.problems import Problems

PlayTicket = Callable[[comms.TicketMessage], Awaitable[comms.GroupMessage | comms.Failed]]


async def evaluate(
    config: Config, problems: Problems, source: Pretrained, answer: PlayTicket, results: Results
) -> Line:
    samples = config.num_generations if config.temperature else 1
    index = config.worker_index or 0
    playing = dataclasses.replace(config, num_generations=samples)
    tickets = Tickets(playing, problems=None, held_out=problems, step=0, last=0)
    tickets.ledger.join(index, 2 * config.decode_slots)
    tickets.on_first_episode = preview.show(config, problems, source)
    vocabulary = source.arch.vocabulary
    answered = asyncio.Event()

    async def play(ticket: comms.TicketMessage) -> None:
        if isinstance(sent := await answer(ticket), comms.Failed):
            tickets.fail(index, index, sent.ticket, sent.error)
        else:
            episodes = from_wire(sent.episodes, sent.arrays, vocabulary)
            group = Group(sent.ticket, row=-1, worker=index, version=0, episodes=episodes)
            tickets.deliver(index, group, sent.prompt_length)
        answered.set()

    metrics = Evaluation(config.max_prompt_length, config.pass_reward)
    async with calls.in_background() as start:
        for number in progress(tickets.ledger.evaluate(len(problems), samples), unit="problem"):
            while number not in tickets.ledger.results:
                for ticket in tickets.assign().get(index, ()):
                    start(play(ticket))
                with contextlib.suppress(TimeoutError):  # a worker's rest may be over
                    await asyncio.wait_for(answered.wait(), 0.1)
                answered.clear()
            group = tickets.ledger.results.pop(number)
            group.ticket = group.row
            metrics.add(group)
            results.add("episodes.jsonl", group.log_lines(0, config.temperature))
            if config.task == "swe" or any(episode.patch is not None for episode in group.episodes):
                prediction = addon("swe").prediction(config, problems[group.row], group)
                results.add("predictions.jsonl", [json.dumps(prediction)])
    result = {"dataset": problems.name, "rows_ungradable": problems.skipped} | metrics.result()
    return result | {"k": samples, "pass@k": result[f"pass@{samples}"]}
