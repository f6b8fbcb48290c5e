"""The Mamba-2 hybrids: Falcon-H1 (Zuo et al., 2025) and Nemotron-H (NVIDIA, 2025)."""

import math
from dataclasses import replace
from types import MappingProxyType

from trueup_reference.config import Config
from trueup_reference.families.decoder import MOST_LAYERS, Family, attention, decoder, mlp
from trueup_reference.families.experts import experts, grouped_router, spelling
from trueup_reference.families.scans import ONLY_SILU, grouped_heads
from trueup_reference.parts.core import Decoder, Linear, Part, Residual, RMSNorm
from trueup_reference.parts.experts import Mixture
from trueup_reference.parts.recurrent import Convolution, GatedNorm, Mamba2, SideBySide, SquaredReluMLP


def _numbers(config: Config, key: str, default: list[float]) -> tuple[float, ...]:
    """transformers 5 writes infinity as an object."""
    given = config.get(key, default)
    config.require(key, isinstance(given, list) and len(given) == len(default), f"a list of {len(default)}")
    numbers = [math.inf if each == {"__float__": "Infinity"} else each for each in given]
    config.require(key, all(type(each) in (int, float) and each >= 0 for each in numbers), "numbers of at least 0")
    return tuple(map(float, numbers))


def _mamba(
    config: Config, module: str, grouped: tuple[int, int], sizes: tuple[int, int, int], biases: tuple[bool, ...]
) -> Mamba2:
    """`sizes` are its width, its state's and its taps. `biases` are of its input, its convolution and its output."""
    hidden, (heads, groups), (inner, state, taps) = config.count("hidden_size"), grouped, sizes
    key = spelling(config, "time_step_limit", "mamba_dt_limit")
    least, most = _numbers(config, key, [0, math.inf])
    config.require(key, least <= most, "two numbers in order")
    channels = inner + 2 * groups * state
    return Mamba2(
        module,
        project=Linear(f"{module}.in_proj", hidden, inner + channels + heads, biases[0]),
        conv=Convolution((f"{module}.conv1d",), channels, taps, biases[1]),
        norm=None,
        out=Linear(f"{module}.out_proj", inner, hidden, biases[2]),
        heads=heads,
        groups=groups,
        dt_limit=(least, most),
    )


