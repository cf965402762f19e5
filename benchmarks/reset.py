"""What it costs to start an episode of the swe task on a /testbed of 1 GB.

python benchmarks/reset.py
"""

import os
import tempfile
import time
from pathlib import Path

from tandem_rl.addons.swe import repository, sandbox

ROW = {"repo": "a/b", "problem_statement": "", "FAIL_TO_PASS": ["test_a.py::test_a"]}


def fill(folder: Path, files: int, size: int) -> None:
    for i in range(files):
        (folder / str(i // 50)).mkdir(parents=True, exist_ok=True)
        (folder / f"{i // 50}/{i}.py").write_text(os.urandom(size // 2).hex())


def main() -> None:
    assert sandbox.has_overlays()
    print("| | a row's set-up, once for its group | each episode's reset | its clean-up |")
    print("|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as root:
        fill(Path(root, "testbed/src"), 5000, 8000)
        fill(Path(root, "testbed/.venv"), 15000, 64000)
        os.sync()
        for name, overlay in (("overlay", True), ("copy", False)):
            repository.has_overlays = lambda overlay=overlay: overlay
            times = [time.monotonic()]
            prepared = repository.Repository(ROW | {"rootfs": root}, "", confined=True)
            times.append(time.monotonic())
            episode = prepared.for_agent()
            times.append(time.monotonic())
            episode.layer.close()
            times.append(time.monotonic())
            cells = (f"{b - a:.2g} s" for a, b in zip(times, times[1:], strict=False))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
