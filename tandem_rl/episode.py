"""The record of one attempt at a problem, and its forms on the wire and in episodes.jsonl.

An episode is append-only: sampled ids are never re-tokenized, and the mask is written as tokens
are added, never worked out from their values.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from tandem_rl.console import UserError

FORMAT = 1  # of every file that Tandem stores
HIT_A_LIMIT = ("truncated", "out_of_turns", "timed_out")
STATUSES = ("finished", *HIT_A_LIMIT, "failed")
_ARRAYS = {"tokens": np.int32, "mask": np.uint8, "logprobs": np.float32}
_DEEPEST = 64  # lists and objects inside one another


@dataclass
class Episode:
    """A field added here, with a default, travels to the trainer and the log by itself."""

    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    mask: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))  # 1 where sampled
    logprobs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))  # the sampler's
    messages: list[dict[str, Any]] = field(default_factory=list)  # for people and rewards to read
    status: str = "finished"
    reward: float | None = None  # None: unscored
    rewards: dict[str, float | None] = field(default_factory=dict)  # by function, unweighted
    error: str | None = None
    entropy: float | None = None  # of the sampler's distributions, summed over the sampled tokens
    logged: dict[str, list[float]] = field(default_factory=dict)  # by rewards, with log_metric
    patch: str | None = None  # what it changed in a repository; kept only by --evaluate
    # [index, version]: from that token on, this version of the weights did the sampling.
    versions: list[list[int]] = field(default_factory=list)

    def append(
        self,
        tokens: list[int],
        logprobs: list[float] | None = None,
        entropies: Sequence[float] = (),
        versions: Sequence[int] = (),
    ) -> None:
        """Tokens with log-probs were sampled. Others are a prompt or an observation."""
        for index, version in enumerate(versions, len(self.tokens)):
            if not self.versions or version != self.versions[-1][1]:
                self.versions.append([index, version])
        if entropies:
            self.entropy = (self.entropy or 0.0) + sum(entropies)
        self.tokens = np.append(self.tokens, np.array(tokens, np.int32))
        self.mask = np.append(self.mask, np.full(len(tokens), logprobs is not None, np.uint8))
        self.logprobs = np.append(
            self.logprobs, np.array(logprobs or [0] * len(tokens), np.float32)
        )

    @property
    def sampled(self) -> int:
        return int(self.mask.sum())

    def oldest_version(self, unless_known: int) -> int:
        return self.versions[0][1] if self.versions else unless_known

    @property
    def prompt_length(self) -> int:
        return int(self.mask.argmax()) if self.sampled else len(self.mask)


@dataclass
class Group:
    ticket: int
    row: int
    worker: int
    version: int  # the oldest of the weights that sampled it
    episodes: list[Episode]  # none, if the prompt was too long
    skipped: int = 0  # over-long prompts that this ticket drew first
    bad_rows: tuple[int, ...] = ()  # and rows that it drew first, which kept failing
    idle_seconds: float = 0.0  # the worker's, since its previous group
    attempt: int = 0
    replaced: tuple["Group", ...] = ()  # tied groups that it drew first, with --dynamic_sampling

    @property
    def is_tied(self) -> bool:
        return len({episode.reward for episode in self.episodes} - {None}) < 2

    def log_lines(
        self, step: int, temperature: float, advantages: Sequence[Any] | None = None
    ) -> Iterator[str]:
        for group in self.replaced:
            yield from group.log_lines(step, temperature)
        for i, episode in enumerate(self.episodes):
            line: dict[str, Any] = {"format": FORMAT, "step": step, "ticket": self.ticket}
            line |= {"sample": i, "row": self.row, "attempt": self.attempt}
            line |= {"worker": self.worker, "version": episode.oldest_version(self.version)}
            line["temperature"] = temperature
            line["advantage"] = None if advantages is None else _plain(advantages[i])
            arrays = {name: getattr(episode, name).tolist() for name in _ARRAYS}
            yield json.dumps(line | _facts(episode) | arrays)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _facts(episode: Episode) -> dict[str, Any]:
    """Every field but the three arrays, as JSON values."""
    names = (field.name for field in fields(episode) if field.name not in _ARRAYS)
    return {name: _plain(getattr(episode, name)) for name in names}


def _rebuilt(values: dict[str, Any], vocabulary: int) -> Episode:
    """A field that is missing keeps its default, and one whose default is an array is made one."""
    episode = Episode()
    for name, default in vars(Episode()).items():
        value = values[name] if name in _ARRAYS else values.get(name, default)
        is_array = isinstance(default, np.ndarray)
        setattr(episode, name, np.asarray(value, default.dtype) if is_array else value)
    _check(episode, vocabulary)
    return episode


def to_wire(episodes: list[Episode]) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    facts = [_facts(episode) | {"length": len(episode.tokens)} for episode in episodes]
    joined = {n: np.concatenate([getattr(e, n) for e in episodes or [Episode()]]) for n in _ARRAYS}
    return facts, joined


def from_wire(
    facts: list[dict[str, Any]], arrays: dict[str, np.ndarray], vocabulary: int
) -> list[Episode]:
    """Raises ValueError, KeyError or TypeError unless the episodes are safe to train on."""
    _require(not too_deep(facts), f"values may be nested only {_DEEPEST} deep")
    lengths = [fact["length"] for fact in facts]
    _require(all(type(n) is int and n >= 0 for n in lengths), "lengths must be whole numbers")
    for name, dtype in _ARRAYS.items():
        fits = arrays[name].shape == (sum(lengths),) and arrays[name].dtype == dtype
        _require(fits, f"{name} must be {np.dtype(dtype)} of shape [{sum(lengths)}]")
    return [
        _rebuilt(fact | {n: arrays[n][end - fact["length"] : end] for n in _ARRAYS}, vocabulary)
        for fact, end in zip(facts, np.cumsum(lengths), strict=True)
    ]


def too_deep(value: Any) -> bool:
    """JSON can be nested so deeply that it is read, and then cannot be written again."""
    level = [value]
    for _ in range(_DEEPEST):
        inside = (x.values() if isinstance(x, dict) else x for x in level)
        if not (level := [x for items in inside for x in items if isinstance(x, dict | list)]):
            return False
    return True


def recorded_temperature(path: Path) -> float:
    """That of the log's first episode. `read_log` is the one to report a broken line."""
    if not path.is_file():
        raise UserError(f"there is no file {path}; give a run's episodes.jsonl")
    with path.open("rb") as file, contextlib.suppress(ValueError, TypeError, KeyError):
        return float(json.loads(next(filter(bytes.strip, file), b""))["temperature"])
    return 1.0


