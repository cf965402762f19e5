"""The record of one attempt at a problem, and its forms on the wire and in episodes.jsonl.

An episode is an append-only tree of tokens, though most have just one branch. Sampled ids are never
re-tokenized, each is stored once, and the mask is written as tokens are added, never worked out
from their values.
"""

import bisect
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

FORMAT = 1  # of every file that Tandem stores
HIT_A_LIMIT = ("truncated", "out_of_turns", "timed_out")
STATUSES = ("finished", *HIT_A_LIMIT, "failed")
_ARRAYS = {"tokens": np.int32, "mask": np.uint8, "logprobs": np.float32}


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
    # [index, parent]: that token follows tokens[parent], and not the one before it. -1 is a root.
    branches: list[list[int]] = field(default_factory=list)
    replies: list[int] = field(default_factory=list)  # which of the messages were sampled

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
        logprobs = logprobs or [0] * len(tokens)
        self.logprobs = np.append(self.logprobs, np.array(logprobs, np.float32))

    def paths(self) -> list[np.ndarray]:
        """For each branch, the indices of the tokens from its root to its end."""
        starts = [0, *(index for index, _ in self.branches), len(self.tokens)]
        paths = [np.arange(starts[1])]
        for (start, parent), stop in zip(self.branches, starts[2:], strict=True):
            # The path of the branch that holds the parent. A root takes nothing from it.
            trunk = paths[bisect.bisect_right(starts, max(parent, 0), hi=len(paths)) - 1]
            paths.append(np.append(trunk[trunk <= parent], np.arange(start, stop)))
        return paths

    def path_to(self, index: int) -> np.ndarray:
        path = next(path for path in self.paths() if len(path) and path[-1] >= index)
        return path[path <= index]

    def sequences(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each branch as (tokens, mask). A token has mask 1 only in the branch that sampled it."""
        starts = [0, *(index for index, _ in self.branches)]
        sequences = []
        for path, start in zip(self.paths(), starts, strict=True):
            mask = self.mask[path] & (path >= start)
            if mask.any():
                sequences.append((self.tokens[path], mask))
        return sequences

    @property
    def turns(self) -> int:
        """Another kind of worker may not list its replies."""
        return len(self.replies) or int(np.sum(self.mask[1:] > self.mask[:-1]))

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

    def is_tied(self, pass_reward: str = "") -> bool:
        """By the one reward that says what is right, if that is named. Shaping may hide a tie."""
        rewards = (e.rewards.get(pass_reward) if pass_reward else e.reward for e in self.episodes)
        return len(set(rewards) - {None}) < 2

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


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    both = min(len(a), len(b))
    differs = np.flatnonzero(a[:both] != b[:both])
    return int(differs[0]) if len(differs) else both


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _facts(episode: Episode) -> dict[str, Any]:
    """Every field but the three arrays, as JSON values."""
    names = (field.name for field in fields(episode) if field.name not in _ARRAYS)
    return {name: _plain(getattr(episode, name)) for name in names}


def rebuilt(values: dict[str, Any], vocabulary: int) -> Episode:
    """A field that is missing keeps its default, and one whose default is an array is made one."""
    episode = Episode()
    for name, default in vars(Episode()).items():
        value = values[name] if name in _ARRAYS else values.get(name, default)
        is_array = isinstance(default, np.ndarray)
        setattr(episode, name, np.asarray(value, default.dtype) if is_array else value)
    _check(episode, vocabulary)
    return episode


def to_wire(episodes: list[Episode]) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Raises TypeError or ValueError if one holds what is not JSON, as a task's message may."""
    facts = [_facts(episode) | {"length": len(episode.tokens)} for episode in episodes]
    json.dumps(facts, allow_nan=False)
    joined = {n: np.concatenate([getattr(e, n) for e in episodes or [Episode()]]) for n in _ARRAYS}
    return facts, joined


def from_wire(
    facts: list[dict[str, Any]], arrays: dict[str, np.ndarray], vocabulary: int
) -> list[Episode]:
    """Raises ValueError, KeyError or TypeError unless the episodes are safe to train on."""
    _require(not too_deep(facts), "values may be nested only 64 deep")
    lengths = [fact["length"] for fact in facts]
    _require(all(type(n) is int and n >= 0 for n in lengths), "lengths must be whole numbers")
    for name, dtype in _ARRAYS.items():
        fits = arrays[name].shape == (sum(lengths),) and arrays[name].dtype == dtype
        _require(fits, f"{name} must be {np.dtype(dtype)} of shape [{sum(lengths)}]")
    return [
        rebuilt(fact | {n: arrays[n][end - fact["length"] : end] for n in _ARRAYS}, vocabulary)
        for fact, end in zip(facts, np.cumsum(lengths), strict=True)
    ]


def too_deep(value: Any, depth: int = 64) -> bool:
    """JSON can be nested so deeply that it is read, and then cannot be written again."""
    level = [value]
    for _ in range(depth):
        inside = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for items in inside for x in items if isinstance(x, dict | list)]
        if not level:
            return False
    return True


def _check(e: Episode, vocabulary: int) -> None:
    same = e.tokens.ndim == 1 and e.tokens.shape == e.mask.shape == e.logprobs.shape
    _require(same, "tokens, mask and logprobs must be equally long")
    _require(((e.tokens >= 0) & (e.tokens < vocabulary)).all(), "a token is outside the vocabulary")
    is_mask = (e.mask <= 1).all() and not e.mask[:1].any()
    _require(is_mask, "the mask must be 0 or 1, and start at 0")
    sampled = e.logprobs[e.mask == 1]
    _require((np.isfinite(sampled) & (sampled < 1e-3)).all(), "log-probs must be finite, at most 0")
    e.logprobs = np.where(e.mask, e.logprobs, np.float32(0))
    _require(_are_marks(e.versions, len(e.tokens)), "versions must be [index, version] pairs")
    _require(_are_marks(e.branches, len(e.tokens)), "branches must be [index, parent] pairs")
    for index, parent in e.branches:
        is_root = parent == -1 and not e.mask[index]
        has_parent = 0 <= parent < index
        _require(is_root or has_parent, "a branch must follow an earlier token, or be a prompt")
    _require(e.status in STATUSES, f"the status must be one of {STATUSES}")
    _require(isinstance(e.rewards, dict), "rewards must map names to numbers")
    logged = [value for values in e.logged.values() for value in values]
    _require(None not in logged, "what is logged must be numbers")
    for reward in (e.reward, e.entropy, *e.rewards.values(), *logged):
        usable = reward is None or (type(reward) in (int, float) and abs(reward) < 1e30)
        _require(usable, "a reward must be null or a finite number")
    listed = isinstance(e.messages, list) and all(isinstance(m, dict) for m in e.messages)
    _require(listed, "messages must be a list of objects")
    _require({*e.replies} <= {*range(len(e.messages))}, "replies must be indices into messages")


def _are_marks(pairs: Any, length: int) -> bool:
    """Whether it is a list of [index, whole number], at ascending indices into `length` tokens."""
    if not isinstance(pairs, list) or any([*map(type, pair)] != [int, int] for pair in pairs):
        return False
    bounds = [-1, *(index for index, _ in pairs), length]
    return bounds == sorted(set(bounds))


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)
