"""What --model_id names, and writing a folder that transformers loads.

A model's folder means what it means to transformers. An adapter's folder, or a run's checkpoint,
is its base model with other weights.
"""

import contextlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tandem_rl.console import UserError
from tandem_rl.model import chat_files, families, lora
from tandem_rl.model.chat import ChatFiles
from tandem_rl.model.chat_files import TEMPLATES
from tandem_rl.model.families import EMBEDDING, HEAD
from tandem_rl.model.tensor_files import (
    INDEX,
    TensorFiles,
    Tensors,
    changed,
    read_json,
    write_tensors,
)

Check = Callable[[families.Architecture], object]
MARK = ".tandem"  # in an exported folder: Tandem wrote it, and it was trained with these flags
_COMPANIONS = (
    "generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json "
    "added_tokens.json vocab.json merges.txt tokenizer.model chat_template.jinja chat_template.json"
).split() + [TEMPLATES]
WRITTEN = ("model*.safetensors", INDEX, "config.json", MARK, *_COMPANIONS)  # by `export`


class Pretrained:
    folder: Path  # which has the tokenizer
    config: dict[str, Any]
    is_multimodal: bool  # then `config` and `tensors` are its language model's
    tensors: Callable[[], Tensors]
    files: list[Path]  # those that decide what the model is and how it is spoken to

    def __init__(
        self, model_id: str, revision: str | None = None, check_fits: Check = lambda arch: None
    ) -> None:
        """`check_fits` may refuse the model before any of its weights are downloaded or read."""
        self._check_fits = check_fits
        given, self.revision = Path(model_id).expanduser(), None
        self.name = (
            str(given.resolve()) if given.is_dir() else model_id
        )  # which works from anywhere
        if not given.is_dir():
            given = _download(model_id, revision, check_fits)
            self.revision = given.name  # the hub's cache names a snapshot for its commit
        given, is_adapter = given.resolve(), (given / lora.CONFIG).exists()
        self.trained_with = _flags_of_run(given)
        self._template = (
            "" if (given / "tokenizer.json").exists() else self.trained_with.get("template", "")
        )
        if (given / "state.json").exists() and not (given / "config.json").exists():
            self._open_checkpoint(given)
        elif is_adapter and not (given / "config.json").exists():
            self._inherit(read_json(given / lora.CONFIG).get("base_model_name_or_path"), given)
            self.folder = given if (given / "tokenizer.json").exists() else self.folder
        else:
            self._open_model(given)
        if is_adapter:
            self._merge(*lora.read(given, self.arch))
            self.files += [given / name for name in lora.WRITTEN]

    @property
    def arch(self) -> families.Architecture:
        return families.read(self.config)

    def chat(self, choice: str = "") -> ChatFiles:
        """`choice` is --chat_template. A checkpoint keeps the template that its run was given."""
        return chat_files.read(self.folder, self.config, choice, self._template)

    def _open_model(self, folder: Path) -> None:
        whole = read_json(folder / "config.json")
        self.folder, self.config = folder, families.text_config(whole)
        self.is_multimodal = self.config is not whole
        if "model_type" not in self.config and "dataset_sha256" in self.config:
            raise UserError(
                f"{folder} is a run's folder; give {folder}/model, or one of its checkpoints"
            )
        if not self.config:
            raise UserError(f"{folder} has no config.json; give a model's own folder")
        self._check_fits(self.arch)
        tied = self.arch.tied
        stored = TensorFiles(folder, self.config.pop("transformers_weights", "model.safetensors"))
        # Of two tied tensors, a file may keep either. If it has both and they differ, untie them.
        names = {EMBEDDING: HEAD} if tied and EMBEDDING not in stored.where else {}
        if tied and stored.where.keys() >= {EMBEDDING, HEAD}:
            self.config["tie_word_embeddings"] = np.array_equal(
                stored.get(EMBEDDING), stored.get(HEAD)
            )
        shapes = self.arch.shapes()
        self.tensors = lambda: ((n, stored.get(names.get(n, n), shapes[n])) for n in shapes)
        self.files = [folder / "config.json", *_companions(folder), *stored.paths]

    def _open_checkpoint(self, folder: Path) -> None:
        run, stored = self.trained_with, TensorFiles(folder)
        if name := changed(folder, read_json(folder / "state.json").get("files", {})):
            raise UserError(f"{folder / name} is damaged; use another checkpoint")
        if not run:
            raise UserError(f"{folder} needs its run's config.json, two folders up; put it back")
        exported, rank = folder.parents[1] / "model", run["lora_rank"]
        try:
            self._inherit(run.get("model_name", run["model_id"]), folder, run.get("revision"))
        except UserError:
            if rank or not exported.is_dir():
                raise
            self._inherit(str(exported), folder)  # only its config and tokenizer are needed
        if rank:
            adapters = dict(stored.each(lora.shapes(self.arch, rank), "master/"))
            self._merge(adapters, (run["lora_alpha"] or 2 * rank) / rank)
        else:
            self.tensors = lambda: stored.each(self.arch.shapes(), "master/")
        self.files += stored.paths

    def _inherit(self, base_id: str | None, near: Path, revision: str | None = None) -> None:
        """A relative path was typed in some folder above `near`, most likely."""
        if not base_id:
            raise UserError(f"{near} does not name its base model; set base_model_name_or_path")
        nearby = (p / base_id for p in (*near.parents, Path()) if (p / base_id).is_dir())
        try:
            base = Pretrained(str(next(nearby, base_id)), revision, self._check_fits)
        except (UserError, RecursionError) as error:
            raise UserError(f"{near} needs its base model: {error!s:.600}") from None
        self.folder, self.config, self.is_multimodal = base.folder, base.config, base.is_multimodal
        self.tensors, self.files = base.tensors, base.files

    def _merge(self, adapters: dict[str, np.ndarray], scale: float) -> None:
        base = self.tensors
        self.tensors = lambda: lora.merged(base(), adapters, scale)

    def export(self, folder: Path, tensors: Tensors, dtype: str, chat: ChatFiles) -> None:
        """It has the template that the run used, and `generate` stops where the run did."""
        write_tensors(folder, ((name, x.astype(dtype, copy=False)) for name, x in tensors))
        for path in _companions(self.folder):
            (copy := folder / path.relative_to(self.folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        ids = {f"{n}_token_id": self.config.get(f"{n}_token_id") for n in ("bos", "pad")}
        generation = read_json(folder / "generation_config.json") or ids
        generation |= {"eos_token_id": chat.end_tokens}
        config = self.config | {"dtype": dtype, "torch_dtype": dtype}
        for name, content in (("config.json", config), ("generation_config.json", generation)):
            (folder / name).write_text(json.dumps(content, indent=2))
        if chat_files.own_template(folder) != chat.template:
            shutil.rmtree((folder / TEMPLATES).parent, ignore_errors=True)
            (folder / "chat_template.jinja").write_text(chat.template, encoding="utf-8")


def _companions(folder: Path) -> list[Path]:
    return [path for pattern in _COMPANIONS for path in sorted(folder.glob(pattern))]


def _flags_of_run(folder: Path) -> dict[str, Any]:
    """Of the run that wrote this folder, if one did. The first release kept them only above it."""
    is_checkpoint = (folder / "state.json").exists()
    if (
        own := read_json(folder / "state.json").get("run")
        if is_checkpoint
        else read_json(folder / MARK)
    ):
        return own
    above = folder.parent.parent if is_checkpoint else folder.parent
    run = (
        read_json(above / "config.json")
        if is_checkpoint or folder.name in ("model", "adapter")
        else {}
    )
    return run if "dataset_sha256" in run else {}


def _download(model_id: str, revision: str | None, check_fits: Check) -> Path:
    import huggingface_hub.constants  # slow to import, and workers never need it
    import huggingface_hub.errors

    try:
        if not huggingface_hub.constants.HF_HUB_OFFLINE:  # refuse before fetching gigabytes
            with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):  # an adapter
                config = huggingface_hub.hf_hub_download(model_id, "config.json", revision=revision)
                check_fits(families.read(read_json(Path(config))))
        files = ["config.json", "model*.safetensors", INDEX, *_COMPANIONS, *lora.WRITTEN]
        found = huggingface_hub.snapshot_download(model_id, revision=revision, allow_patterns=files)
        return Path(found)
    except UserError:
        raise
    except Exception as error:  # the hub's errors share no narrower base class
        raise UserError(
            f"--model_id {model_id!r} is not a folder, and the Hugging Face hub did not serve it "
            f"({str(error).strip().splitlines()[0]}). Check the name; gated models need HF_TOKEN"
        ) from None
