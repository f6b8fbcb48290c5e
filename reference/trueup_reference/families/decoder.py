"""What most families arrange in the same way, under Llama's names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from trueup_reference.config import Config
from trueup_reference.parts.attention import Attention
from trueup_reference.parts.core import Decoder, GatedMLP, Linear, Part, Residual, RMSNorm
from trueup_reference.rotary import read_rotary

ACTIVATION_NAMES = MappingProxyType(
    {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
)
MOST_LAYERS = 4096


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    build: Callable[[Config], Decoder]
    defaults: Mapping[str, Any]  # transformers' values for absent keys
    reads: tuple[str, ...] = ()  # settings that other families refuse


def norm(config: Config, name: str, width: int, offset: float = 0.0) -> RMSNorm:
    return RMSNorm(name, width, config.number("rms_norm_eps"), offset)


def qk_norms(config: Config, offset: float = 0.0) -> tuple[RMSNorm, ...]:
    return tuple(norm(config, f"self_attn.{each}_norm", head_dim(config), offset) for each in "qk")


def head_dim(config: Config) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))


def attention(config: Config, qkv_bias: bool, out_bias: bool, module: str = "self_attn", **others: Any) -> Attention:
    """`others` are fields of `Attention`."""
    hidden, heads, width = config.count("hidden_size"), config.count("num_attention_heads"), head_dim(config)
    kv_heads = config.count("num_key_value_heads", heads)
    config.require("num_key_value_heads", heads % kv_heads == 0, f"a divisor of the {heads} query heads")
    counts = {"q": heads * (2 if others.get("output_gate") else 1), "k": kv_heads, "v": kv_heads}
    qkv = tuple(Linear(f"{module}.{each}_proj", hidden, count * width, qkv_bias) for each, count in counts.items())
    rotary = others.pop("rotary") if "rotary" in others else read_rotary(config, width)
    return Attention(qkv, Linear(f"{module}.o_proj", heads * width, hidden, out_bias), width, rotary, **others)


def mlp(config: Config, bias: bool = False, module: str = "mlp", width: int | None = None, **others: Any) -> GatedMLP:
    """`others` are fields of `GatedMLP`."""
    hidden, width = config.count("hidden_size"), width or config.count("intermediate_size")
    return GatedMLP(
        gate=Linear(f"{module}.gate_proj", hidden, width, bias),
        up=Linear(f"{module}.up_proj", hidden, width, bias),
        down=Linear(f"{module}.down_proj", width, hidden, bias),
        activation=config.choice("hidden_act", ACTIVATION_NAMES),
        **others,
    )


def depth(config: Config) -> int:
    layers = config.count("num_hidden_layers")
    config.require("num_hidden_layers", layers <= MOST_LAYERS, f"at most {MOST_LAYERS}")
    return layers


def decoder(
    config: Config,
    layer: Callable[[int], tuple[Part, Part]],
    norms: tuple[str, str, str] = ("input_layernorm", "post_attention_layernorm", "model.norm"),
    norm_offset: float = 0.0,
    **others: Any,
) -> Decoder:
    """The pre-norm transformer of Touvron et al. (2023). `layer` gives a layer's mixer and its MLP."""
    hidden = config.count("hidden_size")
    first, second, last = (norm(config, name, hidden, norm_offset) for name in norms)
    layers = tuple(
        (Residual("attention_residual", first, mixer), Residual("mlp_residual", second, feed_forward))
        for mixer, feed_forward in map(layer, range(depth(config)))
    )
    return Decoder(config.count("vocab_size"), hidden, layers, last, tied=config.flag("tie_word_embeddings"), **others)
