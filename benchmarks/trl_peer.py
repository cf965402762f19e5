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
from transformers.modeling_outputs import BaseModelOutputWithPast
from trl import GRPOConfig, GRPOTrainer

from tandem_rl.engine import devices


def read(path: str, is_chat: bool) -> list[dict[str, Any]]:
    rows = []
    for row in map(json.loads, Path(path).read_text(encoding="utf-8").splitlines()):
        prompt = row.get("prompt") or row["question"]
        if is_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        rows.append({"prompt": prompt, "answer": row["answer"]})
    return rows


def share_prefixes(model: Any) -> None:
    """For replies of one token: the model gives the same log-probs, with far less work.

    It computes equal rows once, and once what they all begin with, and scores only the reply.
    This is not TRL as shipped, so no time is reported from it.
    """
    plain = model.model.forward

    def last_two_states(input_ids: Any, **rest: Any) -> BaseModelOutputWithPast:
        mask = rest.get("attention_mask")
        assert mask is None or mask.all(), "rows with padding cannot share a prefix"
        rows, original_order = input_ids.unique(dim=0, return_inverse=True)
        shared = int((rows == rows[0]).all(dim=0)[:-2].cumprod(dim=0).sum())
        cache = plain(input_ids=rows[:1, :shared], use_cache=True).past_key_values
        cache.batch_repeat_interleave(len(rows))
        hidden = plain(input_ids=rows[:, shared:], past_key_values=cache).last_hidden_state
        return BaseModelOutputWithPast(hidden[:, -2:][original_order], rest.get("past_key_values"))

    def last_two_labels(_: Any, args: tuple, keywords: dict[str, Any]) -> None:
        if "labels" in keywords:
            keywords["labels"] = keywords["labels"][:, -2:]

    model.model.forward = last_two_states
    model.register_forward_pre_hook(last_two_labels, with_kwargs=True)


class Recorder(TrainerCallback):
    def __init__(self, args: argparse.Namespace, model: Any, tokenizer: Any) -> None:
        self.args = args
        self.model = model
        self.tokenizer = tokenizer
        self.score = getattr(rewards, args.reward.split(":")[-1])
        self.tokens = 0
        self.since = time.monotonic()

    def reward(self, completions: list, completion_ids: list, **columns: Any) -> list[float]:
        self.tokens += sum(map(len, completion_ids))
        texts = [x if isinstance(x, str) else x[0]["content"] for x in completions]
        return self.score(completions=texts, **columns)

    def write(self, line: dict[str, float]) -> None:
        with open(Path(self.args.output_dir, "metrics.jsonl"), "a") as log:
            print(json.dumps(line), file=log)
        self.since = time.monotonic()

    def evaluate(self, step: int) -> None:
        """One greedy reply to each held-out row, as in Tandem."""
        started = time.monotonic()
        rows = read(self.args.eval_dataset, self.args.is_chat)
        prompts = [row["prompt"] for row in rows]
        if self.args.is_chat:
            prompts = self.tokenizer.apply_chat_template(
                prompts, add_generation_prompt=True, tokenize=False
            )
        inputs = self.tokenizer(prompts, padding=True, return_tensors="pt").to(self.model.device)
        limit = self.args.max_response_length
        ids = self.model.generate(**inputs, max_new_tokens=limit, do_sample=False)
        replies = ids[:, inputs["input_ids"].shape[1] :]
        texts = self.tokenizer.batch_decode(replies, skip_special_tokens=True)
        right = sum(self.score(completions=texts, answer=[row["answer"] for row in rows]))
        seconds = time.monotonic() - started
        self.write({"step": step, "eval/pass@1": right / len(rows), "eval/seconds": seconds})

    def on_train_begin(self, *_: Any, **rest: Any) -> None:
        if self.args.eval_dataset:
            self.evaluate(0)

    def on_log(self, _: Any, state: Any, control: Any, logs: dict, **rest: Any) -> None:
        if "grad_norm" not in logs:  # the summary at the end
            return
        step = state.global_step
        line = {"step": step, "seconds": time.monotonic() - self.since}
        line |= {"tokens_sampled": self.tokens, "tokens_trained": self.tokens}
        self.write(line | {"reward": logs["reward"], "grad_norm": logs["grad_norm"]})
        self.tokens = 0
        if self.args.eval_dataset and step % self.args.eval_every_n_steps == 0:
            self.evaluate(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model_id", "dataset", "eval_dataset", "output_dir", "reward", "chat_template"):
        parser.add_argument(f"--{name}")
    for name in ("max_steps", "max_response_length", "seed", "micro_batch", "eval_every_n_steps"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--num_generations", type=int, default=8)
    parser.add_argument("--learning_rate", type=float)
    parser.add_argument("--lr_schedule", default="constant")
    parser.add_argument("--warmup_steps", type=int, default=0)
    parser.add_argument("--adam_b1", type=float, default=0.9)
    parser.add_argument("--share_prefixes", action="store_true")
    args = parser.parse_args()
    args.is_chat = args.chat_template != "none"
    devices.keep_memory()  # as Tandem does. It makes TRL's step on a CPU about 30% shorter.

    tokenizer = AutoTokenizer.from_pretrained(args.model_id, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(args.model_id, dtype=torch.float32)
    if args.share_prefixes:
        share_prefixes(model)
    recorder = Recorder(args, model, tokenizer)
    config = GRPOConfig(
        output_dir=args.output_dir,
        max_steps=args.max_steps,
        seed=args.seed,
        shuffle_dataset=False,  # the file has the rows in the order in which Tandem draws them
        learning_rate=args.learning_rate,
        lr_scheduler_type=args.lr_schedule,
        warmup_steps=args.warmup_steps,
        adam_beta1=args.adam_b1,
        num_generations=args.num_generations,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.batch_size * args.num_generations // args.micro_batch,
        max_completion_length=args.max_response_length,
        beta=0.0,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        model=model,
        reward_funcs=recorder.reward,
        args=config,
        train_dataset=Dataset.from_list(read(args.dataset, args.is_chat)),
        processing_class=tokenizer,
        callbacks=[recorder],
    ).train()


if __name__ == "__main__":
    main()
