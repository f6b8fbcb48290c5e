"""GLM-4-MoE, and Bailing MoE (Ling), whose second version is the same arithmetic under other names."""

from dataclasses import replace
from types import MappingProxyType

from trueup_reference.config import Config
from trueup_reference.families.decoder import Family, attention, decoder, depth, head_dim, mlp, norm, qk_norms
from trueup_reference.families.experts import experts, grouped_router, router, shared_mlp, spelling
from trueup_reference.parts.attention import Attention
from trueup_reference.parts.core import Decoder, Linear
from trueup_reference.parts.experts import Mixture, Router
from trueup_reference.rotary import read_rotary

BAILING_V1, BAILING_V2 = "BailingMoeForCausalLM", "BailingMoeV2ForCausalLM"


def _decoder(config: Config, mixer: Attention, routing: Router, shared: int, dense: int, drafts: int) -> Decoder:
    """`shared` experts are one wider MLP. The first layers are dense, and draft layers follow the last."""
    config.refuse(use_sliding_window=False)
    mixture = Mixture(routing, experts(config), shared_mlp(config, shared * config.count("moe_intermediate_size")))
    config.require("num_nextn_predict_layers", drafts <= depth(config), "no more draft layers than layers")
    unused = tuple(f"model.layers.{depth(config) + index}." for index in range(drafts))
    return decoder(config, lambda layer: (mixer, mlp(config) if layer < dense else mixture), unused=unused)


def _glm(config: Config) -> Decoder:
    norms = qk_norms(config) if config.flag("use_qk_norm") else ()
    mixer = attention(config, config.flag("attention_bias"), False, norms=norms)
    shared, dense = (config.count(key, 1, least=0) for key in ("n_shared_experts", "first_k_dense_replace"))
    drafts = config.count(spelling(config, "num_nextn_predict_layers", "num_mtp_layers"), 1, least=0)
    return _decoder(config, mixer, grouped_router(config), shared, dense, drafts)


def _bailing_attention(config: Config, second: bool) -> Attention:
    width = head_dim(config)
    turned = config.count("rotary_dim", width // 2 if second else width)
    rotary = read_rotary(Config({"partial_rotary_factor": turned / width, **config.values}), width)
    if not second or config.get("rotary_dim"):
        config.require("partial_rotary_factor", 2 * len(rotary.inv_freq) == turned, f"{turned} channels to turn")
    names = ("query", "key") if config.flag("use_qk_norm", second) else ()
    norms = tuple(norm(config, f"attention.{name}_layernorm", width) for name in names)
    apart = attention(config, False, config.flag("use_bias"), rotary=rotary, norms=norms)
    outputs = sum(each.outputs for each in apart.qkv)
    fused = Linear("attention.query_key_value", config.count("hidden_size"), outputs, config.flag("use_qkv_bias"))
    return replace(apart, qkv=(fused,), out=replace(apart.out, name="attention.dense"))


def _bailing(config: Config) -> Decoder:
    config.require("architectures", bool(config.get("architectures")), f"{BAILING_V1} or {BAILING_V2}")
    config.refuse(norm_head=False, norm_softmax=False, use_rmsnorm=True)
    config.refuse(moe_shared_expert_intermediate_size=config.count("moe_intermediate_size"))
    config.require("rope_theta", bool(config.get("rope_theta") or config.get("rope_parameters")), "RoPE's base")
    if second := config.get("architectures") == [BAILING_V2]:
        config.refuse(score_function="sigmoid", norm_topk_prob=True)  # the authors' code has no other
        routing = grouped_router(
            config,
            scale=config.number("routed_scaling_factor"),
            groups=(config.count("n_group"), config.count("topk_group")),
            choice_bias="expert_bias",
        )
        routing = routing if config.flag("moe_router_enable_expert_bias", True) else replace(routing, choice_bias=None)
    else:
        config.refuse(use_qk_norm=False, rope_scaling=None, score_function="softmax", routed_scaling_factor=1)
        routing = router(config, renormalise=True)
    routing = replace(routing, renormalise=routing.renormalise and routing.top_k > 1)
    counts = ("num_shared_experts", "first_k_dense_replace", "num_nextn_predict_layers")
    built = _decoder(config, _bailing_attention(config, second), routing, *(config.count(key, 0, 0) for key in counts))
    return replace(built, embedding="model.word_embeddings")


GLM = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
}
BAILING = {"hidden_act": "silu"}  # its config classes differ in their defaults, so the rest must be stated
FAMILIES = MappingProxyType(
    {
        "glm4_moe": Family(("Glm4MoeForCausalLM",), _glm, GLM, reads=("use_qk_norm",)),
        "bailing_moe": Family((BAILING_V1, BAILING_V2), _bailing, BAILING, reads=("use_qk_norm",)),
    }
)
