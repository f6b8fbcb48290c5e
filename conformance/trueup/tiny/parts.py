"""The tensors of the parts that families share, under their names on disk."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import sqrt
from typing import Any

Config = Mapping[str, Any]
SHARP = 1.375  # a gain that keeps attention weights and next-token probabilities far from uniform


@dataclass(frozen=True)
class Fill:
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0


Tensors = dict[str, Fill]


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": fill for name, fill in tensors.items()}


def norm(name: str, width: int) -> Tensors:
    return {f"{name}.weight": Fill((width,), 0.25, mean=1.0)}


def linear(name: str, outputs: int, inputs: int, bias: bool = False, gain: float = 1.0) -> Tensors:
    weight = {f"{name}.weight": Fill((outputs, inputs), gain / sqrt(inputs))}
    return weight | ({f"{name}.bias": Fill((outputs,), 0.3)} if bias else {})


def attention(config: Config, qkv_bias: bool, output_bias: bool, qk_norm: bool = False) -> Tensors:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    width = config.get("head_dim") or hidden // heads
    return under(
        "self_attn",
        linear("q_proj", heads * width, hidden, qkv_bias, SHARP)
        | linear("k_proj", kv_heads * width, hidden, qkv_bias, SHARP)
        | linear("v_proj", kv_heads * width, hidden, qkv_bias)
        | linear("o_proj", hidden, heads * width, output_bias)
        | (norm("q_norm", width) | norm("k_norm", width) if qk_norm else {}),
    )


def mlp(config: Config, bias: bool = False) -> Tensors:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    return under(
        "mlp",
        linear("gate_proj", width, hidden, bias)
        | linear("up_proj", width, hidden, bias)
        | linear("down_proj", hidden, width, bias),
    )


def decoder(config: Config, layer: Tensors | Callable[[int], Tensors]) -> Tensors:
    """A pre-norm decoder whose layers hold `layer`, or what it gives for their index."""
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    norms = norm("input_layernorm", hidden) | norm("post_attention_layernorm", hidden)
    tensors = {"model.embed_tokens.weight": Fill((vocabulary, hidden), 0.2)} | norm("model.norm", hidden)
    for index in range(config["num_hidden_layers"]):
        tensors |= under(f"model.layers.{index}", (layer(index) if callable(layer) else layer) | norms)
    return tensors | ({} if config.get("tie_word_embeddings") else linear("lm_head", vocabulary, hidden, gain=SHARP))
