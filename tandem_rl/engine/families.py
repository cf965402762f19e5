"""Reads a Hugging Face config.json into the sizes, tensor names and differences of a decoder."""

import copy
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tandem_rl.console import UserError
from tandem_rl.engine import rope
from tandem_rl.engine.rope import Rope

EMBEDDING = "model.embed_tokens.weight"
NORM = "model.norm.weight"
HEAD = "lm_head.weight"
_QKV = ("q_proj", "k_proj", "v_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
PROJECTIONS = (*_QKV, "o_proj", *_MLP)


Tensors = Iterable[tuple[str, np.ndarray]]  # under their Hugging Face names
Shapes = dict[str, tuple[int, ...]]  # likewise
Settings = dict[str, Any]  # a config.json


# For each model_type, what its config.json does not say of how it differs from Llama.
FAMILIES: dict[str, Settings] = {
    "llama": {},
    "mistral": {},
    "ministral": {},
    "smollm3": {},
    "qwen2": {"biased": _QKV},
    "qwen3": {"qk_norm": True},
    "gemma3_text": {"qk_norm": True, "gemma": True},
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
    query_scale: float  # beyond the usual 1 / sqrt(head_dim)
    logit_cap: float  # logits are cap * tanh(logit / cap), unless this is 0
    biased: tuple[str, ...]  # the projections that have a bias
    qk_norm: bool
    # Embeddings grow by sqrt(width), norms scale by 1 + weight, attention and the MLP each have a
    # norm after them too, and the gate is GELU.
    gemma: bool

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


def resolve(config: Settings) -> Settings:
    """With transformers' defaults and today's names. Workers are sent this, and need not ask."""
    from transformers import AutoConfig  # slow to import

    config = text_config(config)
    if config.get("model_type") not in FAMILIES:
        raise UserError(
            f"model_type {config.get('model_type')!r} is not supported; use a dense text model "
            f"of one of the types {', '.join(FAMILIES)}"
        )
    _refuse_unless(config, quantization_config=())
    try:
        return json.loads(AutoConfig.for_model(**copy.deepcopy(config)).to_json_string(False))
    except Exception as error:  # its checks share no narrower class
        raise UserError(f"transformers cannot read the model's config.json: {error}") from None


def read(c: Settings) -> Architecture:
    """From a resolved config."""
    family = FAMILIES[c["model_type"]]
    if family.get("gemma"):
        _refuse_unless(c, hidden_activation=("gelu_pytorch_tanh",))
    else:
        _refuse_unless(c, hidden_act=("silu",))
    _refuse_unless(c, use_bidirectional_attention=(False,), attn_logit_softcapping=())
    if others := {n for n in c.get("architectures") or () if not n.endswith("ForCausalLM")}:
        raise UserError(f"the architecture {min(others)} is not supported; use a ...ForCausalLM")
    layers = c["num_hidden_layers"]
    head_dim = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    usual = "sliding_attention" if c["model_type"] == "mistral" else "full_attention"
    kinds = c.get("layer_types") or [usual] * layers
    window_of = {"full_attention": 0, "sliding_attention": c.get("sliding_window") or 0}
    if others := set(kinds) - window_of.keys():
        raise UserError(f"the model's layer_types {sorted(others)} are not supported")

    def rope_of(kind: str, rotates: int) -> Rope:
        settings = c | c["rope_parameters"].get(kind, c["rope_parameters"])
        _refuse_unless(
            settings, rope_type=rope.TYPES, partial_rotary_factor=(1,), rope_interleaved=(False,)
        )
        return rope.read(settings, head_dim) if rotates else Rope((0.0,) * (head_dim // 2))

    # Despite its name, 1 in no_rope_layers means that RoPE is used.
    ropes = list(map(rope_of, kinds, c.get("no_rope_layers") or [1] * layers))
    distinct = tuple(dict.fromkeys(ropes))
    biased: tuple[str, ...] = (*_QKV, "o_proj") if c.get("attention_bias") else ()
    biased += _MLP if c.get("mlp_bias") else ()
    return Architecture(
        vocabulary=c["vocab_size"],
        width=c["hidden_size"],
        mlp_width=c["intermediate_size"],
        layers=layers,
        heads=c["num_attention_heads"],
        kv_heads=c["num_key_value_heads"],
        head_dim=head_dim,
        norm_eps=c["rms_norm_eps"],
        ropes=distinct,
        rope_of=tuple(map(distinct.index, ropes)),
        windows=tuple(window_of[kind] for kind in kinds),
        tied=c["tie_word_embeddings"],
        query_scale=(head_dim / c.get("query_pre_attn_scalar", head_dim)) ** 0.5,
        logit_cap=c.get("final_logit_softcapping") or 0.0,
        biased=family.get("biased", biased),
        qk_norm=family.get("qk_norm", False),
        gemma=family.get("gemma", False),
    )


def _refuse_unless(settings: Settings, **supported: tuple) -> None:
    """Each setting must be absent, or have one of its supported values."""
    for name, values in supported.items():
        if (value := settings.get(name)) is not None and value not in values:
            raise UserError(f"the model's {name} = {value!r} is not supported; use one without it")
