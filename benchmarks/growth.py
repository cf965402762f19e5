"""How cost grows with the job, on random weights of SmolLM2-135M's shape.

python benchmarks/growth.py [sizes] [long_episode] [slow_tool] [compilations]
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import synthetic
from watch import REWARDS, random_prompts, steady, watch, write_rows

from tandem_rl.tasks import Task


class SlowTool(Task):
    def step(self, reply: str) -> None:
        time.sleep(float(os.environ["TOOL_SECONDS"]))


def sizes(base: dict[str, Any], cache: str) -> None:
    print("| job | sampled tokens | step, s | trainer, GB | both, GB |\n|---|---|---|---|---|")
    for change in ({}, {"num_generations": 80}, {"batch_size": 20}, {"max_response_length": 160}):
        run = watch("trainer_worker.py", base | change | {"max_steps": 2}, cache=cache)
        cells = steady(run, "tokens_sampled"), steady(run, "seconds")
        cells += run["trainer_peak_gb"], run["peak_gb"]
        print(f"| {change or 'base'} |", " | ".join(f"{x:.4g}" for x in cells), "|", flush=True)


def slow_tool(base: dict[str, Any], cache: str) -> None:
    def step_seconds(wait: float, staleness: int, steps: int) -> float:
        os.environ["TOOL_SECONDS"] = str(wait)
        flags = {"task": f"{__file__}:SlowTool", "max_staleness": staleness, "max_steps": 99}
        lines = watch("trainer_worker.py", base | flags, lambda x: len(x) >= steps, cache)["lines"]
        return float(np.mean([line["seconds"] for line in lines[2:steps]]))

    compute = step_seconds(0, 0, 5)
    waiting, overlapped = step_seconds(compute, 0, 6), step_seconds(compute, 1, 10)
    print(f"a step computes for {compute:.2f} s; with a tool that waits as long, it takes")
    print(
        f"{waiting:.2f} s at staleness 0 and {overlapped:.2f} s at 1: {waiting / overlapped:.2f}x"
    )


def long_episode(base: dict[str, Any], cache: str) -> None:
    import trainer_worker
    from tandem_rl import config, episode
    from tandem_rl.engine import devices, pretrained
    from tandem_rl.run import metrics

    devices.prepare()
    source = pretrained.Pretrained(str(base["model_id"]))
    learner = trainer_worker.Learner(config.Config(), source.config)
    for name, tensor in source.tensors():
        learner.load("master", name, tensor.astype(np.float32))
    learner.start_optimizer()
    record = episode.Episode()
    started = time.monotonic()
    record.append([1] * 64)
    record.append(np.random.default_rng(0).integers(0, 49152, 8128).tolist(), [-10.0] * 8128)
    batch = trainer_worker.MiniBatch(learner, metrics.Metrics())
    batch.add([trainer_worker.Example(record, 1.0)])
    learner.update(batch.finish(), 1e-6, True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"one 8,192-token episode: {time.monotonic() - started:.0f} s, {peak:.1f} GB")


def compilations(base: dict[str, Any], cache: str) -> None:
    """A tiny model, prompts of 40 to 400 tokens, and replies that end anywhere up to 256."""
    folder, rng = Path(cache).parent, np.random.default_rng(0)
    model = synthetic.write(folder / "tiny", eos_token_id=[255, 256, 257])
    rows = ({"prompt": rng.bytes(rng.integers(10, 190)).hex()} for _ in range(400))
    flags = {"model_id": model, "dataset": write_rows(folder / "varied.jsonl", rows)}
    flags |= {"batch_size": 4, "max_response_length": 256, "max_steps": 100}
    counts: dict[int, int] = {}

    def count(lines: list) -> bool:
        counts[len(lines)] = len(list(Path(f"{cache}-varied").glob("*-cache")))
        return False

    watch("trainer_worker.py", base | flags, count, f"{cache}-varied")
    for step in (10, 25, 50, 75, 100):
        print(f"by step {step}: {counts[max(n for n in counts if n <= step)]} programs compiled")


def main() -> None:
    parts = {part.__name__: part for part in (sizes, slow_tool, long_episode, compilations)}
    with tempfile.TemporaryDirectory() as scratch:
        base = {"model_id": synthetic.write(Path(scratch, "model"), "SmolLM2-135M")}
        base |= {"dataset": random_prompts(Path(scratch)), "reward": f"{REWARDS}:checksum_of_ids"}
        base |= {"batch_size": 2, "max_response_length": 16, "max_staleness": 0}
        for name in sys.argv[1:] or parts:
            parts[name](base, f"{scratch}/cache")


if __name__ == "__main__":
    main()
