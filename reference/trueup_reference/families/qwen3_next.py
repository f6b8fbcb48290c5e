"""Qwen3-Next: the gated delta rule in most layers, gated attention in the others, and a mixture of experts."""

from types import MappingProxyType

from trueup_reference.config import Config
from trueup_reference.families.decoder import Family, attention, decoder, depth, mlp, qk_norms
from trueup_reference.families.experts import experts, qwen_is_sparse, router, shared_mlp
from trueup_reference.families.scans import ONLY_SILU, grouped_heads, kinds_of_layers
from trueup_reference.parts.core import Decoder, Linear, Part
from trueup_reference.parts.experts import Mixture
from trueup_reference.parts.recurrent import Convolution, GatedDeltaNet, GatedNorm


def _delta_net(config: Config) -> GatedDeltaNet:
    config.choice("hidden_act", ONLY_SILU)
    heads, key_heads = grouped_heads(config, "linear_num_value_heads", "linear_num_key_heads")
    hidden, dk, dv = map(config.count, ("hidden_size", "linear_key_head_dim", "linear_value_head_dim"))
    channels = 2 * key_heads * dk + heads * dv
    return GatedDeltaNet(
        module="linear_attn",
        qkvz=Linear("linear_attn.in_proj_qkvz", hidden, channels + heads * dv),
        ba=Linear("linear_attn.in_proj_ba", hidden, 2 * heads),
        conv=Convolution(("linear_attn.conv1d",), channels, config.count("linear_conv_kernel_dim")),
        norm=GatedNorm("linear_attn.norm", (dv,), config.number("rms_norm_eps")),
        out=Linear("linear_attn.out_proj", heads * dv, hidden),
        key_heads=key_heads,
        heads=heads,
        dk=dk,
    )


def _qwen3_next(config: Config) -> Decoder:
    config.refuse(use_sliding_window=False)
    bias, period = config.flag("attention_bias"), config.count("full_attention_interval")
    mixers: dict[str, Part] = {
        "linear_attention": _delta_net(config),
        "full_attention": attention(config, bias, bias, norms=qk_norms(config, offset=1.0), output_gate=True),
    }
    implied = ["linear_attention" if (layer + 1) % period else "full_attention" for layer in range(depth(config))]
    kinds = kinds_of_layers(config, "layer_types", implied, mixers)
    shared = shared_mlp(config, config.count("shared_expert_intermediate_size"), "mlp.shared_expert")
    shared_gate = Linear("mlp.shared_expert_gate", config.count("hidden_size"), 1)
    mixture = Mixture(router(config, renormalise=True), experts(config), shared, shared_gate)
    return decoder(
        config,
        lambda layer: (mixers[kinds[layer]], mixture if qwen_is_sparse(config, layer) else mlp(config)),
        norm_offset=1.0,
        unused=("mtp.",),
    )


DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "intermediate_size": 5632,
    "shared_expert_intermediate_size": 512,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
FAMILIES = MappingProxyType({"qwen3_next": Family(("Qwen3NextForCausalLM",), _qwen3_next, DEFAULTS)})
