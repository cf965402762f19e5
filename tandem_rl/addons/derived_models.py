"""A PEFT adapter or a run's checkpoint as a --model_id: its base model, with other weights."""

import contextlib
from pathlib import Path

import numpy as np

from tandem_rl.addons import lora
from tandem_rl.console import UserError
from tandem_rl.hub.pretrained import ADAPTER_FILES, Pretrained
from tandem_rl.hub.tensor_files import TensorFiles, changed, read_json


def open_adapter(model: Pretrained, folder: Path) -> None:
    """If the folder holds a whole model too, that is the base."""
    if not (folder / "config.json").exists():
        described = read_json(folder / lora.CONFIG)
        _inherit(model, described.get("base_model_name_or_path"), folder, described.get("revision"))
        if (folder / "tokenizer.json").exists():
            with contextlib.suppress(UserError):  # the base may have no tokenizer
                model.config["eos_token_id"] = model.chat("none").end_tokens
            model.folder = folder
    _merge(model, *lora.read(folder, model.arch))
    model.files += [folder / name for name in ADAPTER_FILES]


def open_checkpoint(model: Pretrained, folder: Path) -> None:
    run = model.trained_with
    stored = TensorFiles(folder)
    if name := changed(folder, read_json(folder / "state.json").get("files", {})):
        raise UserError(f"{folder / name} is damaged; use another checkpoint")
    if not run:
        raise UserError(f"{folder} needs its run's config.json, two folders up; put it back")
    exported = folder.parents[1] / "model"
    rank = run["lora_rank"]
    try:
        _inherit(model, run.get("model_name", run["model_id"]), folder, run.get("revision"))
    except UserError:
        if rank or not exported.is_dir():
            raise
        _inherit(model, str(exported), folder)  # only its config and tokenizer are needed
    if rank:
        adapters = dict(stored.each(lora.shapes(model.arch, rank), "master/"))
        _merge(model, adapters, (run["lora_alpha"] or 2 * rank) / rank)
    else:
        model.tensors = lambda: stored.each(model.arch.shapes(), "master/")
    model.files += stored.paths


def _inherit(
    model: Pretrained, base_id: str | None, near: Path, revision: str | None = None
) -> None:
    """A relative path was typed in some folder above `near`, most likely."""
    if not base_id:
        raise UserError(f"{near} does not name its base model; set base_model_name_or_path")
    nearby = (p / base_id for p in (*near.parents, Path()) if (p / base_id).is_dir())
    try:
        base = Pretrained(str(next(nearby, base_id)), revision, model.check_fits)
    except (UserError, RecursionError) as error:
        raise UserError(f"{near} needs its base model: {error!s:.900}") from None
    for name in ("folder", "config", "is_multimodal", "tensors", "files"):
        setattr(model, name, getattr(base, name))


def _merge(model: Pretrained, adapters: dict[str, np.ndarray], scale: float) -> None:
    base = model.tensors
    model.tensors = lambda: lora.merged(base(), adapters, scale)
