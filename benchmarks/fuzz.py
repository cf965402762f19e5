"""Feeds the table readers, the tool-call parser and the grader text that is built to be slow.

    python benchmarks/fuzz.py [SECONDS]

Each input is a few random pieces, repeated up to 200 KB. It fails if one crashes, takes over two
seconds, or takes the process past 1 GB.
"""

import contextlib
import faulthandler
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from tandem_rl.addons.replies import KNOWN_MARKERS
from tandem_rl.addons.tools import parsing
from tandem_rl.config import Config
from tandem_rl.console import UserError
from tandem_rl.rewards import numeric_answer
from tandem_rl.tasks import problems

PIECES = [*" \n\t,;|\"'[]{}()=:.\\$^-a1A", "a ", "question", "answer", "choices", "role", "sep="]
PIECES += ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>"]
PIECES += ["<parameter=a>", "</parameter>", "[TOOL_CALLS]", "<|python_tag|>", '{"name": "f"', "[f("]
PIECES += [r"\boxed{", r"\frac", r"\text{", "####", "<answer>", "answer is", ")]", '{"prompt": ']


def text(rng: random.Random) -> str:
    start, repeated, end = ("".join(rng.choices(PIECES, k=rng.randrange(5))) for _ in range(3))
    return start + repeated * (rng.choice([10, 200_000]) // (len(repeated) + 1)) + end


def read(path: Path, content: str) -> None:
    path.write_text(content)
    with contextlib.suppress(UserError), contextlib.redirect_stderr(None):
        problems.training(Config(dataset=str(path)))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
    folder = tempfile.TemporaryDirectory()
    table, rows = Path(folder.name, "a.csv"), Path(folder.name, "a.jsonl")
    readers = {
        "csv": lambda x: read(table, x),
        "csv cell": lambda x: read(
            table, 'question,answer\n"{0}","{0}"'.format(x.replace('"', '""'))
        ),
        "jsonl": lambda x: read(rows, x),
        "calls": lambda x: parsing.parse(x, KNOWN_MARKERS[0]),
        "grader": lambda x: numeric_answer([x] * 3, [1, "B", x]),
    }
    deadline, count, slowest = time.monotonic() + float([*sys.argv, 120][1]), 0, 0.0
    while time.monotonic() < deadline:
        given = text(random.Random(count := count + 1))
        for name, reader in readers.items():
            faulthandler.dump_traceback_later(20, exit=True)
            started = time.process_time()
            reader(given)
            if (slowest := max(slowest, time.process_time() - started)) > 2:
                sys.exit(f"{name} took {slowest:.1f} s on {given[:60]!r} ... {given[-30:]!r}")
    print(f"{count} inputs to each of {len(readers)} readers; the slowest took {slowest:.2f} s")


if __name__ == "__main__":
    main()
