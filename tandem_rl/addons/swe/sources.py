"""The files of a repository that is not in an image: a folder, a git URL or a built-in problem."""

import functools
import os
import shutil
import tempfile
import threading
import tomllib
from pathlib import Path
from typing import Any

from tandem_rl.addons.swe import layers

_cloning = threading.Lock()


def _git(*args: str | Path, **variables: str) -> None:
    """Only ever run on files that no agent has touched."""
    env = os.environ | {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh"}
    layers.run("git", *args, env=env | variables, timeout=1800)


@functools.cache
def _clone(url: str) -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory(prefix="tandem-clone-")
    _git("clone", "--quiet", "--bare", "--", url, folder.name)
    return folder


def builtin_problems() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("repairs.toml").read_text(encoding="utf-8"))


def check_out(repo: str, commit: str | None, folder: Path) -> None:
    """Writes the files alone. History stays behind, since it may hold the fix."""
    if repo.startswith("builtin:"):
        for name, text in builtin_problems()[repo.removeprefix("builtin:")]["files"].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    elif Path(repo).is_dir() and not commit:
        leave = shutil.ignore_patterns(".git", "__pycache__")
        shutil.copytree(repo, folder, symlinks=True, ignore=leave, dirs_exist_ok=True)
    elif not Path(repo).is_dir() and ":" not in repo:
        raise FileNotFoundError(f"repo {repo!r} is neither a folder on this worker nor a git URL")
    else:
        with _cloning:
            clone = _clone(repo).name
        _git(
            *("--git-dir", clone, "--work-tree", folder, "read-tree", "--reset", "-u"),
            *("--end-of-options", commit or "HEAD"),
            GIT_INDEX_FILE=f"{folder}.index",
        )
