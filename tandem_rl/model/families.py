"""Reads a Hugging Face config.json into the sizes, tensor names and differences of a decoder."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tandem_rl.console import UserError
from tandem_rl.model import rope
from tandem_rl.model.rope import Rope

EMBEDDING = "model.embed_tokens.weight"
NORM = "model.norm.weight"
HEAD = "lm_head.weight"
_QKV = ("q_proj", "k_proj", "v_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
PROJECTIONS = (*_QKV, "o_proj", *_MLP)


Tensors = Iterable[tuple[str, np.ndarray]]  # under their Hugging Face names
Shapes = dict[str, tuple[int, ...]]  # likewise
Settings = dict[str, Any]  # a config.json


class Family(NamedTuple):
    """How one differs from Llama. The functions take its config and a layer's index."""

    defaults: Settings = {}  # what transformers assumes where config.json is silent
    slides: Callable[[Settings, int], Any] = lambda c, i: False  # unless layer_types says
    rotates: Callable[[Settings, int], Any] = lambda c, i: True
    biased: tuple[str, ...] = ()
    qk_norm: bool = False
    gemma: bool = False  # see Architecture


def _qwen_slides(c: Settings, i: int) -> Any:
    return c.get("use_sliding_window") and i >= c["max_window_layers"]


def _smollm3_rotates(c: Settings, i: int) -> Any:
    listed = c.get("no_rope_layers")  # despite its name, 1 means that RoPE is used
    return listed[i] if listed else (i + 1) % c.get("no_rope_layer_interval", 4)


_QWEN = {"sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = Family({"sliding_window": 4096, "num_key_value_heads": 8}, slides=lambda c, i: True)
# A multimodal checkpoint's text_config leaves most of these out.
_GEMMA = {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "head_dim": 256}
_GEMMA |= {"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA |= {"query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6}
_GEMMA |= {"rope_theta": 10**6, "rope_local_base_freq": 10**4, "tie_word_embeddings": True}
FAMILIES = {
    "llama": Family(),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": Family(_QWEN, _qwen_slides, biased=_QKV),
    "qwen3": Family(_QWEN | {"head_dim": 128}, _qwen_slides, qk_norm=True),
    "smollm3": Family(
        {"rope_theta": 2 * 10**6, "tie_word_embeddings": True, "num_key_value_heads": 4},
        slides=lambda c, i: c.get("use_sliding_window") and not _smollm3_rotates(c, i),
        rotates=_smollm3_rotates,
    ),
    "gemma3_text": Family(
        _GEMMA, slides=lambda c, i: (i + 1) % c["sliding_window_pattern"], qk_norm=True, gemma=True
    ),
}


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    ropes: tuple[Rope, ...]  # the distinct ones
    rope_of: tuple[int, ...]  # which of them each layer has
    windows: tuple[int, ...]  # how many positions each layer's query sees, its own included; or 0
    tied: bool
    biased: tuple[str, ...]  # the projections that have a bias
    qk_norm: bool
    # Embeddings grow by sqrt(width), norms scale by 1 + weight, attention and the MLP each have a
    # norm after them too, and the gate is GELU.
    gemma: bool
    query_scale: float  # beyond the usual 1 / sqrt(head_dim)
    logit_cap: float  # logits are cap * tanh(logit / cap), unless this is 0

    def check_tokens(self, tokens: Any) -> None:
        if (largest := np.max(tokens, initial=0)) >= self.vocabulary:
            raise UserError(
                f"the tokenizer gave token {largest}, but the model's embedding has only "
                f"{self.vocabulary} rows (vocab_size). Resize it with resize_token_embeddings"
            )

    def shapes(self) -> Shapes:
        """Every tensor, under its Hugging Face name. Matrices are [out, in]."""
        q = self.heads * self.head_dim
        kv = self.kv_heads * self.head_dim
        matrices = {
            "self_attn.q_proj": (q, self.width),
            "self_attn.k_proj": (kv, self.width),
            "self_attn.v_proj": (kv, self.width),
            "self_attn.o_proj": (self.width, q),
            "mlp.gate_proj": (self.mlp_width, self.width),
            "mlp.up_proj": (self.mlp_width, self.width),
            "mlp.down_proj": (self.width, self.mlp_width),
        }
        layer: Shapes = {f"{n}.weight": shape for n, shape in matrices.items()}
        layer |= {
            f"{n}.bias": shape[:1] for n, shape in matrices.items() if n.endswith(self.biased)
        }
        layer["input_layernorm.weight"] = layer["post_attention_layernorm.weight"] = (self.width,)
        if self.qk_norm:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_dim,)
        if self.gemma:
            layer |= {f"{at}_feedforward_layernorm.weight": (self.width,) for at in ("pre", "post")}
        shapes = {EMBEDDING: (self.vocabulary, self.width), NORM: (self.width,)}
        for i in range(self.layers):
            shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
        return shapes if self.tied else shapes | {HEAD: shapes[EMBEDDING]}


