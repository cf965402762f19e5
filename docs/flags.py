"""Writes flags.md from tandem_rl/config.py: python docs/flags.py"""

import sys
import typing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's flags

from tandem_rl.config import FIXED, FREE, LOCAL, OFFLINE
from tandem_rl.flags import FIELDS, in_scope

OPENING = """# Flags

`python docs/flags.py` writes this page. `--no-NAME` turns a switch off. Flags override `--recipe`,
a built-in name or a TOML file. A resumed run's dataset may move, but not change. Defaults are bold.
"""


def page() -> str:
    lines = [OPENING]
    for scope in (FIXED, FREE, LOCAL, OFFLINE):
        lines += [f"## {scope.capitalize()}", ""]
        for field in (FIELDS[name] for name in in_scope(scope)):
            values = [] if field.default in (None, "", ()) else [f"**{field.default}**"]
            if typing.get_origin(field.type) is typing.Literal:
                values += [each for each in typing.get_args(field.type) if each != field.default]
            shown = f" ({', '.join(values)})" if values else ""
            lines.append(f"- `--{field.name}`{shown}: {field.metadata['help']}")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
