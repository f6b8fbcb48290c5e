"""Llama, Qwen2 and Qwen3."""

from types import MappingProxyType

from trueup_reference.config import Config
from trueup_reference.families.decoder import Family, attention, decoder, mlp, qk_norms
from trueup_reference.parts.core import Decoder


def qwen_window(config: Config, layer: int) -> int | None:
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


def _llama(config: Config) -> Decoder:
    config.refuse(sliding_window=None)
    kinds = config.get("layer_types", [])
    full = isinstance(kinds, list) and all(kind == "full_attention" for kind in kinds)
    config.require("layer_types", full, "full_attention for each layer")
    bias = config.flag("attention_bias")
    return decoder(config, lambda _: (attention(config, bias, bias), mlp(config, config.flag("mlp_bias"))))


def _qwen2(config: Config) -> Decoder:
    return decoder(
        config, lambda layer: (attention(config, True, False, window=qwen_window(config, layer)), mlp(config))
    )


def _qwen3(config: Config) -> Decoder:
    config.refuse(use_qk_norm=True)
    bias = config.flag("attention_bias")
    return decoder(
        config,
        lambda layer: (
            attention(config, bias, bias, window=qwen_window(config, layer), norms=qk_norms(config)),
            mlp(config),
        ),
    )


LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
QWEN = LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
FAMILIES = MappingProxyType(
    {
        "llama": Family(("LlamaForCausalLM",), _llama, LLAMA),
        "qwen2": Family(("Qwen2ForCausalLM",), _qwen2, QWEN),
        "qwen3": Family(("Qwen3ForCausalLM",), _qwen3, QWEN | {"head_dim": 128}, reads=("use_qk_norm",)),
    }
)
