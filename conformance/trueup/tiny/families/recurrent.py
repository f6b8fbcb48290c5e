"""The families with recurrent layers."""

from math import sqrt
from types import MappingProxyType

from trueup.tiny.experts import expert, router, separate_experts
from trueup.tiny.families import Family, tiny_config, tiny_rope
from trueup.tiny.families.deepseek import LATENT_SIZES, latent_attention
from trueup.tiny.parts import SHARP, Config, Fill, Tensors, attention, decoder, linear, mlp, norm, under


def _decay(heads: tuple[int, ...], steps: int) -> Tensors:
    """Heads remember from a few tokens to about a hundred, so that a wrong state stays wrong for long."""
    return {"A_log": Fill(heads, 0.8, mean=-1.0), "dt_bias": Fill((steps,), 0.5, mean=-2.0)}


def _conv(name: str, channels: int, taps: int, bias: bool = False) -> Tensors:
    weight = {f"{name}.weight": Fill((channels, 1, taps), 1 / sqrt(taps))}
    return weight | ({f"{name}.bias": Fill((channels,), 0.3)} if bias else {})


def _renamed(tensors: Tensors, *changes: tuple[str, str]) -> Tensors:
    for old, new in changes:
        tensors = {name.replace(old, new): fill for name, fill in tensors.items()}
    return tensors


def _qwen3_next(config: Config) -> Tensors:
    hidden, heads, dv = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * dv
    delta = linear("in_proj_qkvz", channels + heads * dv, hidden, gain=2.0) | linear("in_proj_ba", 2 * heads, hidden)
    delta |= _conv("conv1d", channels, config["linear_conv_kernel_dim"]) | _decay((heads,), heads)
    delta |= norm("norm", dv) | linear("out_proj", hidden, heads * dv)
    bias, queries = config.get("attention_bias", False), config["num_attention_heads"] * config["head_dim"]
    full = attention(config, bias, bias, qk_norm=True) | linear("self_attn.q_proj", 2 * queries, hidden, bias, SHARP)
    mixture = router(config) | separate_experts(config, config["moe_intermediate_size"])
    mixture |= expert(config, "shared_expert", config["shared_expert_intermediate_size"])
    mixture |= linear("shared_expert_gate", 1, hidden)

    def layer(index: int) -> Tensors:
        mixer = under("linear_attn", delta) if (index + 1) % config["full_attention_interval"] else full
        return mixer | (mlp(config) if index in config["mlp_only_layers"] else under("mlp", mixture))

    return {  # but for the gated one, its norms multiply by 1 + weight
        name: Fill(fill.shape, fill.deviation) if "norm" in name and "linear_attn" not in name else fill
        for name, fill in decoder(config, layer).items()
    }


def _kimi_linear(config: Config) -> Tensors:
    hidden, linear_config = config["hidden_size"], config["linear_attn_config"]
    heads, width = linear_config["num_heads"], linear_config["head_dim"]
    delta = linear("b_proj", heads, hidden) | norm("o_norm", width) | linear("o_proj", hidden, heads * width)
    delta |= _decay((1, 1, heads, 1), heads * width)
    for each in "qkv":
        delta |= linear(f"{each}_proj", heads * width, hidden, gain=2.0)
        delta |= _conv(f"{each}_conv1d", heads * width, linear_config["short_conv_kernel_size"])
    for each in "fg":
        delta |= linear(f"{each}_a_proj", width, hidden) | linear(f"{each}_b_proj", heads * width, width)
    mixture = router(config, choice_bias="e_score_correction_bias")
    mixture |= separate_experts(config, config["moe_intermediate_size"], ("w1", "w3", "w2"))
    mixture |= expert(config, "shared_experts", config["num_shared_experts"] * config["moe_intermediate_size"])

    def layer(index: int) -> Tensors:
        mixer = under("self_attn", delta) if index + 1 in linear_config["kda_layers"] else latent_attention(config)
        return mixer | (mlp(config) if index < config["first_k_dense_replace"] else under("block_sparse_moe", mixture))

    return decoder(config, layer)


def _mamba(hidden: int, heads: int, inner: int, keys: int, taps: int, biases: tuple[bool, bool, bool]) -> Tensors:
    tensors = linear("in_proj", 2 * inner + 2 * keys + heads, hidden, biases[0])
    tensors |= _conv("conv1d", inner + 2 * keys, taps, biases[1]) | linear("out_proj", hidden, inner, biases[2])
    return tensors | _decay((heads,), heads) | {"D": Fill((heads,), 0.3, mean=1.0)}


