"""LoRA adapters (Hu et al. 2021): every projection W acts as W + scale * B @ A."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tandem_rl.model.families import PROJECTIONS, Architecture
from tandem_rl.model.pretrained import Tensors, write_tensors

WRITTEN = ("adapter_model.safetensors", "adapter_config.json")  # by `export`


def _pair(name: str) -> tuple[str, str]:
    stem = name.removesuffix(".weight")
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


def shapes(arch: Architecture, rank: int) -> dict[str, tuple[int, ...]]:
    adapters: dict[str, tuple[int, ...]] = {}
    for name, shape in arch.shapes().items():
        if name.endswith("_proj.weight"):
            a, b = _pair(name)
            adapters[a], adapters[b] = (rank, shape[1]), (shape[0], rank)
    return adapters


def initial(arch: Architecture, rank: int, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    """B is zero, so training starts from the base model."""
    rng = np.random.default_rng(seed)
    for name, shape in shapes(arch, rank).items():
        yield (
            name,
            rng.uniform(-1, 1, shape) / shape[1] ** 0.5 if "lora_A" in name else np.zeros(shape),
        )


def merged(
    base: Tensors, adapters: dict[str, np.ndarray], scale: float
) -> Iterator[tuple[str, np.ndarray]]:
    for name, tensor in base:
        a, b = _pair(name)
        if a in adapters:
            tensor = tensor.astype(np.float32) + scale * (adapters[b] @ adapters[a])
        yield name, tensor


def export(
    folder: Path, adapters: dict[str, np.ndarray], base: str, rank: int, scale: float
) -> None:
    """Writes the adapters as PEFT stores them."""
    named = ((f"base_model.model.{name}", tensor) for name, tensor in adapters.items())
    write_tensors(folder, named, stem="adapter_model")
    description = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": scale * rank,
        "target_modules": PROJECTIONS,
    }
    (folder / "adapter_config.json").write_text(json.dumps(description, indent=2))
