"""Attention over a prefix tree, for training and prompts, and over cache slots, for decoding.

Each is one call of cuDNN's fused kernel on a GPU, and two plain products elsewhere.
Shapes: T queries, N tree nodes, S slots, L positions, H heads, KV key-value heads, D head size.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from tandem_rl.console import warn
from tandem_rl.model import prefix_tree
from tandem_rl.model.placement import Model
from tandem_rl.model.prefix_tree import Visibility
from tandem_rl.model.products import einsum, in_pieces

FUSED_SCORES = 2**32  # cuDNN stores none, so this only bounds the mask and the gathered keys


def _plain(q: Array, k: Array, v: Array, mask: Array, swapped: tuple = (False, False)) -> Array:
    """softmax(q k / sqrt(D)) v, for q [B, KV, Q, D], k and v [B, KV, K, D], and mask [B, Q, K]."""
    keys, values = ("bhdk" if length_last else "bhkd" for length_last in swapped)
    scores = einsum(f"bhqd,{keys}->bhqk", q * q.shape[-1] ** -0.5, k, jnp.float32)
    scores += jnp.where(mask, 0, -1e30)[:, None]
    p = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    mixed = einsum(f"bhqk,{values}->bhqd", p.astype(v.dtype), v)
    return (mixed / p.sum(axis=-1, keepdims=True)).astype(v.dtype)


def _over_blocks(cudnn: bool, k: Array, v: Array, q: Array, t: Array, *sees: Array) -> Array:
    """Block b's queries q[b], whose numbers are t[b], attend to the nodes keys[b]."""
    keys, first, last, positions, earliest = sees
    mask = (first[:, None] <= t[..., None]) & (t[..., None] < last[:, None])  # [blocks, Q, K]
    mask &= positions[:, None] >= earliest[..., None]
    if cudnn:
        mask |= ~mask.any(axis=-1, keepdims=True)  # padding must see something, or it is NaN
        return jax.nn.dot_product_attention(
            q, k[keys], v[keys], mask=mask[:, None], implementation="cudnn"
        )
    (blocks, size, heads, dim), kv_heads = q.shape, k.shape[1]
    at = keys[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]
    k, v = (x.reshape(-1, dim)[at] for x in (k, v))  # [blocks, KV, K, D]
    # The heads that share a key-value head are just more queries of it.
    q = q.reshape(blocks, size, kv_heads, -1).swapaxes(1, 2).reshape(blocks, kv_heads, -1, dim)
    mixed = _plain(q, k, v, mask.repeat(heads // kv_heads, axis=1))
    return mixed.reshape(blocks, kv_heads, size, -1).swapaxes(1, 2)


@partial(jax.jit, static_argnums=0)
@partial(jax.checkpoint, static_argnums=(0,), prevent_cse=False)  # scores are never kept
def over_tree(model: Model, q: Array, k: Array, v: Array, sees: Visibility) -> Array:
    """Each query q [T, H, D] attends to its ancestors among k and v [N, KV, D]."""
    blocks, width = sees.keys.shape

    def on_one_device(k: Array, v: Array, q: Array, t: Array, sees: Visibility) -> Array:
        if model.token_axis:  # an ancestor may be on another device
            k, v = jax.lax.all_gather((k, v), model.token_axis, tiled=True)
        scores = FUSED_SCORES if model.cudnn else model.sizes.scores
        limit = scores // (t.shape[1] * q.shape[1] * width)
        attend = partial(_over_blocks, model.cudnn, k, v)
        return in_pieces(attend, limit, q.reshape(*t.shape, *q.shape[1:]), t, *sees).reshape(
            q.shape
        )

    split, by_block = P(model.token_axis, model.head_axis), P(model.token_axis)
    attend = model.on_each_device(on_one_device, (split, split, split, by_block, by_block), split)
    return attend(k, v, q, jnp.arange(len(q)).reshape(blocks, -1), sees)


def over_slots(
    model: Model, q: Array, k: Array, v: Array, lengths: Array, window: int = 0
) -> Array:
    """Slot s's one query q [S, H, D] attends to the first lengths[s] of k and v [S, KV, L, D]."""

    def in_window(x: Array, length_last: bool, starts: Array) -> Array:
        cut = partial(jax.lax.dynamic_slice_in_dim, slice_size=window, axis=2 if length_last else 1)
        return jax.vmap(cut)(x, starts)

    def on_one_device(q: Array, k: Array, v: Array, lengths: Array) -> Array:
        slots, kv_heads, dim = *k.shape[:2], q.shape[2]
        length = k[0, 0].size // dim
        # cuDNN can be told where a slot's keys end, but not where they begin.
        if 0 < window < length:
            starts = jnp.maximum(lengths - window, 0)
            k, v = map(partial(in_window, starts=starts), (k, v), model.length_last)
            lengths, length = lengths - starts, window
        if not model.cudnn:
            mask = jnp.arange(length) < lengths[:, None, None]
            return _plain(
                q.reshape(slots, kv_heads, -1, dim), k, v, mask, model.length_last
            ).reshape(q.shape)
        # Each key-value head poses as a sequence, so that cuDNN reads the cache where it lies.
        return jax.nn.dot_product_attention(
            q.reshape(slots * kv_heads, 1, -1, dim),
            *(x.reshape(-1, length, 1, dim) for x in (k, v)),
            key_value_seq_lengths=lengths.repeat(kv_heads),
            implementation="cudnn",
        ).reshape(q.shape)

    split = P(None, model.head_axis)
    return model.on_each_device(on_one_device, (split, split, split, P()), split)(q, k, v, lengths)


def cudnn_agrees(model: Model) -> bool:
    """Whether cuDNN runs on these cards, and gives the plain formula's results and gradients."""
    arch, rng, tokens = model.arch, np.random.default_rng(0), 1024 * model.token_shares
    tree = prefix_tree.build([np.full(tokens // 8 - 1, i, np.int32) for i in range(8)])
    sees = prefix_tree.lay_out(model, tree, np.arange(len(tree.tokens))).sees[arch.windows[0]]
    # q and k point opposite ways: very negative scores are where cuDNN has been known to fail.
    q, k, v = (
        rng.normal(mean, 1, (tokens, heads, arch.head_dim)).astype(model.dtype)
        for mean, heads in ((3, arch.heads), (-3, arch.kv_heads), (0, arch.kv_heads))
    )

    @partial(jax.jit, static_argnums=0)
    def results(model: Model, q: Array, k: Array, v: Array, sees: Visibility) -> Array:
        if model.split == "tokens":
            out, backward = jax.vjp(lambda v: over_tree(model, q, k, v, sees), v)
            return backward(out)[0]
        keys, values = (x.reshape(2, -1, *x.shape[1:]).swapaxes(1, 2) for x in (k, v))
        decoded = over_slots(model, q[:2], keys, values, jnp.array([1, 300]), arch.windows[0])
        return jnp.concatenate([decoded, over_tree(model, q, k, v, sees)[:14]])

    try:
        fused, plain = (
            model.to_host(
                results(dataclasses.replace(model, cudnn=cudnn), *model.place((q, k, v, sees)))
            ).astype(np.float32)
            for cudnn in (True, False)
        )
        if np.linalg.norm(fused - plain) < 0.05 * np.linalg.norm(plain):
            return True
        reason = "its results differ"
    except (RuntimeError, ValueError, NotImplementedError) as error:
        reason = str(error)
    warn(f"using plain attention, because cuDNN's does not work here: {reason}")
    return False
