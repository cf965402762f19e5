"""Batched sampling for many episodes at once, over one pool of cached keys and values.

An episode's thread calls `reply` and blocks. The main thread calls `advance`, which picks the
waiting sequences afresh for every token, so the batch shrinks and refills by itself. A sequence is
a list of pool rows. Sequences with a common prefix and the same weights share its rows, and each
keeps its rows between turns. No row is ever read under other weights than it was written with.
"""

import threading
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tandem_rl.config import Config
from tandem_rl.model import devices, prefix_tree
from tandem_rl.model.decoder import KV, Model, Weights, forward, head_weights, logits
from tandem_rl.model.families import EMBEDDING
from tandem_rl.model.prefix_tree import bucket, pad

FIRST_ROWS = 8192  # the pool doubles when it is full
PREFILL_TOKENS = 2048  # a pass, for each device; longer prompts take several
DECODE_BLOCK = 8
FAN = 256  # see _draw
GATHER_SECS = 0.25  # how long new episodes get to arrive, so that they start as one batch


@dataclass(eq=False)
class Sequence:
    """One episode's place in the sampler."""

    weights: Weights
    rng: np.random.Generator
    temperature: float
    opened: float = field(default_factory=time.monotonic)
    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # of the first tokens
    expected: bool = True  # its first request is on its way
    closed: bool = False
    # The reply being sampled. While `waiting`, only the main thread touches the sequence.
    waiting: bool = False
    limit: int = 0
    deadline: float = 0
    logprobs: list[float] = field(default_factory=list)
    answered: threading.Event = field(default_factory=threading.Event)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _draw(
    model: Model, top_k: int, top_p: float, head: tuple, x: Array, at: Array, dice: Array
) -> tuple[Array, Array]:
    """Samples a token after each x[at]. A row of `dice` is a temperature, then Gumbel noise.

    Noise for a whole vocabulary is slow to make, so this draws one of its FAN-token slices by
    total probability and then a token within the slice, which is the same distribution.
    """
    temperature, noise = dice[:, :1], dice[:, 1:]
    z = logits(model, head, x[at]) / jnp.where(temperature > 0, temperature, 1)
    if top_k or top_p < 1:
        ranked = jax.lax.top_k(z, min(top_k or z.shape[1], z.shape[1]))[0]
        p = jax.nn.softmax(ranked)
        allowed = (jnp.cumsum(p, axis=1) - p < top_p) | (top_p == 1)
        z = jnp.where(z >= jnp.where(allowed, ranked, jnp.inf).min(1, keepdims=True), z, -jnp.inf)
    z = jnp.pad(z, ((0, 0), (0, -z.shape[1] % FAN)), constant_values=-jnp.inf)
    z, each = z.reshape(len(at), -1, FAN), jnp.arange(len(at))
    mass = jax.nn.logsumexp(z, axis=2)
    outer = jnp.argmax(jnp.where(temperature > 0, mass + noise[:, FAN:], z.max(axis=2)), axis=1)
    inner = jnp.argmax(z[each, outer] + jnp.where(temperature > 0, noise[:, :FAN], 0), axis=1)
    return outer * FAN + inner, z[each, outer, inner] - jax.nn.logsumexp(mass, axis=1)


