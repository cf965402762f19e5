"""Hugging Face model folders: reading one, and writing one that transformers or PEFT loads."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tandem_rl.console import UserError
from tandem_rl.model import families

Tensors = Iterable[tuple[str, np.ndarray]]
SHARD_BYTES = 2**31  # about the most that writing holds in host memory
_INDEX = "model.safetensors.index.json"
_COMPANIONS = (
    "generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json "
    "added_tokens.json vocab.json merges.txt tokenizer.model chat_template.jinja chat_template.json"
).split()
WRITTEN = ("model*.safetensors", _INDEX, "config.json", *_COMPANIONS)  # by `export`


def read_json(path: Path) -> dict[str, Any]:
    """The file's content; empty if there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore the file") from None


class Pretrained:
    def __init__(self, model_id: str, revision: str | None = None) -> None:
        self.folder, self.revision = Path(model_id).expanduser(), None
        if not self.folder.is_dir():
            self.folder = _download(model_id, revision)
            self.revision = self.folder.name  # the hub's cache names a snapshot for its commit
        self.config = read_json(self.folder / "config.json")
        if "model_type" not in self.config and (self.folder / "model").is_dir():
            raise UserError(f"{self.folder} is a run's folder; its model is {self.folder}/model")
        if not self.config:
            raise UserError(f"{self.folder} has no config.json; give a model's own folder")
        self.arch = families.read(self.config)

    def tensors(self) -> Tensors:
        return read_tensors(self.folder, self.arch.shapes())

    def files(self) -> list[Path]:
        """Those that decide what the model is and how it is spoken to."""
        shards = sorted(set(read_json(self.folder / _INDEX).get("weight_map", {}).values()))
        names = ["config.json", *_COMPANIONS, *(shards or ["model.safetensors"])]
        return [self.folder / name for name in names if (self.folder / name).exists()]

    def export(self, folder: Path, tensors: Tensors, dtype: str) -> None:
        write_tensors(
            folder, ((name, tensor.astype(dtype, copy=False)) for name, tensor in tensors)
        )
        config = self.config | {"dtype": dtype, "torch_dtype": dtype}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        for name in _COMPANIONS:
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)


def _download(model_id: str, revision: str | None) -> Path:
    import huggingface_hub.constants  # slow to import, and workers never need it

    try:
        if not huggingface_hub.constants.HF_HUB_OFFLINE:  # refuse before fetching gigabytes
            config = huggingface_hub.hf_hub_download(model_id, "config.json", revision=revision)
            families.read(read_json(Path(config)))
        files = ["config.json", "model*.safetensors", _INDEX, *_COMPANIONS]
        found = huggingface_hub.snapshot_download(model_id, revision=revision, allow_patterns=files)
        return Path(found)
    except UserError:
        raise
    except Exception as error:  # the hub's errors share no narrower base class
        raise UserError(
            f"--model_id {model_id!r} is not a folder, and the Hugging Face hub did not serve it "
            f"({str(error).strip().splitlines()[0]}). Check the name; gated models need HF_TOKEN"
        ) from None


def read_tensors(
    folder: Path, shapes: dict[str, tuple[int, ...]]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors named in `shapes`, one at a time."""
    index = read_json(folder / _INDEX).get("weight_map", {})
    for name, shape in shapes.items():
        path = folder / index.get(name, "model.safetensors")
        try:
            with safe_open(path, framework="numpy") as file:
                tensor = file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise UserError(f"cannot read {name} from {path}: {error}") from None
        if tensor.shape != shape:
            raise UserError(f"{name} in {path} is {tensor.shape}, but config.json implies {shape}")
        yield name, tensor


def write_tensors(folder: Path, tensors: Tensors, stem: str = "model") -> None:
    shard: dict[str, np.ndarray] = {}
    index: dict[str, str] = {}

    def flush(file: str) -> None:
        try:
            save_file(shard, folder / file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {folder / file}: {error}") from None
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private
        index.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        if stem == "model" and sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            flush(f"model-{len(index):05d}.safetensors")
        shard[name] = np.ascontiguousarray(tensor)
    if not index:
        return flush(f"{stem}.safetensors")
    flush(f"model-{len(index):05d}.safetensors")
    (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}, indent=2))
