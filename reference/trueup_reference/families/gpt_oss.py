"""gpt-oss (OpenAI, 2025): attention sinks, a window in every other layer, and experts with a clamped SwiGLU."""

from types import MappingProxyType
from typing import Any

from trueup_reference.config import Config
from trueup_reference.families.decoder import Family, attention, decoder, depth
from trueup_reference.families.experts import experts, router
from trueup_reference.parts.attention import Attention
from trueup_reference.parts.core import Decoder
from trueup_reference.parts.experts import Mixture

SLIDING, FULL = "sliding_attention", "full_attention"


def _gpt_oss(config: Config) -> Decoder:
    config.refuse(hidden_act="silu", norm_topk_prob=True)
    stated = bool(config.get("rope_scaling") or config.get("rope_parameters"))
    config.require("rope_parameters", stated, "it or rope_scaling, since libraries assume different ones")
    kinds = config.get("layer_types", [(SLIDING, FULL)[layer % 2] for layer in range(depth(config))])
    known = isinstance(kinds, list) and len(kinds) == depth(config) and all(kind in (SLIDING, FULL) for kind in kinds)
    config.require("layer_types", known, f"{SLIDING} or {FULL} for each layer")

    def mixer(layer: int) -> Attention:
        bias, window = config.flag("attention_bias", True), kinds[layer] == SLIDING and config.count("sliding_window")
        return attention(config, bias, bias, window=window or None, sinks="self_attn.sinks")

    clamp: dict[str, Any] = {"alpha": config.number("swiglu_alpha", 1.702), "limit": config.number("swiglu_limit", 7.0)}
    mixture = Mixture(
        router(config, "mlp.router", renormalise=True, bias=True),
        experts(
            config, width="intermediate_size", activation="clamped_swiglu", layout="interleaved", bias=True, **clamp
        ),
    )
    return decoder(config, lambda layer: (mixer(layer), mixture))


DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
}
FAMILIES = MappingProxyType({"gpt_oss": Family(("GptOssForCausalLM",), _gpt_oss, DEFAULTS)})