def text_config(config: Settings) -> Settings:
    """A multimodal Gemma's language model, as a model of its own. Others are as they were."""
    if config.get("model_type") != "gemma3":
        return config
    shared = "bos_token_id eos_token_id pad_token_id tie_word_embeddings quantization_config"
    outer = {name: config[name] for name in shared.split() if config.get(name) is not None}
    kind = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    return (config.get("text_config") or {}) | outer | kind


def text_name(tensor: str) -> str:
    """Likewise for a tensor's name, as any version of transformers wrote it."""
    return re.sub(r"\blanguage_model\.", "", tensor)


def read(config: Settings) -> Architecture:
    config = text_config(config)
    if (family := FAMILIES.get(config.get("model_type", ""))) is None:
        raise UserError(
            f"model_type {config.get('model_type')!r} is not supported; use a dense text model "
            f"of one of the types {', '.join(FAMILIES)}"
        )
    c = family.defaults | config
    if family.gemma:
        _refuse_unless(c, hidden_activation=("gelu_pytorch_tanh",))
    else:
        _refuse_unless(c, hidden_act=("silu",))
    _refuse_unless(c, use_bidirectional_attention=(False,))
    _refuse_unless(c, quantization_config=(), attn_logit_softcapping=())
    if others := set(c.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise UserError(f"the model's layer_types {sorted(others)} are not supported")
    if others := {n for n in c.get("architectures") or () if not n.endswith("ForCausalLM")}:
        raise UserError(f"the architecture {min(others)} is not supported; use a ...ForCausalLM")
    try:
        return _architecture(family, c)
    except KeyError as missing:
        raise UserError(f"the model's config.json has no {missing}") from None
    except (IndexError, TypeError) as error:
        raise UserError(f"the model's config.json is inconsistent ({error}); restore it") from None


def _refuse_unless(settings: Settings, **supported: tuple) -> None:
    """Each setting must be absent, or have one of its supported values."""
    for name, values in supported.items():
        if (value := settings.get(name)) is not None and value not in values:
            raise UserError(f"the model's {name} = {value!r} is not supported; use one without it")


def _architecture(family: Family, c: Settings) -> Architecture:
    width = c["hidden_size"]
    heads = c["num_attention_heads"]
    layers = range(c["num_hidden_layers"])
    head_dim = c.get("head_dim") or width // heads
    listed = c.get("layer_types")
    slides = [listed[i] == "sliding_attention" if listed else family.slides(c, i) for i in layers]
    still = Rope((0.0,) * (head_dim // 2))  # no position embedding at all
    rope_if = functools.cache(lambda sliding: _rope(c, sliding, head_dim))
    ropes = [rope_if(bool(slides[i])) if family.rotates(c, i) else still for i in layers]
    distinct = tuple(dict.fromkeys(ropes))
    window = c.get("sliding_window") or 0
    biased: tuple[str, ...] = (*_QKV, "o_proj") if c.get("attention_bias") else ()
    biased += _MLP if c.get("mlp_bias") else ()
    return Architecture(
        vocabulary=c["vocab_size"],
        width=width,
        mlp_width=c["intermediate_size"],
        layers=len(layers),
        heads=heads,
        kv_heads=c.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        norm_eps=c.get("rms_norm_eps", 1e-6),
        ropes=distinct,
        rope_of=tuple(map(distinct.index, ropes)),
        windows=tuple(window if sliding else 0 for sliding in slides),
        tied=c.get("tie_word_embeddings", False),
        biased=family.biased or biased,
        qk_norm=family.qk_norm,
        gemma=family.gemma,
        query_scale=(head_dim / c.get("query_pre_attn_scalar", head_dim)) ** 0.5,
        logit_cap=c.get("final_logit_softcapping") or 0.0,
    )


def _rope(c: Settings, sliding: bool, head_dim: int) -> Rope:
    """transformers 4 has rope_theta beside rope_scaling. transformers 5 has rope_parameters."""
    given = c.get("rope_parameters") or {}
    given = given.get("sliding_attention" if sliding else "full_attention") or given
    if sliding and "rope_local_base_freq" in c:  # Gemma's windows are never stretched
        settings = c | {"rope_theta": c["rope_local_base_freq"]} | given
    else:
        settings = {"rope_theta": 10**4} | c | given | (c.get("rope_scaling") or {})
    settings["rope_type"] = settings.get("rope_type") or settings.get("type") or "default"
    _refuse_unless(
        settings, rope_type=rope.TYPES, partial_rotary_factor=(1,), rope_interleaved=(False,)
    )
    return rope.read(settings, head_dim)


def context(config: Settings) -> float:
    """The positions that the model is meant for. Infinite, if its config does not say."""
    stretch = config.get("rope_scaling") or config.get("rope_parameters") or {}
    longest = config.get("max_position_embeddings") or np.inf
    if "yarn" not in stretch.values():  # which users turn on, leaving the rest as it was
        return longest
    original = stretch.get("original_max_position_embeddings") or longest
    return max(longest, round(original * (stretch["factor"] or 1), 0))
