"""What a run needs to know of --task swe: its rows, its environment and its predictions."""

import functools
from collections.abc import Callable
from typing import Any

from tandem_rl.addons.swe import rows, sources
from tandem_rl.addons.swe.env import RepairEnv
from tandem_rl.config import Config
from tandem_rl.console import UserError, warn
from tandem_rl.engine.pretrained import Pretrained
from tandem_rl.engine.tensor_files import checksum
from tandem_rl.episode import Group
from tandem_rl.problems import Problems, Row

_checksum = functools.lru_cache(1)(checksum)


def builtin_rows() -> list[Row]:
    return [
        {"repo": f"builtin:{name}"} | {key: problem[key] for key in problem if key != "files"}
        for name, problem in sources.builtin_problems().items()
    ]


def skip_unstated(problems: Problems, places: list[str]) -> None:
    """Many of SWE-smith's bugs have no issue written for them. Any other gap is an error."""
    for place, row in zip(places, problems.rows, strict=True):
        for column in ("repo", "FAIL_TO_PASS"):
            if row.get(column) in (None, "", []) and not rows.is_r2e_gym(row):
                raise UserError(
                    f"{place}: the {column} is missing or empty; fill it in, or remove the row"
                )
    problems.usable = [n for n, row in enumerate(problems.rows) if row.get("problem_statement")]
    if not problems.usable:
        raise UserError(f"{places[0]}: the problem_statement is missing or empty; fill it in")
    if problems.skipped:
        warn(f"{problems.skipped} rows of {problems.name} have no problem_statement: skipped")


def task_maker(own: Config) -> Callable[[Config], RepairEnv]:
    def make(c: Config) -> RepairEnv:
        return RepairEnv(
            c.sandbox, c.step_timeout_secs / 2, c.reward_timeout_secs * 0.9, images=c.swe_images
        )

    make(own)  # which fails if there is no sandbox
    return make


def prediction(config: Config, source: Pretrained, row: Row, group: Group) -> dict[str, Any]:
    """For SWE-bench's harness, which takes one patch for each problem: the first episode's."""
    name = row.get("instance_id") or row.get("docker_image") or f"row-{group.row}"
    patch = group.episodes[0].patch if group.episodes else None
    # The harness reuses its report on any model of the same name.
    model = f"{config.model_id}-{_checksum(*source.files):08x}"
    return {"instance_id": name, "model_name_or_path": model, "model_patch": patch or ""}
