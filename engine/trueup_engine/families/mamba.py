"""The Mamba-2 hybrids. Falcon-H1 runs Mamba beside attention in each layer; a layer of Nemotron-H has one part."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from trueup_engine.families.config import Config
from trueup_engine.families.decoder import LAYER, MOST_LAYERS, WEIGHT_NAMES, read_depth, read_heads, read_model
from trueup_engine.families.experts import expert_names, read_expert, read_grouped_routing
from trueup_engine.families.rotary import read_rope
from trueup_engine.families.scans import ignore, read_scan, require_silu, scan_names
from trueup_engine.parts.attention import SoftmaxAttention
from trueup_engine.parts.experts import Mixture
from trueup_engine.parts.hybrid import SideBySide
from trueup_engine.parts.mlp import GatedMlp, SquaredRelu
from trueup_engine.parts.recurrent import Mamba2
from trueup_engine.spec import LayerSpec, ModelSpec


def _read_dt_limit(config: Config) -> tuple[float, float]:
    key = config.spelling("time_step_limit", "mamba_dt_limit")
    limit = [math.inf if each == {"__float__": "Infinity"} else each for each in config.get(key, list, [0, math.inf])]
    if len(limit) != 2 or any(type(each) not in (int, float) for each in limit) or not 0 <= limit[0] <= limit[1]:
        raise config.invalid(key, "it must be two numbers in order, neither negative")
    return float(limit[0]), float(limit[1])


def _read_factors(config: Config, key: str, count: int) -> tuple[float, ...]:
    factors = config.get(key, list, [1] * count)
    if len(factors) != count or any(type(each) not in (int, float) or not 0 < each < math.inf for each in factors):
        raise config.invalid(key, f"it must be {count} positive numbers")
    return tuple(map(float, factors))


class FalconH1:
    architectures = ("FalconH1ForCausalLM",)

    def read(self, config: Config) -> ModelSpec:
        def factor(name: str) -> float:
            return float(config.positive(f"{name}_multiplier", float, 1.0))

        ignore(config, "mlp_expansion_factor", "num_logits_to_keep")  # neither changes the computation
        if not config.get("mamba_use_mlp", bool, True):
            raise config.invalid("mamba_use_mlp", "layers without an MLP are not implemented")
        require_silu(config, "hidden_act")
        heads, bias = read_heads(config), config.get("attention_bias", bool, False)
        rope, length = read_rope(config, heads[2], config.positive("max_position_embeddings", int, 8192))
        attention = SoftmaxAttention(*heads, rope, qkv_bias=bias, out_bias=bias, key_scale=factor("key"))
        ssm_scales, attention_scales = ((factor(f"{name}_in"), factor(f"{name}_out")) for name in ("ssm", "attention"))
        mixer = SideBySide(self._mamba(config), ssm_scales, attention, attention_scales)
        gate_scale, out_scale = _read_factors(config, "mlp_multipliers", 2)
        width, bias = config.positive("intermediate_size"), config.get("mlp_bias", bool, False)
        layers = [LayerSpec(mixer, GatedMlp(width, "silu", bias, gate_scale=gate_scale, out_scale=out_scale))]
        names = {**WEIGHT_NAMES, **scan_names(LAYER + "mamba"), "final_norm": ("model.final_layernorm",)}
        names["mlp_norm"] = (LAYER + "pre_ff_layernorm",)
        for op in ("gate_up_proj", "down_proj"):
            names[op] = tuple(name.replace(".mlp.", ".feed_forward.") for name in names[op])
        eps, scales = ("rms_norm_eps", 1e-5), {"embedding_scale": factor("embedding"), "logit_scale": factor("lm_head")}
        return read_model(config, layers * read_depth(config), length, names, eps, **scales)

    def _mamba(self, config: Config) -> Mamba2:
        ignore(config, "mamba_chunk_size", "mamba_d_head")  # a kernel's choice, and the width over the heads
        expanded = config.positive("mamba_expand", int, 2) * config.positive("hidden_size")
        inner = config.positive("mamba_d_ssm", int, expanded if "mamba_d_ssm" in config else 1024)
        sizes = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256}
        heads, groups, dk, taps = read_scan(config, **sizes, mamba_d_conv=4)
        if inner % heads:
            raise config.invalid("mamba_n_heads", f"it must divide the mixer's width, {inner}")
        return Mamba2(
            *(heads, groups, dk, inner // heads, taps),
            conv_bias=config.get("mamba_conv_bias", bool, True),
            in_bias=config.get("mamba_proj_bias", bool, False),
            out_bias=config.get("projectors_bias", bool, False),
            norm=config.get("mamba_rms_norm", bool, False),
            gate_first=not config.get("mamba_norm_before_gate", bool, True),
            dt_limit=_read_dt_limit(config),
            multipliers=_read_factors(config, "ssm_multipliers", 5),
        )


_MIXER = "backbone.layers.{layer}.mixer"
_LETTERS: Mapping[str, str] = MappingProxyType(
    {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
)
# Published configs have these, and the authors' code computes nothing from them.
_LEFTOVERS = (
    "chunk_size", "mamba_chunk_size", "num_logits_to_keep", "rescale_prenorm_residual", "norm_eps", "rms_norm_eps",
    "rope_theta", "partial_rotary_factor", "moe_shared_expert_overlap", "use_mamba_kernels",
    "num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern",
)  # fmt: skip


class NemotronH:
    architectures = ("NemotronHForCausalLM",)

    def read(self, config: Config) -> ModelSpec:
        ignore(config, *_LEFTOVERS)
        require_silu(config, "mamba_hidden_act")
        if config.get("mlp_hidden_act", str, "relu2") != "relu2":
            raise config.invalid("mlp_hidden_act", "the only activation implemented for this family is relu2")
        pattern, bias = self._pattern(config), config.get("mlp_bias", bool, False)
        if config.get("attention_bias", bool, False):
            raise config.invalid("attention_bias", "this family's attention has no biases")
        heads = read_heads(config, config.positive("attention_head_dim", int, 128))
        layers = {
            "M": LayerSpec(self._mamba(config), None),
            "*": LayerSpec(SoftmaxAttention(*heads, rope=None), None),
            "-": LayerSpec(None, SquaredRelu(config.positive("intermediate_size", int, 21504), bias)),
        }
        if "E" in pattern:
            ignore(config, "n_shared_experts")  # there is one, of its own width
            shared = SquaredRelu(config.positive("moe_shared_expert_intermediate_size"), bias, "shared_")
            mixture = Mixture(read_grouped_routing(config), read_expert(config, activation="relu2"), shared)
            layers["E"] = LayerSpec(None, mixture)
        else:  # transformers saves its defaults
            ignore(config, *(key for key in config.unread() if "expert" in key or "moe_" in key))
            ignore(config, "norm_topk_prob", "routed_scaling_factor")
        length, eps = config.positive("max_position_embeddings", int, 4096), ("layer_norm_epsilon", 1e-5)
        return read_model(config, map(layers.__getitem__, pattern), length, self._names(), eps, unused=("mtp.",))

    def _pattern(self, config: Config) -> str:
        key = "layers_block_type"
        if kinds := config.get(key, list, None):
            ignore(config, "hybrid_override_pattern")
            pattern = "".join(_LETTERS.get(str(kind), "?") for kind in kinds)
        else:
            pattern = config.get(key := "hybrid_override_pattern", str)
        if not set(pattern) <= set("M*-E") or not 0 < len(pattern) <= MOST_LAYERS:
            known = "Mamba (M), attention (*), MLP (-) or MoE (E)"
            raise config.invalid(key, f"it must name 1 to {MOST_LAYERS} layers, each {known}")
        if config.get("num_hidden_layers", int, len(pattern)) != len(pattern):
            raise config.invalid("num_hidden_layers", f"{key} has {len(pattern)} layers")
        return pattern

    def _mamba(self, config: Config) -> Mamba2:
        sizes = {"mamba_num_heads": 128, config.spelling("n_groups", "mamba_n_groups"): 8, "ssm_state_size": 128}
        heads, groups, dk, taps = read_scan(config, **sizes, **{config.spelling("conv_kernel", "mamba_d_conv"): 4})
        bias = config.get("use_bias", bool, False)
        ignore(config, "mamba_proj_bias")  # use_bias decides, and the tensors are checked
        plain = Mamba2(heads, groups, dk, config.positive("mamba_head_dim", int, 64), taps, in_bias=bias, out_bias=bias)
        conv_bias = config.get(config.spelling("use_conv_bias", "mamba_conv_bias"), bool, True)
        return replace(plain, conv_bias=conv_bias, dt_limit=_read_dt_limit(config))

    def _names(self) -> dict[str, tuple[str, ...]]:
        names = scan_names(_MIXER) | expert_names(_MIXER, projections=("up_proj", "down_proj"))
        del names["shared_gate_up_proj"]
        names |= {op: (f"{_MIXER}.{op}",) for op in ("up_proj", "down_proj", "o_proj")}
        return names | {
            "embedding": ("backbone.embeddings",),
            "attention_norm": ("backbone.layers.{layer}.norm",),
            "mlp_norm": ("backbone.layers.{layer}.norm",),
            "qkv_proj": tuple(f"{_MIXER}.{each}_proj" for each in "qkv"),
            "shared_up_proj": (f"{_MIXER}.shared_experts.up_proj",),
            "final_norm": ("backbone.norm_f",),
            "head": ("lm_head",),
        }


FAMILIES = MappingProxyType({"falcon_h1": FalconH1(), "nemotron_h": NemotronH()})
