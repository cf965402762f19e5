"""Writable copies of a folder, which cost almost nothing where the system has overlays."""

import subprocess
import tempfile
import weakref
from pathlib import Path


class Layer:
    """With `overlay`, `files` holds only what was changed, and a sandbox shows it over `below`.

    Otherwise it is a whole copy, made of reflinks if the file system has them.
    """

    def __init__(self, original: "Path | Layer | None", overlay: bool) -> None:
        """With no original, it starts empty."""
        self.home = Path(tempfile.mkdtemp(prefix="tandem-swe-"))
        self.close = weakref.finalize(self, remove, self.home)  # also when it is forgotten
        self.files = self.folder("files")
        self.overlay = overlay
        self.below: list[Path] = [original] if isinstance(original, Path) else []
        if isinstance(original, Layer):
            self._original = original  # which must last as long as this does
            self.below = [*original.below, original.files]
        if self.below and not overlay:
            source = f"{self.below.pop()}/."
            if error := _run("cp", "-a", "--reflink=auto", source, self.files):
                raise OSError(f"cannot copy a repository: {error:.300}")

    def folder(self, name: str) -> Path:
        """Scratch space that goes when the layer does."""
        (self.home / name).mkdir(parents=True, exist_ok=True)
        return self.home / name


def remove(folder: Path) -> None:
    """shutil.rmtree fails on folders that are nested deeply, or that deny their owner."""
    if _run("rm", "-rf", "--", folder):
        _run("chmod", "-R", "u+rwX", "--", folder)
        _run("rm", "-rf", "--", folder)


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return ""
    return done.stderr or "it failed"