class Sampler:
    def __init__(self, model: Model, config: Config, end_tokens: list[int]) -> None:
        self.model, self.config, self.end_tokens = model, config, set(end_tokens)
        self._sequences: list[Sequence] = []  # oldest first
        self._cache: list[KV] = []
        self._free = np.zeros(0, np.int32)
        self._asked = threading.Event()

    def open(self, weights: Weights, seed: list[int], temperature: float) -> Sequence:
        """Main thread. Set `closed` to give the sequence's rows back."""
        self._sequences.append(Sequence(weights, np.random.default_rng(seed), temperature))
        return self._sequences[-1]

    def cancel_all(self) -> None:
        """Main thread. Every present and later `reply` of the open sequences raises."""
        for sequence in self._sequences:
            sequence.closed = True
            sequence.answered.set()

    def reply(
        self, sequence: Sequence, tokens: np.ndarray, limit: int, deadline: float
    ) -> tuple[list[int], list[float]]:
        """Any other thread. Extends `tokens` until an end token, `limit` more, or the deadline."""
        sequence.tokens, sequence.logprobs = tokens, []
        sequence.limit, sequence.deadline = limit, deadline
        sequence.answered.clear()
        sequence.waiting, sequence.expected = True, False
        self.wake()
        if not sequence.closed:
            sequence.answered.wait()
        if sequence.closed:
            raise CancelledError
        return sequence.tokens[len(tokens) :].tolist(), sequence.logprobs

    def wake(self) -> None:
        self._asked.set()

    @property
    def idle(self) -> bool:
        return not self._sequences

    def advance(self) -> bool:
        """Main thread. Runs one forward pass, or waits a moment and returns False."""
        self._asked.clear()
        now = time.monotonic()
        self._sequences = [s for s in self._sequences if not s.closed]
        for sequence in self._sequences:
            if sequence.waiting and now > sequence.deadline:
                self._answer(sequence)
        arriving = any(s.expected and now < s.opened + GATHER_SECS for s in self._sequences)
        waiting = [s for s in self._sequences if s.waiting]
        if arriving or not waiting:
            self._asked.wait(0.005)
            return False
        weights = waiting[0].weights
        chosen = [s for s in waiting if s.weights is weights][: self.config.decode_slots]
        reading = [s for s in chosen if len(s.tokens) - len(s.rows) > 1]
        x, ready = self._forward(weights, reading or chosen, prefill=bool(reading))
        if ready:
            self._sample(weights, x, ready)
        return True

    def _forward(
        self, weights: Weights, chosen: list[Sequence], prefill: bool
    ) -> tuple[Array, dict[Sequence, int]]:
        """Caches the chosen sequences' new tokens. Says where in x each one's last token is.

        tree node   0  1  2  3  4     two sequences that share nodes 0 and 1, ending at 2 and 4
        pool row    7  9  0  0  0     0 is "not cached yet"; these nodes are given fresh rows ...
        place in x        0  1  2     ... and are the queries
        """
        # Any sequence with the same weights can lend the rows of a prefix that it has cached.
        lenders = [s for s in self._sequences if prefill and s.weights is weights and len(s.rows)]
        tree = prefix_tree.prefix_tree(
            [s.tokens for s in chosen] + [s.tokens[: len(s.rows)] for s in lenders]
        )
        rows = np.zeros(len(tree.tokens), np.int32)
        for sequence, path in zip(chosen + lenders, tree.paths, strict=True):
            rows[path[: len(sequence.rows)]] = sequence.rows
        tips = [path[-1] for path in tree.paths[: len(chosen)]]
        mesh = self.model.mesh
        queries = np.union1d(np.flatnonzero(rows == 0), tips)
        queries = queries[: PREFILL_TOKENS * mesh.size]  # parents come first; the rest can wait
        fresh = queries[rows[queries] == 0]
        rows[fresh] = self._allocate(len(fresh), weights[EMBEDDING].dtype)

        block = prefix_tree.BLOCK if prefill else DECODE_BLOCK
        size = bucket(len(queries), block * mesh.size, 2)
        batch = devices.place(mesh, prefix_tree.lay_out(tree, queries, rows, size, block))
        for sequence, path in zip(chosen, tree.paths, strict=False):
            sequence.rows = rows[path][: np.count_nonzero(rows[path])]
        places = np.searchsorted(queries, tips)
        ready = {s: at for s, at in zip(chosen, places, strict=True) if at < len(queries)}
        return forward(self.model, weights, batch, self._cache), ready

    def _sample(self, weights: Weights, x: Array, ready: dict[Sequence, int]) -> None:
        size, faces = (
            bucket(len(ready), DECODE_BLOCK, 2),
            FAN + -(-self.model.arch.vocabulary // FAN),
        )
        dice = [np.append(s.temperature, s.rng.gumbel(size=faces)) for s in ready]
        inputs = x, pad(list(ready.values()), size), pad(dice, size, np.float32)
        top = self.config.top_k, self.config.top_p
        tokens, logprobs = jax.device_get(_draw(self.model, *top, head_weights(weights), *inputs))
        for sequence, token, logprob in zip(ready, tokens, logprobs, strict=False):
            sequence.tokens = np.append(sequence.tokens, token)
            sequence.logprobs.append(float(logprob))
            if token in self.end_tokens or len(sequence.logprobs) == sequence.limit:
                self._answer(sequence)

    @staticmethod
    def _answer(sequence: Sequence) -> None:
        sequence.waiting = False
        sequence.answered.set()

    def _allocate(self, count: int, dtype: jnp.dtype) -> np.ndarray:
        if len(self._free) < count:  # free: no open sequence holds it, and not 0, for padding
            held = np.unique(np.concatenate([[0], *(s.rows for s in self._sequences)]))
            size = len(self._cache[0][0]) if self._cache else 0
            if len(held) + count > size:
                size = bucket(len(held) + count, FIRST_ROWS)
                self._grow(size, dtype)
            self._free = np.setdiff1d(np.arange(size), held)
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def _grow(self, size: int, dtype: jnp.dtype) -> None:
        arch = self.model.arch
        empty = jnp.zeros((0, arch.kv_heads, arch.head_dim), dtype)
        self._cache = self._cache or [(empty, empty)] * arch.layers
        grown = jax.jit(
            lambda old: jnp.pad(old, ((0, size - len(old)), (0, 0), (0, 0))),
            out_shardings=devices.sharding(self.model.mesh, (size, *empty.shape[1:])),
        )
        for i, (k, v) in enumerate(self._cache):
            self._cache[i] = grown(k), grown(v)
