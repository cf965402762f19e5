"""Writing that survives a crash, and deleting that spares whatever Tandem did not write."""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from tandem_rl.console import warn

MOST_UNWRITTEN = 2**30  # bytes of a log that may wait in memory for room on the disk


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def as_json(value: dict[str, Any]) -> str:
    return json.dumps(value, indent=2) + "\n"


def write_json(path: Path, value: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(as_json(value))
    sync(draft)
    draft.replace(path)


def unused(path: Path) -> Path:
    """`path`, or the first free one of NAME-2.SUFFIX, NAME-3.SUFFIX and so on."""
    candidate = path
    number = 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


def discard(folder: Path, ours: Collection[str]) -> None:
    """Deletes the files that match `ours`, and the folder if nothing else is in it."""
    found = {path for pattern in ours for path in folder.glob(pattern)}
    for path in sorted(found, key=lambda path: path.suffix != ".json"):
        path.unlink()  # descriptions go first, so what a crash leaves is plainly incomplete
    for emptied in sorted({folder, *(path.parent for path in found)}, reverse=True):
        with contextlib.suppress(OSError):
            emptied.rmdir()


@contextlib.contextmanager
def atomically(folder: Path, ours: Collection[str]) -> Iterator[Path]:
    """Yields an empty draft. If all goes well, its files replace `ours` in the folder."""
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
        for path in (*draft.rglob("*"), draft):
            sync(path)
        discard(folder, ours)
        if folder.exists():  # someone has put files of their own there
            for path in sorted(draft.rglob("*.*"), key=lambda path: path.suffix == ".json"):
                target = folder / path.relative_to(draft)
                target.parent.mkdir(exist_ok=True)
                shutil.move(path, target)
        else:
            draft.rename(folder)
        sync(folder.parent)
    except OSError as error:
        raise OSError(f"could not write {folder}: {error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class Log:
    """A file of whole lines. While the disk is full, they wait in memory."""

    def __init__(self, path: Path, length: int) -> None:
        """Cuts the file back to at most `length` bytes."""
        self.path = path
        self._unwritten = bytearray()
        with path.open("ab+") as file:
            self.length = min(length, file.tell())
            while self.length and os.pread(file.fileno(), 1, self.length - 1) != b"\n":
                self.length -= 1
            file.truncate(self.length)

    def append(self, lines: Iterable[str]) -> None:
        was_behind = bool(self._unwritten)
        self._unwritten += "".join(line + "\n" for line in lines).encode()
        try:
            self.flush()
        except OSError as error:
            if len(self._unwritten) > MOST_UNWRITTEN:
                raise
            if not was_behind:
                warn(f"cannot write {self.path} ({error}); its lines are kept until it can be")

    def flush(self) -> None:
        with self.path.open("ab") as file:
            if file.tell() > self.length:  # what a failed write left
                file.truncate(self.length)
            self.length = min(self.length, file.tell())
            file.write(self._unwritten)
        self.length += len(self._unwritten)
        self._unwritten.clear()
