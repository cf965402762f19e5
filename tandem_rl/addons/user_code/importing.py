"""Finds and imports the user's code, named as FILE.py:name or package.module:name."""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tandem_rl.config import HARMLESS_TASKS, Config, Given
from tandem_rl.console import UserError, warn
from tandem_rl.fingerprints import Fingerprints, digest
from tandem_rl.optional import addon
from tandem_rl.tasks.task import Task

BUILTIN_TASKS = (*HARMLESS_TASKS, "swe")
_importing = threading.RLock()
folders: dict[Path, dict[str, ModuleType]] = {}  # the users', with their displaced modules


def source_file(spec: str) -> Path | None:
    """None for code that is built in, installed, or an object."""
    if isinstance(spec, Given) or spec in (*BUILTIN_TASKS, "task"):
        return None
    where, _, name = spec.rpartition(":")
    if not name.isidentifier() or not re.fullmatch(r".*\.py|\w+(\.\w+)*", where):
        raise UserError(
            f"{spec!r} must have the form FILE.py:name or package.module:name "
            f"(built-in tasks: {', '.join(BUILTIN_TASKS)})"
        )
    if where.endswith(".py") and not Path(where).is_file():
        raise UserError(f"{spec}: there is no file {Path(where).resolve()}")
    return Path(where).resolve() if where.endswith(".py") else None


# Telling whether two hosts have the same code


def fingerprints(config: Config) -> Fingerprints:
    if config.task == "swe":
        addon("swe")  # so that the trainer, and not only a worker, says if it is missing
    found = Fingerprints([], [])
    for flag, spec in [("task", config.task), *(("reward", spec) for spec in config.reward)]:
        if files := files_of(spec):
            spec = f"FILE.py:{spec.rpartition(':')[2]} (content {digest(files[0])})"
            found.imports.extend(f"{p.name} (content {digest(p)})" for p in files[1:])
        elif isinstance(spec, Given):
            with contextlib.suppress(OSError, TypeError):  # not every object has a source
                content = zlib.crc32(inspect.getsource(spec.value).encode())
                found.imports.append(f"{spec} (content {content:x})")
        if spec not in HARMLESS_TASKS:
            found.code.append(f"--{flag} {spec}")
    return found


def parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), path)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not valid Python: {error}") from None


def files_of(spec: str) -> list[Path]:
    """The file that it names, and then those beside it that it imports."""
    if not (start := source_file(spec)):
        return []
    root = _module_of(start)[0]
    files = [start]
    for path in files:  # which grows as they are found
        for stem in _imported(path, root):
            if "tandem_rl" not in stem.parts and stem != root:
                candidates = Path(f"{stem}.py"), stem / "__init__.py"
                files += [file for file in candidates if file not in files and file.is_file()]
    return files


def _imported(path: Path, root: Path) -> Iterator[Path]:
    """Where each name that a file imports would be, if it were a module under `root`."""
    for node in ast.walk(parsed(path)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level = getattr(node, "level", 0)  # the dots of a relative import
            module = getattr(node, "module", None) or ""
            base = path.parents[level - 1] if 0 < level <= len(path.parents) else root
            base = base.joinpath(*module.split("."))
            yield base
            yield from (base.joinpath(*alias.name.split(".")) for alias in node.names)


# Importing


def _module_of(path: Path) -> tuple[Path, str]:
    """The folder that must be on Python's path, and the file's dotted name from there."""
    root = next(p for p in path.parents if not (p / "__init__.py").exists() or p == p.parent)
    parts = path.relative_to(root).with_suffix("").parts
    return root, ".".join(parts).removesuffix(".__init__")


def _is_from(root: Path, name: str, module: Any) -> bool:
    top = name.partition(".")[0]
    file = getattr(module, "__dict__", {}).get("__file__") or ""
    return top != "tandem_rl" and file.startswith((f"{root / top}.py", f"{root / top}/"))


def _enter(root: Path) -> None:
    """Two users' folders may each have a `helper.py`. From now on, this one's is meant."""
    for other, displaced in folders.items():
        if other == root:
            continue
        for name, module in list(sys.modules.items()):
            top = root / name.partition(".")[0]
            if _is_from(other, name, module) and (top.with_suffix(".py").exists() or top.is_dir()):
                displaced[name] = sys.modules.pop(name)
    sys.modules.update(folders.setdefault(root, {}))
    # After the standard library and what is installed, but before other users' folders.
    others = [str(other) for other in folders if other != root and str(other) in sys.path[1:]]
    sys.path[1:] = [p for p in sys.path[1:] if p not in (*others, str(root))] + [str(root), *others]


def _import_file(path: Path) -> ModuleType:
    """Under its own name if that is free, as pickle and multiprocessing need."""
    root, name = _module_of(path)
    _enter(root)
    importlib.invalidate_caches()
    try:
        found = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        found = None
    if found and found.origin and Path(found.origin).resolve() == path:
        return importlib.import_module(name)
    alias = f"_user_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if alias not in sys.modules:
        spec = importlib.util.spec_from_file_location(alias, path)
        assert spec and spec.loader
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[alias])
        except BaseException:
            del sys.modules[alias]  # as `import` does, so that a mended file is run afresh
            raise
    return sys.modules[alias]


def load(spec: str) -> Any:
    if isinstance(spec, Given):
        return spec.value
    path = source_file(spec)
    where, _, name = spec.rpartition(":")
    with _importing:
        try:
            if not path:
                _enter(Path.cwd())
            module = _import_file(path) if path else importlib.import_module(where)
        except ImportError as error:
            raise UserError(f"{spec} cannot be imported: {error}; install what it needs") from None
    if not callable(found := getattr(module, name, None)):
        raise UserError(f"{where} defines no function or class named {name!r}")
    return found


def task_maker(own: Config) -> Callable[[Config], Any]:
    """Given the run's config, that makes one episode's task. It refuses now what could not work."""
    if own.task == "swe":
        return addon("swe").task_maker(own)
    found = load(own.task)
    if not callable(found):
        raise UserError(
            "each episode needs a task of its own, so give its class and not an instance"
        )
    if isinstance(found, type):
        if not hasattr(found, "reset"):
            raise UserError(f"{own.task} must be a class with a reset method; see docs/tasks.md")
        is_task = issubclass(found, Task)
        has_reward = found.reward is not Task.reward if is_task else hasattr(found, "get_reward")  # type: ignore[attr-defined]
        if "task" in own.reward_names and not has_reward:
            raise UserError(
                f"{own.task} has no reward: give it get_reward(), subclass tandem_rl.tasks.Task "
                "with a reward(), or pass --reward FILE.py:function"
            )
        if has_reward and "task" not in own.reward_names:
            warn(f"--reward replaces the reward of {own.task}; to keep it too, add --reward task")
    return lambda config: found()
