"""A dataset as problems, and which of them each ticket draws."""

import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tandem_rl.config import HARMLESS_TASKS, Config, LearnsFrom
from tandem_rl.console import UserError
from tandem_rl.optional import addon
from tandem_rl.tasks import builtin_problems

Row = dict[str, Any]
_HELD_OUT = ("test", "validation", "eval", "dev")


class Split(NamedTuple):
    """Which part of a dataset that has several."""

    flag: str  # that may name it
    usual: tuple[str, ...]  # its usual names


class Problems:
    """Rows keep their columns, and gain `prompt` and `answer` if those were named otherwise."""

    def __init__(self, name: str, rows: list[Row]) -> None:
        self.name = name
        self.rows = rows
        self.usable: Sequence[int] = range(len(rows))  # the numbers of those that are not skipped
        self.used: dict[str, list[str]] = {}  # the columns that the prompt and the answer are from
        self.columns = list(dict.fromkeys(column for row in rows for column in row))
        digest = hashlib.sha256()
        for start in range(0, len(rows), 4096):
            digest.update(json.dumps(rows[start : start + 4096], sort_keys=True).encode())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.usable)

    def __getitem__(self, row: int) -> Row:
        return dict.fromkeys(self.columns) | self.rows[row]  # what it lacks is None, as in a table

    @property
    def skipped(self) -> int:
        return len(self.rows) - len(self)

    def draw(self, seed: int, ticket: int, attempt: int = 0) -> int:
        """Tickets walk through a fresh shuffle each epoch. A pure function of its arguments."""
        epoch, place = divmod(ticket, len(self))
        if attempt:  # replacements walk on from a random place, so they try every row in the end
            place = np.random.RandomState([seed, ticket, 1]).randint(len(self)) + attempt
        return self.usable[_shuffle(seed, epoch, len(self))[place % len(self)]]


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(size)


def training(c: Config, learns_from: LearnsFrom = "rewards") -> Problems | None:
    return _load(c.dataset, c, Split("dataset_split", ("train",)), learns_from)


def held_out(c: Config) -> Problems | None:
    is_within = c.eval_split or c.dataset.startswith("builtin:")
    name = c.eval_dataset or (c.dataset if is_within else "")
    return _load(name, c, Split("eval_split", _HELD_OUT))


def for_evaluation(c: Config) -> Problems:
    """What --evaluate plays."""
    problems = held_out(c) or _load(c.dataset, c, Split("dataset_split", _HELD_OUT)) or training(c)
    if not problems:
        raise UserError(f"{c.eval_dataset} has no held-out problems; give it as --dataset")
    return problems


def _load(
    name: str, c: Config, split: Split, learns_from: LearnsFrom = "rewards"
) -> Problems | None:
    if not name:
        return None
    if not name.startswith("builtin:"):
        return addon("datasets").load(name, c, split, learns_from)
    sets = builtin_problems.SETS
    if not (make := sets.get(name.removeprefix("builtin:"))):
        raise UserError(f"no dataset {name}; after builtin: put one of {list(sets)}")
    if make is builtin_problems.repairs and c.task in HARMLESS_TASKS:
        raise UserError(f"{name} has repositories, and no questions; add --task swe")
    train, test = make()
    rows = test if split.usual == _HELD_OUT else train
    return Problems(name, rows) if rows else None
