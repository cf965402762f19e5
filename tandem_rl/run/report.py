"""Shows a run to a person: a progress bar, a line a step, samples, TensorBoard and curves.png."""

import json
import shutil
from collections import defaultdict
from importlib.util import find_spec

from tandem_rl.console import progress, say, warn
from tandem_rl.episode import Episode
from tandem_rl.run.folder import RunFolder
from tandem_rl.run.metrics import Line

_SHOWN = {"reward": ".3f", "loss": "+.4f", "grad_norm": ".2f", "response_length": ".1f"}
_SHOWN |= {"logprob_gap": ".1e", "staleness_max": "d", "seconds": ".1f"}
_PANELS = {
    "Reward and held-out accuracy": ("reward", "eval/pass@1"),
    "Response length (tokens)": ("response_length",),
    "Entropy (nats a token)": ("entropy",),
    "Gradient norm, before clipping": ("grad_norm",),
    "Sampler-trainer log-prob gap": ("logprob_gap",),
    "Seconds a step": ("seconds", "trainer_wait_seconds"),
}


class Report:
    def __init__(self, folder: RunFolder, max_steps: int) -> None:
        self._folder, self._board, self._tied_steps = folder, None, 0
        self._bar = progress(total=max_steps, initial=folder.state["step"], unit="step")
        if find_spec("tensorboardX"):
            from tensorboardX import SummaryWriter

            # Rebuilt from the log, so that steps undone by a crash do not show twice.
            shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
            self._board = SummaryWriter(str(folder.path / "tensorboard"), flush_secs=10)
            for line in self._history():
                self._to_board(line)

    def step(self, line: Line) -> None:
        self._record(line)
        shown = [f"{n} {line[n]:{form}}" for n, form in _SHOWN.items() if line.get(n) is not None]
        say("  ".join([f"step {line['step']}", *shown]))
        self._bar.update()
        self._tied_steps = self._tied_steps + 1 if line["tied_groups"] == 1 else 0
        if self._tied_steps == 3:
            warn(
                "for 3 steps every group's rewards have tied, which teaches nothing. Unless the "
                "task is solved, give partial credit, easier problems or more --num_generations"
            )

    def evaluation(self, step: int, result: Line) -> None:
        self._record({"step": step} | {f"eval/{name}": value for name, value in result.items()})
        say(f"step {step}  held-out pass@1 {result['pass@1']:.3f} on {result['problems']} problems")

    def sample(self, step: int, episode: Episode) -> None:
        """The end of an episode."""
        say(f"a sample at step {step}, with reward {episode.reward}:")
        for message in episode.messages[-4:]:
            say(f"  {message.get('role')}: {message.get('content')!r:.400}")

    def close(self) -> None:
        self._bar.close()
        if self._board:
            self._board.close()
        if (curves := self._folder.path / "curves.png").exists():
            say(f"the learning curves are in {curves}")

    def draw(self) -> None:
        if not find_spec("matplotlib"):
            return
        from matplotlib.figure import Figure

        series: dict[str, list] = defaultdict(list)
        for line in self._history():
            for name, value in line.items():
                series[name] += [] if value is None else [(line["step"], value)]
        figure = Figure(figsize=(12, 6), layout="constrained")
        for axes, (title, names) in zip(figure.subplots(2, 3).flat, _PANELS.items(), strict=True):
            for name in filter(series.get, names):
                style = "o--" if name.startswith("eval/") else ".-"
                axes.plot(*zip(*series[name], strict=True), style, label=name)
            axes.set(title=title, xlabel="step", ylim=(min(axes.get_ylim()[0], 0), None))
            axes.locator_params(axis="x", integer=True)
            axes.grid(alpha=0.3)
            if len(axes.lines) > 1:
                axes.legend()
        figure.savefig(self._folder.path / "curves.png", dpi=90)

    def _record(self, line: Line) -> None:
        self._folder.append("metrics.jsonl", [json.dumps(line)])
        self._to_board(line)

    def _to_board(self, line: Line) -> None:
        for name, value in line.items():
            if self._board and value is not None and name != "step":
                self._board.add_scalar(name.replace("@", "_at_"), value, line["step"])

    def _history(self) -> list[Line]:
        return list(map(json.loads, (self._folder.path / "metrics.jsonl").read_text().splitlines()))
