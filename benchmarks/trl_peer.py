"""TRL's GRPOTrainer on a benchmark workload. It takes Tandem's flags and writes Tandem's log."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import rewards
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def read(path: str) -> list[dict[str, Any]]:
    rows = map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())
    return [
        {
            "prompt": [{"role": "user", "content": row.get("prompt") or row["question"]}],
            "answer": row["answer"],
        }
        for row in rows
    ]


class Recorder(TrainerCallback):
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.tokens, self.since = 0, time.monotonic()

    def reward(self, completions: list, completion_ids: list, **columns: Any) -> list[float]:
        self.tokens += sum(map(len, completion_ids))
        texts = [completion[0]["content"] for completion in completions]
        return getattr(rewards, self.args.reward.split(":")[-1])(completions=texts, **columns)

    def write(self, line: dict[str, float]) -> None:
        with open(Path(self.args.output_dir, "metrics.jsonl"), "a") as log:
            print(json.dumps(line), file=log)

    def on_step_end(self, _: Any, state: Any, control: Any, **rest: Any) -> None:
        now, step = time.monotonic(), state.global_step
        tokens = {"tokens_sampled": self.tokens, "tokens_trained": self.tokens}
        self.write({"step": step, "seconds": now - self.since, **tokens})
        self.tokens, self.since = 0, now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model_id", "dataset", "output_dir", "reward"):
        parser.add_argument(f"--{name}")
    for name in ("max_steps", "max_response_length", "seed", "micro_batch"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--learning_rate", type=float)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model_id, padding_side="left")
    recorder = Recorder(args)
    config = GRPOConfig(
        output_dir=args.output_dir,
        max_steps=args.max_steps,
        seed=args.seed,
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant",
        num_generations=8,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=32 // args.micro_batch,
        max_completion_length=args.max_response_length,
        beta=0.0,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(args.model_id, dtype=torch.float32),
        reward_funcs=recorder.reward,
        args=config,
        train_dataset=Dataset.from_list(read(args.dataset)),
        processing_class=tokenizer,
        callbacks=[recorder],
    ).train()


if __name__ == "__main__":
    main()
