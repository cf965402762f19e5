"""Lays token sequences out as a prefix tree, so that no shared prefix is computed twice.

    S S a 1 2                        node   0 1 2 3 4 5 6 7
    S S a 3          becomes         token  S S a 1 2 3 b 4
    S S b 4                          end    8 8 6 5 5 6 8 8

A system prompt, a group's prompt and identical completions are all just shared prefixes. Nodes
are in depth-first order, so node j is an ancestor of node i exactly when j <= i < end[j]: that is
the attention mask. A block of neighbouring nodes has about one sequence's worth of ancestors,
so attention gathers those and never looks at the rest of the tree. The sampler and the trainer
both use this layout. NumPy only.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

Array = Any  # NumPy when built here, JAX inside a compiled function
Item = TypeVar("Item")
BLOCK = 64  # queries that share one list of keys


class Tree(NamedTuple):
    tokens: np.ndarray  # [nodes]
    positions: np.ndarray  # [nodes]
    ends: np.ndarray  # [nodes] one past the node's last descendant
    paths: list[np.ndarray]  # for each sequence, the node of each token


class Batch(NamedTuple):
    """One forward pass: T queries, padded, in equal blocks that each see up to K keys."""

    tokens: Array  # [T]
    positions: Array  # [T]
    rows: Array  # [T] where each query's key and value go in a cache
    keys: Array  # [blocks, K] the rows that each block reads
    first: Array  # [blocks, K] a key is visible to the queries first <= t < last
    last: Array  # [blocks, K]


class Pack(NamedTuple):
    """Episodes ready for scoring. Their M sampled tokens need only E distinct predictions."""

    batch: Batch
    sources: Array  # [E] the node that predicts ...
    targets: Array  # [E] ... this token
    predictions: Array  # [M] which prediction each sampled token is, episode after episode


def bucket(size: int, unit: int, per_doubling: int = 1) -> int:
    """Rounds up to one of a few sizes for each doubling, because every shape is compiled."""
    units = max(-(-size // unit), 1)
    step = max((1 << (units.bit_length() - 1)) // per_doubling, 1)
    return -(-units // step) * step * unit


def pad(values: Array, size: int, dtype: type = np.int32) -> np.ndarray:
    padded: np.ndarray = np.zeros((size, *np.shape(values)[1:]), dtype)
    padded[: len(values)] = values
    return padded


def _shared(a: np.ndarray, b: np.ndarray) -> int:
    both = min(len(a), len(b))
    differs = np.flatnonzero(a[:both] != b[:both])
    return differs[0] if len(differs) else both


def prefix_tree(sequences: Sequence[np.ndarray]) -> Tree:
    most = sum(map(len, sequences))
    tokens, positions, ends = np.empty((3, most), np.int32)
    paths = list(sequences)
    previous = path = tokens[:0]
    nodes = 0
    # In sorted order, a sequence shares its longest prefix with the one just before it.
    for i in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        sequence = sequences[i]
        shared = _shared(previous, sequence)
        new = np.arange(nodes, nodes + len(sequence) - shared)
        tokens[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
        nodes += len(new)
        paths[i] = path = np.concatenate([path[:shared], new])
        ends[path] = nodes
        previous = sequence
    return Tree(tokens[:nodes], positions[:nodes], ends[:nodes], paths)


def lay_out(tree: Tree, queries: np.ndarray, rows: np.ndarray, size: int, block: int) -> Batch:
    """A pass that computes the nodes `queries` (ascending); node n's key is in row `rows[n]`."""
    first = np.searchsorted(queries, np.arange(len(rows)))
    last = np.searchsorted(queries, tree.ends)
    seen = [
        np.flatnonzero((first < start + block) & (last > np.maximum(first, start)))
        for start in range(0, size, block)
    ]
    width = bucket(max(128, *map(len, seen)), 64, 4)
    keys, firsts, lasts = (np.stack([pad(a[n], width) for n in seen]) for a in (rows, first, last))
    per_query = (pad(a[queries], size) for a in (tree.tokens, tree.positions, rows))
    return Batch(*per_query, keys, firsts, lasts)  # type: ignore[call-arg]


def pack(tokens: Sequence[np.ndarray], masks: Sequence[np.ndarray], devices: int = 1) -> Pack:
    sampled = [np.flatnonzero(mask) for mask in masks]
    # Nothing is predicted from the last sampled token, or from what follows it.
    tree = prefix_tree([t[: at[-1]] for t, at in zip(tokens, sampled, strict=True)])
    nodes = np.arange(len(tree.tokens))
    batch = lay_out(tree, nodes, nodes, bucket(len(nodes), BLOCK * devices, 8), BLOCK)
    pairs = [
        np.stack([path[at - 1], t[at]], axis=1)
        for path, t, at in zip(tree.paths, tokens, sampled, strict=True)
    ]
    distinct, predictions = np.unique(np.concatenate(pairs), axis=0, return_inverse=True)
    sources, targets = pad(distinct, bucket(len(distinct), BLOCK * devices, 4)).T
    return Pack(batch, sources, targets, pad(predictions.ravel(), bucket(predictions.size, 1024)))


def in_packs(
    arrivals: Iterable[list[Item]],
    tokens_of: Callable[[Item], np.ndarray],
    budget: int,
    most: int | None = None,
) -> Iterator[list[Item]]:
    """Regroups episodes, as they arrive, into packs of up to `budget` nodes and `most` episodes.

    Very small arrivals wait for company. The packs depend on order alone, and never on timing.
    """
    waiting: list[Item] = []
    for arrived in itertools.chain(arrivals, [None]):
        waiting += arrived or []
        while tokens := [tokens_of(item) for item in waiting]:
            if arrived is not None and len(prefix_tree(tokens).tokens) < budget // 4:
                break
            count = _count_fitting(tokens[:most], budget)
            yield waiting[:count]
            del waiting[:count]


def _count_fitting(tokens: list[np.ndarray], budget: int) -> int:
    """A pack may always be twice its longest episode, or a long prompt could never be shared."""
    nodes = longest = len(tokens[0])
    for count, (previous, sequence) in enumerate(itertools.pairwise(tokens), 1):
        nodes += len(sequence) - _shared(previous, sequence)  # at most: it may share with others
        longest = max(longest, len(sequence))
        if nodes > max(budget, 2 * longest):
            return count
    return len(tokens)
