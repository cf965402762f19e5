"""Writes any checkpoint of a run as a model that transformers loads.

    tandem-export runs/mine/checkpoints/step-000000040 best-model

With LoRA, the adapters are merged into their base.
"""

import argparse
import os
from pathlib import Path

from tandem_rl import files, parts
from tandem_rl.addons import derived_models
from tandem_rl.console import UserError, reported, say
from tandem_rl.engine.pretrained import MARK


def export(checkpoint: Path, folder: Path) -> None:
    if not (checkpoint / "state.json").is_file():
        raise UserError(f"{checkpoint} is no checkpoint; give a run's checkpoints/step-N")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty, and nothing is replaced; give a new folder")
    model = parts.model(str(checkpoint))

    def fill(draft: Path) -> None:
        model.export(draft, model.tensors(), "float32", model.chat())
        (draft / MARK).write_text(files.as_json(derived_models.flags_of_run(checkpoint)))

    folder.parent.mkdir(parents=True, exist_ok=True)
    files.write_folder(folder, fill)
    say(f"the model is in {folder}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path, help="a run's checkpoints/step-N")
    parser.add_argument("folder", type=Path, help="a new one, for the model")
    args = parser.parse_args(argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it says that it has no torch
    with reported():
        export(args.checkpoint.expanduser().resolve(), args.folder.expanduser().resolve())


if __name__ == "__main__":
    main()