def _falcon_h1(config: Config) -> Tensors:
    inner, keys = config["mamba_d_ssm"], config["mamba_n_groups"] * config["mamba_d_state"]
    biases = config["mamba_proj_bias"], config["mamba_conv_bias"], config["projectors_bias"]
    mamba = _mamba(config["hidden_size"], config["mamba_n_heads"], inner, keys, config["mamba_d_conv"], biases)
    mamba |= norm("norm", inner) if config["mamba_rms_norm"] else {}
    bias = config.get("attention_bias", False)
    layer = under("mamba", mamba) | attention(config, bias, bias) | mlp(config, config.get("mlp_bias", False))
    names = (".mlp.", ".feed_forward."), ("post_attention_", "pre_ff_"), ("model.norm", "model.final_layernorm")
    return _renamed(decoder(config, layer), *names)


def _nemotron_h(config: Config) -> Tensors:
    hidden, heads, ungated = config["hidden_size"], config["mamba_num_heads"], ("up_proj", "down_proj")
    inner, keys = heads * config["mamba_head_dim"], config["n_groups"] * config["ssm_state_size"]
    biases = config["use_bias"], config["use_conv_bias"], config["use_bias"]
    mixture = router(config, choice_bias="e_score_correction_bias")
    mixture |= separate_experts(config, config["moe_intermediate_size"], ungated)
    mixture |= expert(config, "shared_experts", config["moe_shared_expert_intermediate_size"], ungated)
    parts = {
        "M": under("mixer", _mamba(hidden, heads, inner, keys, config["conv_kernel"], biases) | norm("norm", inner)),
        "*": _renamed(attention(config, False, False), ("self_attn", "mixer")),
        "-": expert(config, "mixer", config["intermediate_size"], ungated),
        "E": under("mixer", mixture),
    }
    tensors = decoder({**config, "num_hidden_layers": 0}, {})
    for index, letter in enumerate(config["hybrid_override_pattern"]):
        tensors |= under(f"backbone.layers.{index}", parts[letter] | norm("norm", hidden))
    return _renamed(tensors, ("model.embed_tokens", "backbone.embeddings"), ("model.norm", "backbone.norm_f"))


_QWEN3_NEXT = tiny_config(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    full_attention_interval=2,
    head_dim=64,
    rope_parameters=tiny_rope("default", partial_rotary_factor=0.25),
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    linear_key_head_dim=64,
    linear_value_head_dim=32,
    linear_conv_kernel_dim=4,
    mlp_only_layers=[1],
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    shared_expert_intermediate_size=96,
    norm_topk_prob=True,
)
_KIMI_LINEAR = tiny_config(
    "kimi_linear",
    "KimiLinearForCausalLM",
    **LATENT_SIZES,
    q_lora_rank=None,
    pad_token_id=None,
    linear_attn_config={
        "num_heads": 4,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
        "kda_layers": [1],
        "full_attn_layers": [2],
    },
    first_k_dense_replace=1,
    num_experts=8,
    num_experts_per_token=2,
    num_shared_experts=1,
    moe_intermediate_size=64,
    moe_renormalize=True,
    routed_scaling_factor=1.5,
)
_FALCON_H1 = tiny_config(
    "falcon_h1",
    "FalconH1ForCausalLM",
    head_dim=32,
    rope_parameters=tiny_rope("default"),
    mamba_d_ssm=128,
    mamba_n_heads=4,
    mamba_d_head=32,
    mamba_n_groups=2,
    mamba_d_state=64,
    mamba_d_conv=4,
    mamba_conv_bias=True,
    mamba_proj_bias=False,
    projectors_bias=False,
    mamba_rms_norm=True,
    mamba_norm_before_gate=False,
    embedding_multiplier=1.5,
    lm_head_multiplier=0.75,
    key_multiplier=0.7,
    attention_in_multiplier=1.1,
    attention_out_multiplier=0.9,
    ssm_in_multiplier=1.25,
    ssm_out_multiplier=0.85,
    ssm_multipliers=[0.7, 1.3, 0.9, 1.2, 0.8],
    mlp_multipliers=[0.8, 1.2],
)
_NEMOTRON_H = tiny_config(
    "nemotron_h",
    "NemotronHForCausalLM",
    hybrid_override_pattern="M-*ME",
    layer_norm_epsilon=0.01,
    head_dim=32,
    mamba_num_heads=8,
    mamba_head_dim=32,
    n_groups=4,
    ssm_state_size=32,
    conv_kernel=4,
    use_conv_bias=True,
    use_bias=False,
    n_routed_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    moe_shared_expert_intermediate_size=96,
    routed_scaling_factor=1.5,
)
_NOT_NEMOTRONS = ("num_hidden_layers", "hidden_act", "rms_norm_eps")
FAMILIES = MappingProxyType(
    {
        "qwen3_next": Family(_QWEN3_NEXT, _qwen3_next),
        "kimi_linear": Family(_KIMI_LINEAR, _kimi_linear),
        "falcon_h1": Family(_FALCON_H1, _falcon_h1),
        "nemotron_h": Family({key: _NEMOTRON_H[key] for key in _NEMOTRON_H if key not in _NOT_NEMOTRONS}, _nemotron_h),
    }
)
