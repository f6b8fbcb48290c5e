"""Qwen3-MoE: Qwen3 with a mixture of experts in most layers."""

from types import MappingProxyType

from trueup_reference.config import Config
from trueup_reference.families.decoder import Family, attention, decoder, mlp, qk_norms
from trueup_reference.families.dense import QWEN
from trueup_reference.families.experts import experts, qwen_is_sparse, router
from trueup_reference.parts.core import Decoder
from trueup_reference.parts.experts import Mixture


def _qwen3_moe(config: Config) -> Decoder:
    config.refuse(use_qk_norm=True, layer_types=None, shared_expert_intermediate_size=0)
    slides = config.flag("use_sliding_window") and config.get("sliding_window") is not None
    bias, window = config.flag("attention_bias"), config.count("sliding_window") if slides else None
    mixer = attention(config, bias, bias, window=window, norms=qk_norms(config))
    mixture = Mixture(router(config), experts(config))
    return decoder(config, lambda layer: (mixer, mixture if qwen_is_sparse(config, layer) else mlp(config)))


DEFAULTS = QWEN | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
}
FAMILIES = MappingProxyType({"qwen3_moe": Family(("Qwen3MoeForCausalLM",), _qwen3_moe, DEFAULTS, ("use_qk_norm",))})
