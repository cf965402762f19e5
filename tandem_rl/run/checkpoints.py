"""Where the trainer's weights come from, and how the finished ones are written."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tandem_rl.config import Config
from tandem_rl.console import say
from tandem_rl.model import lora
from tandem_rl.model.pretrained import Pretrained, Tensors, read_tensors
from tandem_rl.run.folder import atomically

SAVED = ("master", "mu", "nu")  # the parts of a learner that a checkpoint holds, as PART/NAME


def starting_state(
    config: Config, source: Pretrained, checkpoint: Path | None
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yields (part, name, tensor). The original model never comes from a checkpoint."""
    if config.lora_rank or config.beta:
        for name, tensor in source.tensors():
            yield "original", name, tensor.astype(np.float32)
    if checkpoint:
        say(f"resuming from {checkpoint}")
        shapes = lora.shapes(source.arch, config) if config.lora_rank else source.arch.shapes()
        keys = {f"{part}/{name}": shapes[name] for name in shapes for part in SAVED}
        for key, tensor in read_tensors(checkpoint, keys):
            part, name = key.split("/")
            yield part, name, tensor
    else:
        fresh = lora.initial(source.arch, config) if config.lora_rank else source.tensors()
        for name, tensor in fresh:
            yield "master", name, tensor.astype(np.float32)


def export(config: Config, source: Pretrained, trained: Tensors, folder: Path) -> None:
    if config.lora_rank:
        adapters = dict(trained)
        with atomically(folder / "adapter") as draft:
            lora.export(draft, adapters, config)
        trained = lora.merged(source.tensors(), adapters, config.lora_scale)
    with atomically(folder / "model") as draft:
        source.export(draft, trained, config.export_dtype)
    say(f"the trained model is in {folder / 'model'}")
