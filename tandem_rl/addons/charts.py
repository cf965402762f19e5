"""TensorBoard and curves.png, if the `plots` extra is installed. Neither can stop a run."""

import contextlib
import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tandem_rl.console import warn
from tandem_rl.run.metrics import Line

_PANELS = {
    "Reward and held-out accuracy": ("reward", "eval/pass@1"),
    "Response length (tokens)": ("response_length",),
    "Entropy (nats a token)": ("entropy",),
    "Gradient norm, before clipping": ("grad_norm",),
    "Sampler-trainer log-prob gap": ("logprob_gap",),
    "Seconds a step": ("seconds", "trainer_wait_seconds"),
}


class Charts:
    def __init__(self, run: Path, redone_from: int | None) -> None:
        """TensorBoard is told to forget any earlier record of the steps from `redone_from` on."""
        self._run = run
        self._redone_from = redone_from
        self._failing = set[str]()
        self._has_board = bool(find_spec("tensorboardX"))
        self._events: Path | None = None
        self._drawn_at = time.monotonic()

    def add(self, line: Line) -> None:
        if self._has_board:
            with self._optional("TensorBoard's log"):
                self._to_board(line)

    def draw(self, is_last: bool) -> None:
        """It takes a second or two, so quick checkpoints do not each get a drawing."""
        if find_spec("matplotlib") and (is_last or time.monotonic() > self._drawn_at + 60):
            self._drawn_at = time.monotonic()
            with self._optional("curves.png"):
                self._draw()

    @contextlib.contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        try:
            yield
            self._failing.discard(what)
        except Exception as error:
            if what not in self._failing:
                warn(f"cannot write {what} ({error}); the run goes on")
            self._failing.add(what)
            self._events = None  # its last record may be torn, so the next go in a new file

    def _to_board(self, line: Line) -> None:
        # SummaryWriter is not used: if its thread fails to write, every later call blocks.
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import masked_crc32c

        now = time.time()
        events = list[Any]()
        if not self._events:
            (self._run / "tensorboard").mkdir(exist_ok=True)
            self._events = self._run / f"tensorboard/events.out.tfevents.{now:.6f}.{os.getpid()}"
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
        if self._redone_from is not None:
            restart = SessionLog(status=SessionLog.START)
            events.append(Event(wall_time=now, step=self._redone_from, session_log=restart))
        events.append(Event(wall_time=now, step=line["step"]))
        for name, value in line.items():
            if value is not None and name != "step":
                events[-1].summary.value.add(tag=name.replace("@", "_at_"), simple_value=value)
        with self._events.open("ab") as file:
            for data in (event.SerializeToString() for event in events):
                for part in (len(data).to_bytes(8, "little"), data):
                    file.write(part + masked_crc32c(part).to_bytes(4, "little"))
        self._redone_from = None

    def _draw(self) -> None:
        from matplotlib.figure import Figure

        series: dict[str, list] = defaultdict(list)
        with (self._run / "metrics.jsonl").open() as log:
            for line in map(json.loads, log):
                for name in itertools.chain(*_PANELS.values()):
                    if line.get(name) is not None:
                        series[name].append((line["step"], line[name]))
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
        figure.savefig(self._run / "curves.png", dpi=90)
