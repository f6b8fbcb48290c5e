"""What most families read in the same way, and the weight names that they share with Llama."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from trueup_engine.families.config import Config
from trueup_engine.spec import LayerSpec, ModelSpec

MOST_LAYERS = 4096
MOST_HEAD_DIM = 65536
_ACTIVATIONS = MappingProxyType(
    {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
)
LAYER = "model.layers.{layer}."
WEIGHT_NAMES: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "embedding": ("model.embed_tokens",),
        "attention_norm": (LAYER + "input_layernorm",),
        "qkv_proj": tuple(f"{LAYER}self_attn.{part}_proj" for part in "qkv"),
        "q_norm": (LAYER + "self_attn.q_norm",),
        "k_norm": (LAYER + "self_attn.k_norm",),
        "o_proj": (LAYER + "self_attn.o_proj",),
        "mlp_norm": (LAYER + "post_attention_layernorm",),
        "gate_up_proj": (LAYER + "mlp.gate_proj", LAYER + "mlp.up_proj"),
        "down_proj": (LAYER + "mlp.down_proj",),
        "final_norm": ("model.norm",),
        "head": ("lm_head",),
    }
)


def read_depth(config: Config) -> int:
    return config.positive("num_hidden_layers", most=MOST_LAYERS)


def read_heads(config: Config, head_dim: int | None = None) -> tuple[int, int, int]:
    """Query heads, KV heads and their width. `head_dim` is the family's default."""
    q_heads = config.positive("num_attention_heads")
    kv_heads = config.positive("num_key_value_heads", int, q_heads)
    if q_heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"it must divide num_attention_heads, {q_heads}")
    if not config.get("is_causal", bool, True):
        raise config.invalid("is_causal", "bidirectional attention is not implemented")
    default = head_dim or config.positive("hidden_size") // q_heads
    return q_heads, kv_heads, config.positive("head_dim", int, default, most=MOST_HEAD_DIM)


def read_activation(config: Config, key: str = "hidden_act") -> str:
    activation = config.get(key, str, "silu")
    if activation not in _ACTIVATIONS:
        raise config.invalid(key, f"the activations implemented are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[activation]


def read_layer_types(config: Config, implied: list[str], known: Collection[str], key: str = "layer_types") -> list[str]:
    """`implied` has an entry for each layer, and stands if the key is absent."""
    kinds = config.get(key, list, implied)
    if len(kinds) != len(implied):
        raise config.invalid(key, f"it must have one entry for each of the {len(implied)} layers")
    if any(kind not in known for kind in kinds):
        raise config.invalid(key, f"the kinds implemented are {' and '.join(known)}")
    return kinds


def read_model(
    config: Config,
    layers: Iterable[LayerSpec],
    context_length: int,
    weight_names: Mapping[str, tuple[str, ...]] = WEIGHT_NAMES,
    eps: tuple[str, float] = ("rms_norm_eps", 1e-6),  # the key, and the family's default
    **others: Any,
) -> ModelSpec:
    return ModelSpec(
        family=config.get("model_type", str),
        vocab_size=config.positive("vocab_size"),
        hidden_size=config.positive("hidden_size"),
        context_length=context_length,
        norm_eps=float(config.positive(eps[0], float)) if eps[0] in config else eps[1],
        tied_head=config.get("tie_word_embeddings", bool, False),
        layers=tuple(layers),
        weight_names=weight_names,
        **others,
    )
