"""Each family arranges the shared parts from its config, under the names that its tensors have on disk."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from trueup_reference.config import Config
from trueup_reference.errors import ModelError
from trueup_reference.parts import Attention, Decoder, GatedMLP, Linear, Part, Residual, RMSNorm
from trueup_reference.rotary import read_rotary

ACTIVATION_NAMES = MappingProxyType(
    {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
)
MOST_LAYERS = 4096


def _norm(config: Config, name: str, width: int) -> RMSNorm:
    return RMSNorm(name, width, config.number("rms_norm_eps"))


def _attention(
    config: Config, qkv_bias: bool, out_bias: bool, window: int | None = None, qk_norm: bool = False
) -> Attention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_dim = config.count("num_key_value_heads", heads), config.count("head_dim", hidden // heads)
    config.require("num_key_value_heads", heads % kv_heads == 0, f"a divisor of the {heads} query heads")
    return Attention(
        q=Linear("self_attn.q_proj", hidden, heads * head_dim, qkv_bias),
        k=Linear("self_attn.k_proj", hidden, kv_heads * head_dim, qkv_bias),
        v=Linear("self_attn.v_proj", hidden, kv_heads * head_dim, qkv_bias),
        out=Linear("self_attn.o_proj", heads * head_dim, hidden, out_bias),
        head_dim=head_dim,
        rotary=read_rotary(config, head_dim),
        window=window,
        q_norm=_norm(config, "self_attn.q_norm", head_dim) if qk_norm else None,
        k_norm=_norm(config, "self_attn.k_norm", head_dim) if qk_norm else None,
    )


def _mlp(config: Config, bias: bool = False) -> GatedMLP:
    hidden, width = config.count("hidden_size"), config.count("intermediate_size")
    return GatedMLP(
        gate=Linear("mlp.gate_proj", hidden, width, bias),
        up=Linear("mlp.up_proj", hidden, width, bias),
        down=Linear("mlp.down_proj", width, hidden, bias),
        activation=config.choice("hidden_act", ACTIVATION_NAMES),
    )


def _window(config: Config, layer: int) -> int | None:
    """Qwen's rule: `layer_types` if given, and else every layer from `max_window_layers` on slides."""
    enabled = config.flag("use_sliding_window") and config.get("sliding_window") is not None
    if (kinds := config.get("layer_types")) is None:
        slides = enabled and layer >= config.count("max_window_layers", least=0)
    else:
        one_each = isinstance(kinds, list) and len(kinds) == config.count("num_hidden_layers")
        known = one_each and kinds[layer] in ("full_attention", "sliding_attention")
        config.require("layer_types", known, "full_attention or sliding_attention for each layer")
        slides = kinds[layer] == "sliding_attention"
        config.require("layer_types", enabled or not slides, "use_sliding_window and sliding_window with it")
    return config.count("sliding_window") if slides else None


def _decoder(config: Config, layer: Callable[[int], tuple[Part, Part]]) -> Decoder:
    """The pre-norm transformer of Touvron et al. (2023). `layer` gives a layer's mixer and its MLP."""
    hidden, depth = config.count("hidden_size"), config.count("num_hidden_layers")
    config.require("num_hidden_layers", depth <= MOST_LAYERS, f"at most {MOST_LAYERS}")
    layers = tuple(
        (
            Residual("attention_residual", _norm(config, "input_layernorm", hidden), mixer),
            Residual("mlp_residual", _norm(config, "post_attention_layernorm", hidden), mlp),
        )
        for mixer, mlp in map(layer, range(depth))
    )
    norm = _norm(config, "model.norm", hidden)
    return Decoder(config.count("vocab_size"), hidden, layers, norm, tied=config.flag("tie_word_embeddings"))


def _llama(config: Config) -> Decoder:
    config.refuse(sliding_window=None)
    kinds = config.get("layer_types", [])
    full = isinstance(kinds, list) and all(kind == "full_attention" for kind in kinds)
    config.require("layer_types", full, "full_attention for each layer")
    bias = config.flag("attention_bias")
    return _decoder(config, lambda _: (_attention(config, bias, bias), _mlp(config, config.flag("mlp_bias"))))


def _qwen2(config: Config) -> Decoder:
    return _decoder(config, lambda layer: (_attention(config, True, False, _window(config, layer)), _mlp(config)))


def _qwen3(config: Config) -> Decoder:
    bias = config.flag("attention_bias")
    return _decoder(
        config, lambda layer: (_attention(config, bias, bias, _window(config, layer), qk_norm=True), _mlp(config))
    )


@dataclass(frozen=True)
class Family:
    architecture: str
    build: Callable[[Config], Decoder]
    defaults: Mapping[str, Any]  # transformers' values for absent keys


_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
FAMILIES = MappingProxyType(
    {
        "llama": Family("LlamaForCausalLM", _llama, _LLAMA),
        "qwen2": Family("Qwen2ForCausalLM", _qwen2, _QWEN),
        "qwen3": Family("Qwen3ForCausalLM", _qwen3, _QWEN | {"head_dim": 128}),
    }
)


def read_decoder(values: Mapping[str, Any]) -> Decoder:
    """The model that a config.json describes."""
    model_type, named = values.get("model_type"), values.get("architectures")
    family = FAMILIES.get(str(model_type))
    if family is None or (named and named != [family.architecture]):
        known = ", ".join(each.architecture for each in FAMILIES.values())
        raise ModelError(f"unknown architecture {named} with model_type {model_type!r}; the reference has {known}")
    config = Config({**family.defaults, **values})
    config.refuse(
        quantization_config=None,
        is_causal=True,
        rope_interleaved=False,
        attention_chunk_size=None,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        dual_chunk_attention_config=None,
        per_layer_config=None,
        attention_multiplier=None,
        query_pre_attn_scalar=None,
        embedding_multiplier=1,
        residual_multiplier=1,
        logits_scaling=1,
        logit_scale=1,
        clip_qkv=None,
        alibi=False,
        use_mrope=False,
        use_qk_norm=model_type == "qwen3",
        no_rope_layers=None,
    )
    return family.build(config)
