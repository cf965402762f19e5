"""All that a run reads when it starts and writes as it goes, behind a few calls."""

import contextlib
import functools
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tandem_rl import fingerprints, flags
from tandem_rl.config import Config, LearnsFrom
from tandem_rl.console import UserError, say, warn
from tandem_rl.episode import Episode, Group
from tandem_rl.hub import pretrained
from tandem_rl.hub.pretrained import MARK, Pretrained
from tandem_rl.hub.tensor_files import TensorFiles, Tensors, checksum
from tandem_rl.model import devices, memory, placement
from tandem_rl.model.families import Shapes
from tandem_rl.optional import MissingAddonError, addon
from tandem_rl.run import checkpoints, files, preview, report
from tandem_rl.run.folder import RunFolder
from tandem_rl.run.metrics import Evaluation, Line, Metrics
from tandem_rl.run.report import Report
from tandem_rl.tasks import problems

SAMPLE_EVERY = 5  # steps


class Run:
    def __init__(self, config: Config, learns_from: LearnsFrom = "rewards") -> None:
        """Reads and checks the inputs, cheapest first, and changes nothing until `begin`."""
        self.config = config
        self._clock = time.monotonic()
        self._finished = False
        self._report: Report | None = None
        self._charts: Any = None
        self.show_first_episode: Callable[[Episode], None] = lambda episode: None
        for sentence in flags.without_effect(config):
            warn(sentence)
        self.code = fingerprints.of_user_code(config)
        self.problems = problems.training(config, learns_from)
        self.held_out = problems.held_out(config)
        self._learns_from = learns_from
        self.samples = learns_from != "rows"  # whether workers play what is trained on
        if not config.max_steps and not self.held_out:
            raise UserError("--max_steps 0 only evaluates, so it needs an --eval_dataset")
        for rows in (self.problems, self.held_out):
            if rows and config.reward:
                addon("user_code").check_signatures(config.reward, rows.columns)
        self.folder = RunFolder(config)
        state = self.folder.state
        self.step = state["step"]
        self.updates = state["updates"]
        self._evaluated = state["evaluated"]
        self._score = state.get("score")
        # A saved score holds only for the same held-out problems, judged by the same reward.
        self._held_out_id = None
        if self.held_out:
            self._held_out_id = f"{self.held_out.fingerprint} {config.pass_reward}"
        if "exam" in state:  # the name under which that id is stored
            is_same = state["exam"] == self._held_out_id
        else:
            is_same = self.folder.before.get("eval_dataset") == config.eval_dataset
        if not is_same:
            self._evaluated = -1
            self._score = None

    def find_model(self) -> None:
        """Refuses one that cannot fit, before its weights are downloaded."""
        c = self.config
        workers = c.local_workers if self.has_work and (self.samples or self.held_out) else 0
        budget = devices.memory(c, devices.mesh_for(c))
        plan = functools.partial(memory.for_trainer, config=c, workers=workers, budget=budget)
        pinned = self.folder.pinned
        revision = pinned.get("revision") if pinned.get("model_id") == c.model_id else None
        self.source = Pretrained(c.model_id, revision, check_fits=plan)
        self.plan = plan(self.source.arch)
        say(self.plan.description)
        self.chat = self.source.chat(c.chat_template)
        inputs = {
            "dataset_sha256": self.problems and self.problems.fingerprint,
            "model_name": self.source.name,
            "revision": self.source.revision,
            "learns_from": self._learns_from,
            "template": self.chat.template if c.chat_template else "",
            "model_crc32": checksum(*self.source.files),
        }
        self.folder.check_same_run(inputs | self.code._asdict())
        played = self.problems if self.samples and self.problems else self.held_out
        if played:
            self.show_first_episode = preview.show(c, played, self.source)

    def starting_weights(self) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yields (part, name, tensor). The reference model never comes from a checkpoint."""
        c = self.config
        arch = self.source.arch
        if c.lora_rank or c.beta:
            for name, tensor in self.source.tensors():
                yield "reference", name, tensor.astype(np.float32)
        if checkpoint := self.folder.checkpoint:
            say(f"resuming from {checkpoint}")
            shapes = addon("lora").shapes(arch, c.lora_rank) if c.lora_rank else arch.shapes()
            tensors: Tensors = TensorFiles(checkpoint).each(shapes, "master/")
        elif c.lora_rank:
            tensors = addon("lora").initial(arch, c.lora_rank, c.seed)
        else:
            tensors = self.source.tensors()
        for name, tensor in tensors:
            yield "master", name, tensor.astype(np.float32)

    def saved_optimizer(self, shapes: Shapes) -> Tensors:
        """What the checkpoint has of the optimizer's state; nothing, if the run is new."""
        if not self.folder.checkpoint:
            return
        stored = TensorFiles(self.folder.checkpoint)
        if others := [n for n in stored.where if n not in shapes and not n.startswith("master/")]:
            raise UserError(
                f"{stored.folder} has {others[0]}, from another optimizer; "
                "start afresh in another --output_dir"
            )
        for name, shape in shapes.items():
            if name == "count" and name not in stored.where:  # older releases did not store it
                yield name, np.array(self.updates, np.int32)
            else:
                yield name, stored.get(name, shape)

    def begin(self) -> None:
        self.folder.begin()
        self._report = Report(self.step, self.config.max_steps, self.config.pass_reward)
        first_step = self.step + 1 if self.step else 0  # step 0 has only an evaluation
        redone_from = first_step if self.folder.before else None
        with contextlib.suppress(MissingAddonError):
            self._charts = addon("charts").Charts(self.folder.path, redone_from)

    # What is due

    @property
    def evaluation_is_due(self) -> bool:
        c = self.config
        due = self.step in (0, c.max_steps) or self._is_every(c.eval_every_n_steps)
        return bool(self.held_out) and due and self._evaluated != self.step

    @property
    def has_work(self) -> bool:
        return self.step < self.config.max_steps or self.evaluation_is_due

    def _is_every(self, period: int) -> bool:
        return period > 0 and self.step % period == 0

    # Results

    def add_step(self, metrics: Metrics, rate: float, played: list[tuple[Group, Any]]) -> Line:
        """Takes each of the step's groups with its advantages."""
        assert self._report
        c = self.config
        step = self.step + 1
        now = time.monotonic()
        seconds = now - self._clock
        self._clock = now
        totals = metrics.totals
        for group, advantages in played:
            metrics.add_group(group, step)
            is_tied = not any(np.any(each) for each in advantages)
            replaced = len(group.replaced)  # which all tied
            metrics.mean("tied_groups", int(is_tied) + replaced, count=1 + replaced)
        for work in ("sampled", "trained"):
            totals[f"tokens_{work}_per_second"] = totals[f"tokens_{work}"] / seconds
        line: Line = {"step": step, "seconds": seconds, "learning_rate": rate}
        line |= {"grad_norm": None, "logprob_gap": None, "updates": 0, "updates_skipped": 0}
        line |= {"episodes_trained": 0, "tokens_computed": 0} | metrics.line()
        episodes = (group.log_lines(step, c.temperature, each) for group, each in played)
        self.folder.append("episodes.jsonl", list(itertools.chain.from_iterable(episodes)))
        self._write(line)
        self.step = step
        self.updates += line["updates"]
        self._score = None
        if step % SAMPLE_EVERY == 0 or step in (1, c.max_steps):
            self.folder.report("samples.txt", report.best_and_worst(step, [g for g, _ in played]))
        if step in (1, c.max_steps) and self.samples and not self.held_out:
            self._report.sample(step - 1, played[0][0].episodes[0])
        self._report.step(line, [group for group, _ in played])
        return line

    def add_evaluation(self, groups: Iterable[Group]) -> Line:
        """The groups may still be on their way."""
        assert self._report
        c = self.config
        started = time.monotonic()
        shown = list[Episode]()
        metrics = Evaluation(c.max_prompt_length, c.pass_reward)
        name = files.unused(self.folder.path / f"evaluations/step-{self.step}.jsonl")
        logged: list[str] = []
        for group in groups:
            metrics.add(group)
            logged += group.log_lines(self.step, 0.0)
            shown = shown or group.episodes
        self.folder.report(f"evaluations/{name.name}", logged)
        result = metrics.result() | {"seconds": time.monotonic() - started}
        line = {"step": self.step} | {f"eval/{n}": x for n, x in result.items()}
        self._write(line)
        self._evaluated = self.step
        self._score = [result["pass@1"], result["reward"] or 0]
        if self.step in (0, c.max_steps):
            self._report.sample(self.step, shown[0])
        self._report.evaluation(self.step, result)
        return line

    def _write(self, line: Line) -> None:
        self.folder.append("metrics.jsonl", [json.dumps(line)])
        if self._charts:
            self._charts.add(line)

    # Weights. `fetch` gives the tensors of one part of the learner.

    def save(self, fetch: Callable[[str], Tensors], is_last: bool = True) -> None:
        master = ((f"master/{name}", tensor) for name, tensor in fetch("master"))
        progress = {"step": self.step, "updates": self.updates, "evaluated": self._evaluated}
        try:
            self.folder.save(
                itertools.chain(master, fetch("state")),
                **progress,
                exam=self._held_out_id,
                score=self._score,
            )
        except OSError as error:
            saved = self.folder.state["step"]
            raise OSError(
                f"cannot save in {self.folder.path} ({error}), so what follows step {saved} is "
                "not on disk. Make room, and the same command resumes from there"
            ) from None
        if self._charts and self.step:
            self._charts.draw(is_last)

    def save_if_due(self, fetch: Callable[[str], Tensors]) -> None:
        """One that cannot be written is tried again after every step, and training goes on."""
        period = self.config.save_every_n_steps
        saved = self.folder.state["step"]
        has_new_score = saved == self.step and self._score
        is_due = period and self.step // period > saved // period
        if is_due or has_new_score or self.step == self.config.max_steps:
            try:
                self.save(fetch, is_last=False)
            except OSError as error:
                warn(f"step {self.step} is not saved, but the run goes on: {error}")

    def finish(self, fetch: Callable[[str], Tensors]) -> None:
        self.save(fetch)
        self._finished = True
        if self.config.max_steps:
            self._export(fetch)
        score, best = checkpoints.best(self.folder.path, self._held_out_id)
        if best:
            say(f"the best saved checkpoint, which scored {score[0]:.3f} held out, is {best}")

    def leave(self, fetch: Callable[[str], Tensors] | None) -> None:
        """Saves a run that ends early, unless an error has left the learner in mid-step."""
        if not self._finished and self.folder.is_ours():
            if fetch and not self.has_work:
                return self.finish(fetch)
            if fetch:
                self.save(fetch)
            if (saved := self.folder.state["step"]) < self.step:
                warn(f"an update was cut short, so steps {saved + 1} to {self.step} are not saved")
            say(f"stopped after step {saved}; the same command resumes")

    def _export(self, fetch: Callable[[str], Tensors]) -> None:
        c = self.config
        trained = fetch("master")
        if c.lora_rank:
            trained = addon("lora").export(self.folder, dict(trained), self.source, c.lora_scale)
        if c.export_dtype == "bfloat16":  # as the policy was rounded
            trained = (
                (n, np.asarray(placement.dithered(x)) if x.ndim > 1 else x) for n, x in trained
            )
        folder = self.folder.export_folder("model")
        with files.atomically(folder, pretrained.WRITTEN) as to:
            self.source.export(to, trained, c.export_dtype, self.chat)
            files.write_json(to / MARK, self.folder.record)
        say(f"the trained model is in {folder}")
        if (curves := self.folder.path / "curves.png").exists():
            say(f"the learning curves are in {curves}")

    def close(self) -> None:
        if self._report:
            self._report.close()
        self.folder.close()
