"""Compares objectives on the `compare` recipe, at two updates a step, and prints a table.

    python benchmarks/objectives.py OUTPUT_DIR

Runs that have finished are not repeated, and others resume.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

TRAINER = Path(__file__).resolve().parents[1] / "trainer_worker.py"
COMMON = "--recipe compare --mini_batch_size 8 --max_steps 60 --max_to_keep 1"
VARIANTS = {
    "GRPO": "",
    "RLOO": "--advantage_estimator rloo",
    "GSPO": "--policy_loss gspo --epsilon 3e-4 --epsilon_high 4e-4",
    "CISPO": "--policy_loss cispo",
    "dynamic sampling": "--dynamic_sampling 2",
}


def metrics(folder: Path, flags: str) -> list[dict]:
    if not (folder / "model").exists():
        command = [sys.executable, str(TRAINER), "--output_dir", str(folder), *flags.split()]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def row(name: str, runs: list[list[dict]]) -> str:
    scores = [100 * run[-1]["eval/pass@1"] for run in runs]
    steps = [line for run in runs for line in run if "loss" in line]
    cells = [
        name,
        f"`{VARIANTS[name]}`" if VARIANTS[name] else "",
        ", ".join(f"{score:g}" for score in scores),
        f"{statistics.mean(scores):.1f}",
        f"{statistics.mean(line['clip_fraction'] for line in steps):.1%}",
        f"{sum(line['episodes_sampled'] for line in steps) / len(runs):,.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    runs: dict[str, list[list[dict]]] = {name: [] for name in VARIANTS}
    for seed in args.seeds:
        for name, flags in VARIANTS.items():
            folder = args.output_dir / f"{name.split()[0].lower()}-{seed}"
            runs[name].append(metrics(folder, f"{COMMON} --seed {seed} {flags}"))
    print("| | flags | held out, %, by seed | mean | clipped | episodes a run |")
    print("|---" * 6 + "|")
    for name in VARIANTS:
        print(row(name, runs[name]))


if __name__ == "__main__":
    main()
