"""Reads a Hugging Face config.json into the sizes and tensor names of a decoder."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tandem_rl.console import UserError

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_QKV = ("q_proj", "k_proj", "v_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
PROJECTIONS = (*_QKV, "o_proj", *_MLP)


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
    frequencies: tuple[float, ...]  # of the rotary position embedding
    tied: bool
    biased: tuple[str, ...]  # the projections that have a bias
    qk_norm: bool

    def check_tokens(self, tokens: Any) -> None:
        if (largest := np.max(tokens, initial=0)) >= self.vocabulary:
            raise UserError(
                f"the tokenizer gave token {largest}, but the model's embedding has only "
                f"{self.vocabulary} rows (vocab_size). Resize it with resize_token_embeddings"
            )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, under its Hugging Face name. Matrices are [out, in]."""
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices = {
            "self_attn.q_proj": (q, self.width),
            "self_attn.k_proj": (kv, self.width),
            "self_attn.v_proj": (kv, self.width),
            "self_attn.o_proj": (self.width, q),
            "mlp.gate_proj": (self.mlp_width, self.width),
            "mlp.up_proj": (self.mlp_width, self.width),
            "mlp.down_proj": (self.width, self.mlp_width),
        }
        layer: dict[str, tuple[int, ...]] = {f"{n}.weight": shape for n, shape in matrices.items()}
        layer |= {
            f"{n}.bias": shape[:1] for n, shape in matrices.items() if n.endswith(self.biased)
        }
        layer["input_layernorm.weight"] = layer["post_attention_layernorm.weight"] = (self.width,)
        if self.qk_norm:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_dim,)
        shapes = {EMBEDDING: (self.vocabulary, self.width), NORM: (self.width,)}
        for i in range(self.layers):
            shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
        return shapes if self.tied else shapes | {HEAD: shapes[EMBEDDING]}


def read(config: dict[str, Any]) -> Architecture:
    family = config.get("model_type")
    if family not in ("llama", "qwen2", "qwen3"):
        raise UserError(f"model_type {family!r} is not supported; use llama, qwen2 or qwen3")
    # transformers 4 has rope_theta beside rope_scaling; transformers 5 has one rope_parameters.
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    supported: dict[str, tuple[Any, ...]] = {
        "hidden_act": ("silu",),
        "rope_type": ("default", "llama3"),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "use_sliding_window": (False,),
        "quantization_config": (),
    }
    for name, values in supported.items():
        if (value := (config | rope).get(name)) is not None and value not in values:
            raise UserError(f"the model's {name} = {value!r} is not supported; use one without it")
    if others := set(config.get("layer_types") or ()) - {"full_attention"}:
        raise UserError(f"the model's layer_types {sorted(others)} are not supported")
    if others := {n for n in config.get("architectures") or () if not n.endswith("ForCausalLM")}:
        raise UserError(f"the architecture {min(others)} is not supported; use a ...ForCausalLM")

    biased = (*_QKV, "o_proj") if config.get("attention_bias") else ()
    try:
        width, heads = config["hidden_size"], config["num_attention_heads"]
        head_dim = config.get("head_dim") or (128 if family == "qwen3" else width // heads)
        return Architecture(
            vocabulary=config["vocab_size"],
            width=width,
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            frequencies=_frequencies(rope, head_dim),
            tied=config.get("tie_word_embeddings", False),
            biased=_QKV if family == "qwen2" else biased + (_MLP if config.get("mlp_bias") else ()),
            qk_norm=family == "qwen3",
        )
    except KeyError as missing:
        raise UserError(f"the model's config.json has no {missing}") from None


def _frequencies(rope: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    if rope["rope_type"] == "llama3":
        # Waves that turned only a few times over the original context are slowed by `factor`.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    return tuple(frequencies.tolist())
