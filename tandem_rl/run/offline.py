"""--evaluate and --score, which measure a model with no trainer."""

import asyncio
import itertools
import json
import time
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

import comms
from tandem_rl import calls, episode
from tandem_rl.config import Config
from tandem_rl.console import UserError, described, progress, say, warn
from tandem_rl.data.problems import Problems
from tandem_rl.episode import Episode, Group
from tandem_rl.model import decoder, devices, memory, scoring
from tandem_rl.model.families import Architecture
from tandem_rl.model.placement import Model
from tandem_rl.model.pretrained import Pretrained
from tandem_rl.model.sampler import SamplerError
from tandem_rl.run import files, metrics, patience


def open_model(config: Config, split: Literal["tokens", "heads"]) -> tuple[Pretrained, Model]:
    mesh = devices.mesh_for(config, config.worker_index or 0)

    def check_fits(arch: Architecture) -> None:
        if split == "heads":
            memory.for_worker(Model.of(arch, mesh, split, config), config)

    source = Pretrained(config.model_id, check_fits=check_fits)
    model = decoder.build(source.arch, mesh, split, config)
    say(f"{config.model_id} on {devices.describe(mesh)}, in {model.dtype}")
    return source, model


class Results:
    """The files of one measurement. Those of an earlier one are kept, under numbered names."""

    def __init__(self, config: Config) -> None:
        self._config, self._folder = config, Path(config.output_dir).expanduser()
        evaluated = ["eval.json", "episodes.jsonl", "predictions.jsonl"]
        self._names = evaluated if config.evaluate else ["score.json"]
        self._predictions: list[dict[str, str]] = []
        self._folder.mkdir(parents=True, exist_ok=True)
        if config.evaluate and (self._folder / "config.json").exists():
            raise UserError(
                f"{self._folder} holds a run or a model; give --evaluate another --output_dir"
            )
        self.draft = self._folder / ".episodes.jsonl.draft"

    def predict(self, row: dict[str, Any], group: Group) -> None:
        """For SWE-bench's harness, which takes one patch for each problem: the first episode's."""
        patch = group.episodes[0].patch if group.episodes else None
        if patch is not None or self._config.task == "swe":
            name = row.get("instance_id") or row.get("docker_image") or f"row-{group.row}"
            about = {"instance_id": name, "model_name_or_path": self._config.model_id}
            self._predictions.append(about | {"model_patch": patch or ""})

    def write(self, result: metrics.Line) -> None:
        for path in (self._folder / name for name in self._names):
            if path.exists():
                say(f"the earlier {path.name} is now {path.rename(files.unused(path))}")
        if self._config.evaluate:
            self.draft.rename(self._folder / "episodes.jsonl")
        if self._predictions:
            lines = "".join(json.dumps(prediction) + "\n" for prediction in self._predictions)
            (self._folder / "predictions.jsonl").write_text(lines)
        about = {"format": episode.FORMAT, "model_id": self._config.model_id}
        files.write_json(path := self._folder / self._names[0], about | result)
        note = " (an episode passes with a reward of 1 or more)" if self._config.evaluate else ""
        say(f"{path}{note}:\n{path.read_text()}")


