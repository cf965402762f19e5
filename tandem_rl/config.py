"""Every setting, once: its flag, default and help, and who may set or change it."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

FIXED = "fixed"
FREE = "free"
LOCAL = "local"
OFFLINE = "offline"
SCOPES = {
    FIXED: "the trainer's flags that shape what is learned, and cannot change when a run resumes",
    FREE: "the trainer's flags that may change when a run resumes",
    LOCAL: "each process's own flags",
    OFFLINE: "flags for --evaluate and --score, which need no trainer",
}


def _flag(
    default: Any, text: str, scope: str = FIXED, least: float = 0, most: float = math.inf
) -> Any:
    return field(default=default, metadata={"help": text, "scope": scope, "range": (least, most)})


# What a trainer's advantages come from. Only a fork, such as those in examples/, changes it.
#   rewards    of episodes that workers play, judged against their group's
#   episodes   that workers play, with no need for a reward, an answer or siblings
#   rows       of the dataset, so that workers only evaluate
LearnsFrom = Literal["rewards", "episodes", "rows"]

HARMLESS_TASKS = ("math", "calculator", "exact")  # a worker takes these on the trainer's word

_TINY = 1e-30  # as a lower limit: any positive number
_ALMOST_1 = 1 - 1e-9
_HUGE = 2**16  # a larger count is surely a typing mistake
_MONTH = 31 * 86400  # and so is a longer time


class Given(str):
    """A dataset, task or reward that was passed in Python. Only its name is stored or sent."""

    value: Any

    @staticmethod
    def of(value: Any) -> "Given":
        given = Given(f"<object>:{getattr(value, '__name__', type(value).__name__)}")
        given.value = value
        return given

    def __deepcopy__(self, memo: object) -> str:
        return str(self)


@dataclass(frozen=True)
class Config:
    # The run
    model_id: str = _flag(
        "", "Hugging Face hub name or folder, an adapter's folder, or a run's checkpoint"
    )
    output_dir: str = _flag("", "folder for all results (default: runs/RECIPE)", FREE)
    max_steps: int = _flag(100, "steps to train; 0 only evaluates", FREE)
    seed: int = _flag(0, "decides the order of problems and every sample", most=2**32 - 1)
    save_every_n_steps: int = _flag(50, "steps between checkpoints; 0 saves only at the end", FREE)
    max_to_keep: int = _flag(2, "checkpoints to keep", FREE, least=1)
    eval_every_n_steps: int = _flag(0, "steps between evaluations, besides first and last", FREE)
    export_dtype: Literal["float32", "bfloat16"] = _flag("float32", "precision of model/", FREE)

    # Problems. The dataset is FREE because a resumed run checks its content, not its path.
    dataset: str = _flag("", "a file, glob, saved folder or hub name, or builtin:NAME", FREE)
    eval_dataset: str = _flag("", "held-out problems; a builtin: dataset brings its own", FREE)
    dataset_config: str = _flag("", "which of a hub dataset's configurations", FREE)
    dataset_split: str = _flag("", "which split to train on (default: train)", FREE)
    eval_split: str = _flag(
        "", "which split is held out, of --eval_dataset or else --dataset", FREE
    )
    prompt_column: str = _flag("", "column or dotted path of the prompt, if it has no usual name")
    answer_column: str = _flag("", "column or dotted path of the answer, if it has no usual name")
    prompt_template: str = _flag("", 'builds the prompt from columns, as in "{Body} {Question}"')
    chat_template: str = _flag("", "a Jinja file in place of the model's; none uses text as it is")
    system_prompt: str = _flag("", "system message for prompts that have none")
    task: str = _flag("math", "math, calculator, exact, swe, FILE.py:Class or package.module:Class")
    reward: tuple[str, ...] = _flag(
        (), "FILE.py:function or package.module:function, in place of the task's reward; repeatable"
    )
    reward_weights: tuple[float, ...] = _flag((), "a weight for each --reward (default: 1 each)")
    pass_reward: str = _flag("", "name of the reward function whose 1 counts as a pass", FREE)

    # Batches
    batch_size: int = _flag(
        16, "problems per step, each played as one group of episodes", least=1, most=_HUGE
    )
    mini_batch_size: int | None = _flag(None, "groups per update (default: --batch_size)", least=1)
    num_generations: int = _flag(8, "episodes per group", least=1, most=_HUGE)
    train_micro_batch_size: int | None = _flag(
        None, "most episodes per forward pass; it changes memory use only", FREE, least=1
    )

    # AdamW
    learning_rate: float = _flag(1e-6, "peak learning rate")
    adam_b1: float = _flag(0.9, "decay of the gradient's running mean", most=_ALMOST_1)
    adam_b2: float = _flag(0.999, "decay of the squared gradient's running mean", most=_ALMOST_1)
    adam_eps: float = _flag(1e-8, "added to AdamW's denominator", least=_TINY)
    weight_decay: float = _flag(0.0, "decoupled decay of every trained weight")
    max_grad_norm: float = _flag(1.0, "clip the gradient to this norm; 0 does not clip")
    warmup_steps: int = _flag(0, "steps over which the learning rate rises to its peak")
    lr_schedule: Literal["constant", "cosine"] = _flag("constant", "learning rate after warm-up")

    # The objective
    advantage_estimator: Literal["grpo", "rloo", "drgrpo"] = _flag(
        "grpo", "how a group's rewards become advantages"
    )
    policy_loss: Literal["ppo", "gspo", "cispo"] = _flag(
        "ppo", "clip each token's ratio; each episode's; or each token's weight"
    )
    epsilon: float = _flag(0.2, "the probability ratio is clipped at 1 - epsilon", most=1)
    epsilon_high: float | None = _flag(
        None, "the ratio is also clipped at 1 + this (default: --epsilon)"
    )
    max_importance_weight: float = _flag(2.0, "cap on the correction for old samplers", least=1)
    beta: float = _flag(0.0, "weight of the KL penalty toward the original model")
    loss_agg_mode: Literal[
        "token-mean", "sequence-mean-token-mean", "sequence-mean-token-scale"
    ] = _flag(
        "token-mean", "average over tokens; over each episode first; or over the length limit"
    )
    max_staleness: int = _flag(
        1, "most versions by which a worker may lag; 0 is synchronous", FREE, most=1000
    )
    dynamic_sampling: int = _flag(
        0, "a group whose rewards tie gets another problem, up to this many times", most=1000
    )
    overlong_filter: bool = _flag(False, "an episode that hits a limit gets at most 0, and no loss")

    # Episodes
    temperature: float = _flag(1.0, "sampling temperature; 0 is greedy, for --evaluate")
    max_prompt_length: int = _flag(
        1024, "most tokens in a prompt; longer ones are skipped", least=1
    )
    max_response_length: int = _flag(
        1024, "most tokens after the prompt, in an episode's first branch", least=1, most=2**24
    )
    max_turns: int = _flag(10, "most replies per episode", least=1)
    enable_thinking: bool = _flag(
        False, "tell the chat template to let the model think; a worker's own flag wins"
    )
    tool_format: Literal["auto", "function"] = _flag(
        "auto", "auto: the chat template's own form, if any; function: <function=NAME> blocks"
    )
    step_timeout_secs: float = _flag(
        300.0, "time limit on one call of a task's reset or step", FREE, _TINY, _MONTH
    )
    episode_timeout_secs: float = _flag(3600.0, "time limit on an episode", FREE, _TINY, _MONTH)
    reward_timeout_secs: float = _flag(600.0, "time limit on a reward call", FREE, _TINY, _MONTH)

    # The trainer's placement and precision
    listen: str = _flag("", "HOST:PORT for workers (default: 127.0.0.1:7700, or a free port)", FREE)
    local_workers: int = _flag(1, "rollout workers to start on this machine", FREE, most=1024)
    heartbeat_timeout_secs: float = _flag(
        20.0, "a peer that is silent this long is dead", FREE, 0.5, _MONTH
    )
    dtype: Literal["auto", "float32", "bfloat16"] = _flag(
        "auto", "precision of the forward pass; auto: bfloat16 if the accelerator has it", FREE
    )
    lora_rank: int = _flag(0, "train LoRA adapters of this rank; 0 trains every weight")
    lora_alpha: float | None = _flag(
        None, "LoRA's scale is alpha / rank (default: twice the rank)", least=_TINY
    )
    coordinator: str = _flag("", "HOST:PORT of trainer process 0, or auto to detect it", FREE)
    num_processes: int | None = _flag(None, "trainer processes, with --coordinator", FREE, least=1)
    process_id: int | None = _flag(None, "this trainer process, with --coordinator", FREE)

    # Each process's own
    platform: Literal["auto", "cpu", "gpu", "tpu"] = _flag("auto", "kind of device", LOCAL)
    mesh_fsdp: int | None = _flag(
        None, "devices to shard over (default: a trainer's free ones, or 1)", LOCAL, least=1
    )
    memory_gb: float | None = _flag(
        None,
        "GB that one device offers this process and its local workers (default: 0.9 of a GPU)",
        LOCAL,
        least=_TINY,
    )
    attention: Literal["auto", "fused", "plain"] = _flag(
        "auto", "fused: cuDNN's on a GPU, XLA's elsewhere; auto: fused if the GPU can run it", LOCAL
    )
    trainer: str = _flag("127.0.0.1:7700", "HOST:PORT of a worker's trainer", LOCAL)
    worker_index: int | None = _flag(None, "names a worker and selects its device", LOCAL)
    decode_slots: int = _flag(64, "most episodes that a worker decodes at once", LOCAL, 1, _HUGE)
    reward_workers: int = _flag(
        1, "processes that run --reward functions; in each, plain calls take turns", LOCAL, 1, 1024
    )
    connect_timeout_secs: float = _flag(1800.0, "how long a worker waits for a trainer", LOCAL)
    sandbox: bool = _flag(True, "--no-sandbox runs the swe task's commands unconfined", LOCAL)
    swe_images: str = _flag("", "folder of unpacked images, which tandem-images fills", LOCAL)

    # Without a trainer
    evaluate: bool = _flag(False, "play --dataset with --model_id and write eval.json", OFFLINE)
    score: str = _flag("", "episodes.jsonl to score with --model_id, into score.json", OFFLINE)
    top_p: float = _flag(1.0, "nucleus sampling, for --evaluate", OFFLINE, least=_TINY, most=1)
    top_k: int = _flag(0, "sample among the k likeliest tokens, for --evaluate", OFFLINE)

    @property
    def reward_names(self) -> list[str]:
        """As they are logged. A task's own reward is "task"."""
        names: list[str] = []
        for i, name in enumerate(spec.rpartition(":")[2] for spec in self.reward):
            is_taken = name in names or (name == "task" and self.reward[i] != "task")
            names.append(f"{name}_{i}" if is_taken else name)
        return names or ["task"]

    @property
    def groups_per_update(self) -> int:
        return self.mini_batch_size or self.batch_size

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 2.0
