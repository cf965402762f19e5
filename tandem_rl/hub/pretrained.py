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
from tandem_rl.hub import chat_files
from tandem_rl.hub.chat import ChatFiles
from tandem_rl.hub.chat_files import TEMPLATES
from tandem_rl.hub.tensor_files import (
    INDEX,
    TensorFiles,
    Tensors,
    read_json,
    write_tensors,
)
from tandem_rl.model import families
from tandem_rl.model.families import EMBEDDING, HEAD
from tandem_rl.optional import addon

Check = Callable[[families.Architecture], object]
MARK = ".tandem"  # in an exported folder: Tandem wrote it, and it was trained with these flags
_COMPANIONS = (
    "generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json "
    "added_tokens.json vocab.json merges.txt tokenizer.model chat_template.jinja chat_template.json"
).split() + [TEMPLATES]
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_config.json")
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
        self.check_fits = check_fits
        given = Path(model_id).expanduser()
        self.name = model_id  # by which it is found from any folder
        self.revision = None
        if given.is_dir():
            self.name = str(given.resolve())
        else:
            given = _download(model_id, revision, check_fits)
            self.revision = given.name  # the hub's cache names a snapshot for its commit
        given = given.resolve()
        self.trained_with = _flags_of_run(given)
        has_tokenizer = (given / "tokenizer.json").exists()
        self._template = "" if has_tokenizer else self.trained_with.get("template", "")
        is_adapter = (given / ADAPTER_FILES[1]).exists()
        is_checkpoint = (given / "state.json").exists()
        if (given / "config.json").exists() or not (is_adapter or is_checkpoint):
            self._open_model(given)
        elif is_checkpoint:
            addon("derived_models").open_checkpoint(self, given)
        if is_adapter:
            addon("derived_models").open_adapter(self, given)

    @property
    def arch(self) -> families.Architecture:
        return families.read(self.config)

    def chat(self, choice: str = "") -> ChatFiles:
        """`choice` is --chat_template. A checkpoint keeps the template that its run was given."""
        return chat_files.read(self.folder, self.config, choice, self._template)

    def _open_model(self, folder: Path) -> None:
        whole = read_json(folder / "config.json")
        self.folder = folder
        self.config = families.text_config(whole)
        self.is_multimodal = self.config is not whole
        if "model_type" not in self.config and "dataset_sha256" in self.config:
            raise UserError(
                f"{folder} is a run's folder; give {folder}/model, or one of its checkpoints"
            )
        if not self.config:
            raise UserError(f"{folder} has no config.json; give a model's own folder")
        self.check_fits(self.arch)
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

    def export(self, folder: Path, tensors: Tensors, dtype: str, chat: ChatFiles) -> None:
        """It has the template that the run used, and `generate` stops where the run did."""
        write_tensors(folder, ((name, x.astype(dtype, copy=False)) for name, x in tensors))
        for path in _companions(self.folder):
            copy = folder / path.relative_to(self.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        ids = {f"{n}_token_id": self.config.get(f"{n}_token_id") for n in ("bos", "pad")}
        generation = read_json(folder / "generation_config.json") or ids
        generation |= {"eos_token_id": chat.end_tokens}
        config = self.config | {"dtype": dtype, "torch_dtype": dtype}
        # These name files of code, which are not copied. Tandem has not run them either.
        config.pop("auto_map", None)
        settings = read_json(folder / "tokenizer_config.json")
        if settings.pop("auto_map", None):
            (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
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
    own = read_json(folder / "state.json").get("run") if is_checkpoint else read_json(folder / MARK)
    if own or not (is_checkpoint or folder.name in ("model", "adapter")):
        return own or {}
    run = read_json((folder.parent.parent if is_checkpoint else folder.parent) / "config.json")
    return run if "dataset_sha256" in run else {}


def _download(model_id: str, revision: str | None, check_fits: Check) -> Path:
    import huggingface_hub.errors  # slow to import, and workers never need it

    try:
        # A description comes first. It gives the commit, and may be refused before the gigabytes.
        for name in ("config.json", "adapter_config.json"):
            with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
                path = Path(huggingface_hub.hf_hub_download(model_id, name, revision=revision))
                revision = path.parent.name
                if name == "config.json":
                    check_fits(families.read(read_json(path)))
                break
        files = ["config.json", "model*.safetensors", INDEX, *_COMPANIONS, *ADAPTER_FILES]
        found = huggingface_hub.snapshot_download(model_id, revision=revision, allow_patterns=files)
        return Path(found)
    except UserError:
        raise
    except Exception as error:  # the hub's errors share no narrower base class
        raise UserError(
            f"--model_id {model_id!r} is not a folder, and the Hugging Face hub did not serve it "
            f"({str(error).strip().splitlines()[0]}). Check the name; gated models need HF_TOKEN"
        ) from None
