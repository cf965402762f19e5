"""The decoder: plain functions over a flat dict of weights under their Hugging Face names.

The sampler and the trainer call the same `forward`, with and without a cache. One layer is
compiled and Python loops over it, so compile time does not grow with depth, and no weights are
copied out of a stack as `lax.scan` would. Shapes: T tokens, W width, H heads, D head size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from tandem_rl.config import Config
from tandem_rl.model.devices import attention_kernel, split
from tandem_rl.model.families import EMBEDDING, HEAD, NORM, Architecture
from tandem_rl.model.prefix_tree import BLOCK, Batch, Pack

Weights = dict[str, Array]
KV = tuple[Array, Array]  # one layer's cached keys and values, [rows, KV heads, D] each

# For each device. Past these sizes, work is done in pieces and recomputed for the backward pass.
PACK_TOKENS = 2048
ATTENTION_SCORES = 2**23
LOGITS = 2**26


@dataclass(frozen=True)
class Model:
    """Everything but the weights: what a compiled function is specialized to."""

    arch: Architecture
    mesh: Mesh
    lora_scale: float = 0.0
    attention: Literal["xla", "cudnn"] = "xla"

    @staticmethod
    def of(arch: Architecture, config: Config, mesh: Mesh, dtype: str) -> "Model":
        return Model(arch, mesh, config.lora_scale, attention_kernel(mesh, dtype, arch.head_dim))


def _norm(model: Model, x: Array, scale: Array) -> Array:
    y = x.astype(jnp.float32)
    y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + model.arch.norm_eps)
    return (y * scale).astype(x.dtype)


def _product(x: Array, matrix: Array, dtype: jnp.dtype) -> Array:
    """x @ matrix.T."""
    if len(x) > 128:
        return jnp.einsum("ti,oi->to", x, matrix, preferred_element_type=dtype)
    # XLA's CPU kernel first repacks its right operand, so for few tokens the weights go on the
    # left. The barriers stop the compiler from turning the product back round.
    keep = jax.lax.optimization_barrier
    return keep(jnp.matmul(matrix, keep(x.T), preferred_element_type=dtype)).T


def _linear(model: Model, w: Weights, name: str, x: Array) -> Array:
    y = _product(x, w[f"{name}.weight"], x.dtype)
    if f"{name}.bias" in w:
        y += w[f"{name}.bias"].astype(x.dtype)
    if f"{name}.lora_A.weight" in w:
        y += model.lora_scale * (x @ w[f"{name}.lora_A.weight"].T @ w[f"{name}.lora_B.weight"].T)
    return y


def _rotate(x: Array, rope: tuple[Array, Array]) -> Array:
    (cos, sin), (a, b) = rope, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _in_pieces(model: Model, function: Callable, limit: int, *arrays: Array) -> Array:
    """function(*arrays), taking at most `limit` of the leading axis at a time on each device."""
    share = len(arrays[0]) // model.mesh.size
    if share <= max(limit, 1):
        return function(*arrays)
    pieces = next(n for n in range(2, share + 1) if share % n == 0 and share // n <= max(limit, 1))
    # A piece takes every n-th element, so that it is spread over the devices like the whole.
    dealt = [a.reshape(-1, pieces, *a.shape[1:]).swapaxes(0, 1) for a in arrays]
    result = jax.lax.map(lambda piece: jax.checkpoint(function)(*piece), dealt)
    return result.swapaxes(0, 1).reshape(-1, *result.shape[2:])


def _attention(q: Array, k: Array, v: Array, keys: Array, mask: Array) -> Array:
    """softmax(q k / sqrt(D)) v for q [blocks, Q, H, D], over the rows `keys` of k and v.

    This is jax.nn.dot_product_attention, arranged so that the scores are never transposed.
    """
    (blocks, size, heads, dim), kv_heads = q.shape, k.shape[1]
    at = keys[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]
    k, v = (x.reshape(-1, dim)[at] for x in (k, v))  # [blocks, KV heads, K, D]
    q = q.reshape(blocks, size, kv_heads, -1, dim).swapaxes(1, 2).reshape(*at.shape[:2], -1, dim)
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32) * dim**-0.5
    scores += jnp.where(mask, 0, -1e30).repeat(heads // kv_heads, axis=1)[:, None]
    p = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    out = p.astype(v.dtype) @ v / p.sum(axis=-1, keepdims=True)
    return out.astype(v.dtype).reshape(blocks, kv_heads, size, -1).swapaxes(1, 2)


def _attend(model: Model, q: Array, k: Array, v: Array, batch: Batch) -> Array:
    def attend(q: Array, t: Array, keys: Array, first: Array, last: Array) -> Array:
        mask = (first[:, None] <= t[..., None]) & (t[..., None] < last[:, None])  # [blocks, Q, K]
        if model.attention == "xla" or t.shape[1] != BLOCK:
            return _attention(q, k, v, keys, mask)
        mask |= ~mask.any(axis=-1, keepdims=True)  # padding must see something, or it is NaN
        return jax.nn.dot_product_attention(
            q, k[keys], v[keys], mask=mask[:, None], implementation="cudnn"
        )

    blocks, width = batch.keys.shape
    t = jnp.arange(len(q)).reshape(blocks, -1)
    limit = ATTENTION_SCORES // (t.shape[1] * width * model.arch.heads)
    blocked = q.reshape(*t.shape, *q.shape[1:])
    out = _in_pieces(model, attend, limit, blocked, t, batch.keys, batch.first, batch.last)
    return out.reshape(len(q), -1)


def _layer(
    model: Model, w: Weights, x: Array, rope: tuple[Array, Array], batch: Batch, kv: KV | None
) -> tuple[Array, KV | None]:
    if kv is None:  # training: the same rule splits the tokens, the weights and their gradients
        w, x = split(model.mesh, (w, x))
    linear = partial(_linear, model, w)
    h = _norm(model, x, w["input_layernorm.weight"])  # [T, W]
    q, k, v = (
        linear(f"self_attn.{name}_proj", h).reshape(len(x), -1, model.arch.head_dim)  # [T, H, D]
        for name in "qkv"
    )
    if model.arch.qk_norm:
        q = _norm(model, q, w["self_attn.q_norm.weight"])
        k = _norm(model, k, w["self_attn.k_norm.weight"])
    q, k = _rotate(q, rope), _rotate(k, rope)
    if kv is not None:
        k, v = kv = split(model.mesh, (kv[0].at[batch.rows].set(k), kv[1].at[batch.rows].set(v)))
    x += linear("self_attn.o_proj", _attend(model, q, k, v, batch))
    h = _norm(model, x, w["post_attention_layernorm.weight"])
    x += linear("mlp.down_proj", jax.nn.silu(linear("mlp.gate_proj", h)) * linear("mlp.up_proj", h))
    return split(model.mesh, x), kv


# For the backward pass, a layer keeps its projections' outputs, or in a long pack only its input.
_cached_layer = jax.jit(_layer, static_argnums=0, donate_argnums=5)
_short_layer, _long_layer = (
    jax.jit(
        jax.checkpoint(_layer, static_argnums=(0,), policy=keep, prevent_cse=False),
        static_argnums=0,
    )
    for keep in (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, None)
)


@partial(jax.jit, static_argnums=0)
def _embed(model: Model, table: Array, tokens: Array, positions: Array) -> tuple:
    angles = positions[:, None, None] * jnp.array(model.arch.frequencies)  # [T, 1, D / 2]
    return split(model.mesh, (split(model.mesh, table)[tokens], (jnp.cos(angles), jnp.sin(angles))))


@cache
def _names_by_layer(names: tuple[str, ...]) -> list[dict[str, str]]:
    layers: dict[int, dict[str, str]] = {}
    for name in names:
        if name.startswith("model.layers."):
            index, short = name.removeprefix("model.layers.").split(".", 1)
            layers.setdefault(int(index), {})[short] = name
    return [layers[index] for index in sorted(layers)]


def forward(model: Model, weights: Weights, batch: Batch, cache: list[KV] | None = None) -> Array:
    """Hidden states [T, W]. A cache is updated in place."""
    x, rope = _embed(model, weights[EMBEDDING], batch.tokens, batch.positions)
    long = len(x) > PACK_TOKENS * model.mesh.size
    layer = _cached_layer if cache else _long_layer if long else _short_layer
    for i, names in enumerate(_names_by_layer(tuple(weights))):
        w = {short: weights[name] for short, name in names.items()}
        x, kv = layer(model, w, x, rope, batch, cache[i] if cache else None)
        if cache:
            cache[i] = kv
    return x


def head_weights(weights: Weights) -> tuple[Array, Array]:
    return weights[NORM], weights.get(HEAD, weights[EMBEDDING])


def logits(model: Model, head: tuple[Array, Array], x: Array) -> Array:
    """[T, vocabulary], always float32."""
    return _product(_norm(model, x, head[0]), head[1], jnp.dtype(jnp.float32))


@partial(jax.jit, static_argnums=0)
def _predict(
    model: Model, head: tuple[Array, Array], x: Array, sources: Array, targets: Array, heat: float
) -> Array:
    def predict(x: Array, targets: Array) -> Array:
        z = logits(model, head, x) / heat
        total = jax.nn.logsumexp(z, axis=-1)
        chosen = jnp.where(jnp.arange(z.shape[1]) == targets[:, None], z, 0).sum(axis=-1)
        entropy = total - jnp.sum(jnp.exp(z - total[:, None]) * z, axis=-1)
        return jnp.stack([chosen - total, jax.lax.stop_gradient(entropy)], axis=1)

    head, x = split(model.mesh, (head, split(model.mesh, x)[sources]))
    return _in_pieces(model, predict, LOGITS // model.arch.vocabulary, x, targets)


def token_logprobs(
    model: Model, weights: Weights, pack: Pack, temperature: float
) -> tuple[Array, Array]:
    """For each sampled token [M]: its log-probability, and the policy's entropy there."""
    x = forward(model, weights, pack.batch)
    both = _predict(model, head_weights(weights), x, pack.sources, pack.targets, temperature)
    return _spread(both, pack.predictions)


@jax.jit
def _spread(both: Array, predictions: Array) -> tuple[Array, Array]:
    return both[predictions, 0], both[predictions, 1]
