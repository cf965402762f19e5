"""How a trainer and a worker tell that they have the same code, which never crosses the wire."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from tandem_rl.config import HARMLESS_TASKS, Config
from tandem_rl.optional import addon


class Fingerprints(NamedTuple):
    code: list[str]  # the task and the rewards, as docs/protocol.md spells them
    imports: list[str]  # the files beside them that they import


def digest(*paths: Path) -> str:
    content = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:12]


def of_user_code(config: Config) -> Fingerprints:
    if config.reward or config.task not in HARMLESS_TASKS:
        return addon("user_code").fingerprints(config)
    return Fingerprints([], [])


def of_tandem() -> str:
    """Tells a fork of Tandem from another, or one release from the next."""
    root = Path(__file__).parent
    scripts = (root.with_name(f"{name}_worker.py") for name in ("trainer", "rollout"))
    return digest(*scripts, *sorted(root.rglob("*.py")))