def read_log(path: Path, vocabulary: int) -> Iterator[Episode]:
    temperature = recorded_temperature(path)
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.strip():
                continue
            try:
                line = json.loads(text)
                _require(line.get("format", FORMAT) <= FORMAT, "it needs a newer Tandem")
                _require(line.get("temperature", 1) == temperature, "the temperature changes here")
                episode = _rebuilt(line, vocabulary)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
                raise UserError(f"{path}, line {number}: not a usable episode: {error!r}") from None
            yield episode


def _check(e: Episode, vocabulary: int) -> None:
    same = e.tokens.ndim == 1 and e.tokens.shape == e.mask.shape == e.logprobs.shape
    _require(same, "tokens, mask and logprobs must be equally long")
    _require(((e.tokens >= 0) & (e.tokens < vocabulary)).all(), "a token is outside the vocabulary")
    _require(
        (e.mask <= 1).all() and not e.mask[:1].any(), "the mask must be 0 or 1, and start at 0"
    )
    sampled = e.logprobs[e.mask == 1]
    _require((np.isfinite(sampled) & (sampled < 1e-3)).all(), "log-probs must be finite, at most 0")
    e.logprobs = np.where(e.mask, e.logprobs, np.float32(0))
    _require(_are_marks(e.versions, len(e.tokens)), "versions must be [index, version] pairs")
    _require(e.status in STATUSES, f"the status must be one of {STATUSES}")
    _require(isinstance(e.rewards, dict), "rewards must map names to numbers")
    logged = [value + 0 for values in e.logged.values() for value in [*values]]
    for reward in (e.reward, e.entropy, *e.rewards.values(), *logged):
        usable = reward is None or (type(reward) in (int, float) and abs(reward) < 1e30)
        _require(usable, "a reward must be null or a finite number")
    listed = isinstance(e.messages, list) and all(isinstance(m, dict) for m in e.messages)
    _require(listed, "messages must be a list of objects")


def _are_marks(pairs: Any, length: int) -> bool:
    """Whether it is a list of [index, whole number], at ascending indices into `length` tokens."""
    if not isinstance(pairs, list) or any([*map(type, pair)] != [int, int] for pair in pairs):
        return False
    bounds = [-1, *(index for index, _ in pairs), length]
    return bounds == sorted(set(bounds))


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)
