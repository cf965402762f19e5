"""Checkpoints: safetensors files, and a state.json that vouches for them and for itself.

One appears by a single rename, after its content is on disk. It records how long the logs were,
and resuming cuts them back to that, so each step ends up in them exactly once.
"""

import contextlib
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tandem_rl.console import UserError, warn
from tandem_rl.episode import FORMAT
from tandem_rl.hub.tensor_files import Tensors, changed, checksum, write_tensors
from tandem_rl.run import files

State = dict[str, Any]
WRITTEN = ("state.json", "model*.safetensors", "model.safetensors.index.json")
_UNSEALED = {"format", "step", "updates", "evaluated", "logs"}  # the first release's state.json


def listed(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(run.glob("checkpoints/step-" + "[0-9]" * 9))


def _sealed(state: State) -> State:
    content = {name: value for name, value in state.items() if name != "crc32"}
    return content | {"crc32": zlib.crc32(json.dumps(content).encode())}


def write(run: Path, state: State, tensors: Tensors) -> tuple[Path, State]:
    folder = run / "checkpoints" / f"step-{state['step']:09d}"
    with files.atomically(folder, WRITTEN) as draft:
        write_tensors(draft, tensors)
        state = state | {"files": {path.name: checksum(path) for path in draft.iterdir()}}
        amend(draft, state)
    return folder, state


def amend(folder: Path, state: State) -> None:
    files.write_json(folder / "state.json", _sealed(state))


def read(folder: Path) -> State:
    """Raises ValueError or OSError if any byte of the checkpoint is not as it was written."""
    text = (folder / "state.json").read_bytes()
    if not isinstance(state := json.loads(text), dict):
        raise ValueError("state.json is not an object")
    if "crc32" in state and files.as_json(_sealed(state)).encode() != text:
        raise ValueError("state.json has changed")
    if type(state.get("format")) is int and state["format"] > FORMAT:
        raise UserError(f"{folder} was written by a newer Tandem; upgrade to resume it")
    if "crc32" not in state and state.keys() != _UNSEALED:
        raise ValueError("state.json has lost its checksum")
    if name := changed(folder, state.get("files", {})):
        raise ValueError(f"{name} has changed")
    for path in [*folder.glob("model*.safetensors")] or [folder / "model.safetensors"]:
        with safe_open(path, framework="numpy"):  # without checksums, this finds a short file
            pass
    return state


def _length(log: Path) -> int:
    return log.stat().st_size if log.exists() else 0


def newest_whole(run: Path) -> tuple[Path, State] | None:
    """None if there is no checkpoint at all."""
    despite_logs = None
    everything = listed(run)
    for folder in reversed(everything):
        try:
            state = read(folder)
        except UserError:
            raise
        except (ValueError, OSError, SafetensorError, RecursionError) as error:
            warn(f"{folder} is damaged ({error}), so the checkpoint before it is tried")
            continue
        short = [name for name, length in state["logs"].items() if _length(run / name) < length]
        if not short:
            return folder, state
        warn(f"{short[0]} is shorter than {folder} recorded, so the checkpoint before it is tried")
        despite_logs = despite_logs or (folder, state)
    if despite_logs:
        warn(f"no checkpoint has all its logs, so {despite_logs[0]} is used and they have a gap")
    elif everything:
        raise UserError(
            f"every checkpoint in {run} is damaged; restore one, or start afresh elsewhere"
        )
    return despite_logs


def tidy(run: Path, resumed: Path | None) -> None:
    """Removes half-written checkpoints, and sets aside any newer than the resumed one."""
    for leftover in (*run.glob("checkpoints/.step-*.draft"), *run.glob("checkpoints/.step-*.old")):
        shutil.rmtree(leftover)
    for folder in listed(run):
        if resumed and folder > resumed:
            folder.rename(files.unused(folder.with_name(f"{folder.name}.damaged")))


def best(run: Path, held_out_id: str | None) -> tuple[list[float], Path | None]:
    """The highest score on these held-out problems, and the newest checkpoint that has it."""
    scored: list[tuple[list[float], Path | None]] = []
    for folder in listed(run):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            state = json.loads((folder / "state.json").read_bytes())
            if state["exam"] == held_out_id:
                scored.append(([*state["score"]], folder))
    return max(scored, default=([], None))


def prune(run: Path, keep: int, held_out_id: str | None) -> None:
    _, spared = best(run, held_out_id)
    for folder in listed(run)[:-keep]:
        if folder != spared:
            files.discard(folder, WRITTEN)