def _falcon_mamba(config: Config) -> Mamba2:
    heads, groups = grouped_heads(config, "mamba_n_heads", "mamba_n_groups")
    inner = config.count("mamba_d_ssm", config.count("mamba_expand") * config.count("hidden_size"))
    config.require("mamba_n_heads", inner % heads == 0, f"a divisor of the mixer's width, {inner}")
    sizes = inner, config.count("mamba_d_state"), config.count("mamba_d_conv")
    biases = config.flag("mamba_proj_bias"), config.flag("mamba_conv_bias", True), config.flag("projectors_bias")
    gate_first = not config.flag("mamba_norm_before_gate", True)
    norm = GatedNorm("mamba.norm", (groups, inner // groups), config.number("rms_norm_eps"), gate_first=gate_first)
    return replace(
        _mamba(config, "mamba", (heads, groups), sizes, biases),
        norm=norm if config.flag("mamba_rms_norm") else None,
        multipliers=_numbers(config, "ssm_multipliers", [1] * 5),
    )


def _falcon_h1(config: Config) -> Decoder:
    def factor(name: str) -> float:
        return config.number(f"{name}_multiplier", 1)

    config.refuse(mamba_use_mlp=True, attn_layer_indices=None)
    config.choice("hidden_act", ONLY_SILU)
    bias = config.flag("attention_bias")
    mixer = SideBySide(
        _falcon_mamba(config),
        (factor("ssm_in"), factor("ssm_out")),
        attention(config, bias, bias, key_scale=factor("key")),
        (factor("attention_in"), factor("attention_out")),
    )
    gate, out = _numbers(config, "mlp_multipliers", [1, 1])
    feed_forward = mlp(config, config.flag("mlp_bias"), "feed_forward", gate_scale=gate, out_scale=out)
    return decoder(
        config,
        lambda _: (mixer, feed_forward),
        norms=("input_layernorm", "pre_ff_layernorm", "model.final_layernorm"),
        embedding_scale=factor("embedding"),
        logit_scale=factor("lm_head"),
    )


def _pattern(config: Config) -> str:
    """A letter for each layer."""
    letters = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    given = config.get(key)
    pattern = "".join(letters.get(str(kind), "?") for kind in given) if isinstance(given, list) else str(given)
    known = set(pattern) <= set("M*-E") and 0 < len(pattern) <= MOST_LAYERS
    config.require(key, known, f"1 to {MOST_LAYERS} layers, each Mamba (M), attention (*), MLP (-) or MoE (E)")
    same = config.count("num_hidden_layers", len(pattern)) == len(pattern)
    config.require("num_hidden_layers", same, f"the {len(pattern)} layers of {key}")
    return pattern


def _nemotron_mamba(config: Config) -> Mamba2:
    config.choice("mamba_hidden_act", ONLY_SILU, "silu")
    groups_key, taps_key = (
        spelling(config, "n_groups", "mamba_n_groups"),
        spelling(config, "conv_kernel", "mamba_d_conv"),
    )
    heads, groups = grouped_heads(Config({groups_key: 8, **config.values}), "mamba_num_heads", groups_key)
    inner, bias = heads * config.count("mamba_head_dim"), config.flag("use_bias")
    sizes = inner, config.count("ssm_state_size"), config.count(taps_key, 4)
    biases = bias, config.flag(spelling(config, "use_conv_bias", "mamba_conv_bias"), True), bias
    norm = GatedNorm("mixer.norm", (groups, inner // groups), config.number("layer_norm_epsilon"), gate_first=True)
    return replace(_mamba(config, "mixer", (heads, groups), sizes, biases), norm=norm)


def _nemotron_h(config: Config) -> Decoder:
    config.refuse(mlp_hidden_act="relu2", attention_bias=False, sliding_window=None, residual_in_fp32=False)
    config.refuse(moe_latent_size=None)
    hidden, eps, bias = config.count("hidden_size"), config.number("layer_norm_epsilon"), config.flag("mlp_bias")
    pattern, head_dim = _pattern(config), config.count("head_dim", config.count("attention_head_dim", 128))

    def squared_relu(module: str, width: int, prefix: str = "") -> Part:
        up, down = Linear(f"{module}.up_proj", hidden, width, bias), Linear(f"{module}.down_proj", width, hidden, bias)
        return SquaredReluMLP(up, down, prefix)

    parts: dict[str, Part] = {
        "M": _nemotron_mamba(config),
        "*": attention(Config({**config.values, "head_dim": head_dim}), False, False, "mixer", rotary=None),
        "-": squared_relu("mixer", config.count("intermediate_size")),
    }
    if "E" in pattern:
        parts["E"] = Mixture(
            grouped_router(config, "mixer.gate"),
            experts(config, "mixer.experts", activation="relu2", projections=("up_proj", "down_proj")),
            squared_relu("mixer.shared_experts", config.count("moe_shared_expert_intermediate_size"), "shared_"),
        )
    norm = RMSNorm("norm", hidden, eps)
    return Decoder(
        config.count("vocab_size"),
        hidden,
        tuple(
            (Residual("attention_residual" if each in "M*" else "mlp_residual", norm, parts[each]),) for each in pattern
        ),
        RMSNorm("backbone.norm_f", hidden, eps),
        tied=config.flag("tie_word_embeddings"),
        embedding="backbone.embeddings",
        layer_prefix="backbone.layers.{}.",
        unused=("mtp.",),
    )


FALCON = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "mamba_d_ssm": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
NEMOTRON = {
    "layer_norm_epsilon": 1e-5,
    "intermediate_size": 21504,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
}
FAMILIES = MappingProxyType(
    {
        "falcon_h1": Family(("FalconH1ForCausalLM",), _falcon_h1, FALCON, reads=("embedding_multiplier",)),
        "nemotron_h": Family(("NemotronHForCausalLM",), _nemotron_h, NEMOTRON),
    }
)