async def evaluate(
    config: Config,
    problems: Problems,
    play: Callable[[comms.Ticket], Awaitable[list[Episode]]],
    results: Results,
) -> metrics.Line:
    samples = config.num_generations if config.temperature else 1
    room = asyncio.Semaphore(max(2 * config.decode_slots // samples, 1))
    tally = metrics.Evaluation(config.max_prompt_length, config.pass_reward)

    good_row, last_success, fates = None, time.monotonic(), list[bool]()

    async def attempt(row: int) -> list[Episode] | Exception:
        nonlocal good_row, last_success
        ticket = comms.Ticket(row, problems[row], samples, config.temperature, [config.seed, row])
        try:
            episodes = await play(ticket)
        except SamplerError:
            raise
        except Exception as error:
            return error
        good_row, last_success = row, time.monotonic()
        return episodes

    async def play_row(row: int) -> Group:
        """As in the ledger, a failure counts against a row only if another row then works."""
        group, strikes = Group(row, row, config.worker_index or 0, 0, []), 0
        for tries in itertools.count():
            if not isinstance(outcome := await attempt(row), Exception):
                group.episodes = outcome
                break
            if not tries:
                began = time.monotonic()
                cause = described(outcome).strip().rpartition("\n")[2]
                warn(f"row {row} failed, and will be tried again: {cause:.300}")
            await asyncio.sleep(min(0.25 * 2**tries, 30))
            other = problems.draw(0, row, tries + 1) if good_row is None else good_row
            if (strikes := strikes + isinstance(await attempt(other), list)) == 2:
                group.episodes = [Episode(status="failed", error=described(outcome))] * samples
                group.bad_rows = (row,)
                break
            waited = time.monotonic() - max(last_success, began)
            if waited > patience.outage_secs(good_row is not None):
                raise UserError(f"every row keeps failing. Row {row}:\n{described(outcome)}")
        room.release()
        return group

    def note(group: Group) -> None:
        file.writelines(line + "\n" for line in group.log_lines(0, config.temperature))
        tally.add(group)
        results.predict(problems[group.row], group)
        fates.append(bool(group.bad_rows))
        if group.bad_rows:
            what = f"row {group.row} of {problems.name} keeps failing"
            if patience.is_widespread(sum(fates), len(fates), len(problems)):
                raise UserError(f"{what}, as most do:\n{group.episodes[0].error}")
            warn(f"{what}, so it is counted as a miss:\n{group.episodes[0].error}")

    with results.draft.open("w") as file:
        async with calls.in_background() as start:
            playing: deque[asyncio.Task] = deque()
            for row in progress(problems.usable, unit="problem"):
                await room.acquire()
                playing.append(start(play_row(row)))
                while playing and playing[0].done():
                    note(playing.popleft().result())
            for task in playing:
                note(await task)
    result = tally.result()
    if skipped := result["prompts_skipped"]:
        warn(f"{skipped} prompts are over --max_prompt_length {config.max_prompt_length}: skipped")
    return (
        {"dataset": problems.name, "rows_ungradable": problems.skipped}
        | result
        | {"k": samples, "pass@k": result[f"pass@{samples}"]}
    )


def score(config: Config) -> metrics.Line:
    """How likely this model finds recorded episodes, and what reward it would have earned."""
    path = Path(config.score)
    temperature = episode.recorded_temperature(path)
    source, model = open_model(config, "tokens")
    weights = decoder.load(model, source.tensors())

    log = iter(progress(episode.read_log(path, model.arch.vocabulary), unit="episode"))
    tally, log_weights, earned = metrics.Tally(), [], []
    while records := list(itertools.islice((record for record in log if record.sampled), 256)):
        each = scoring.logprobs(model, weights, records, temperature or 1.0)
        for record, mine in zip(records, each, strict=True):
            log_ratio = mine - record.logprobs[record.mask == 1]
            tally.totals["episodes"] += 1
            tally.totals["tokens"] += record.sampled
            tally.mean("nll", -mine.sum(), record.sampled)
            tally.mean("kl", np.sum(np.expm1(log_ratio) - log_ratio), record.sampled)  # k3
            if record.reward is not None:
                log_weights.append(log_ratio.sum())
                earned.append(record.reward)
    if not tally.totals["episodes"]:
        raise UserError(f"{config.score} has no episode with sampled tokens")
    if not temperature:
        warn("these episodes are greedy, not sampled, so only their nll is measured")
        return {name: tally.line()[name] for name in ("episodes", "tokens", "nll")}
    estimate = metrics.off_policy(np.array(log_weights), np.array(earned)) if earned else {}
    return tally.line() | estimate
