"""DeepSeek V2, V3 and V3.2."""

from dataclasses import replace
from types import MappingProxyType

from trueup_reference.config import Config
from trueup_reference.families.decoder import MOST_LAYERS, Family, decoder, depth, mlp
from trueup_reference.families.dense import LLAMA
from trueup_reference.families.experts import experts, grouped_router, shared_mlp
from trueup_reference.parts.core import Decoder, Linear, RMSNorm
from trueup_reference.parts.experts import Mixture, Router
from trueup_reference.parts.latent import LatentAttention
from trueup_reference.parts.layer_norm import LayerNorm
from trueup_reference.parts.sparse import Indexer
from trueup_reference.rotary import Rotary, read_latent_rotary

EPS = 1e-6  # of the norms within attention, which the authors' code does not take from the config


def latent_attention(config: Config, rotary: Rotary | None = None, sharpening: float = 1.0) -> LatentAttention:
    hidden, heads, rank = (config.count(key) for key in ("hidden_size", "num_attention_heads", "kv_lora_rank"))
    nope, rope, dv = (config.count(f"{each}_head_dim") for each in ("qk_nope", "qk_rope", "v"))
    config.require("num_key_value_heads", config.count("num_key_value_heads", heads) == heads, "one for each head")
    bias, q_down, q_up = config.flag("attention_bias"), None, Linear("self_attn.q_proj", hidden, heads * (nope + rope))
    if config.get("q_lora_rank") is not None:
        q_rank = config.count("q_lora_rank")
        q_down = Linear("self_attn.q_a_proj", hidden, q_rank, bias), RMSNorm("self_attn.q_a_layernorm", q_rank, EPS)
        q_up = Linear("self_attn.q_b_proj", q_rank, q_up.outputs)
    return LatentAttention(
        q_down,
        q_up,
        kv_down=Linear("self_attn.kv_a_proj_with_mqa", hidden, rank + rope, bias),
        kv_norm=RMSNorm("self_attn.kv_a_layernorm", rank, EPS),
        kv_up=Linear("self_attn.kv_b_proj", rank, heads * (nope + dv)),
        out=Linear("self_attn.o_proj", heads * dv, hidden, bias),
        heads=heads,
        rotary=rotary,
        scale=sharpening * (nope + rope) ** -0.5,
    )


def _indexer(config: Config, rotary: Rotary) -> Indexer:
    hidden, heads, width = (config.count(key) for key in ("hidden_size", "index_n_heads", "index_head_dim"))
    config.require("index_head_dim", width >= 2 * len(rotary.inv_freq), "at least qk_rope_head_dim")
    return Indexer(
        q=Linear("self_attn.indexer.wq_b", config.count("q_lora_rank"), heads * width),
        k=Linear("self_attn.indexer.wk", hidden, width),
        k_norm=LayerNorm("self_attn.indexer.k_norm", width, EPS),
        weights=Linear("self_attn.indexer.weights_proj", hidden, heads),
        rotary=rotary,  # in halves, unlike the attention's
        top_k=config.count("index_topk"),
    )


def _has_experts(config: Config, layer: int) -> bool:
    if (kinds := config.get("mlp_layer_types")) is None:
        return (
            layer >= config.count("first_k_dense_replace", least=0) and layer % config.count("moe_layer_freq", 1) == 0
        )
    known = isinstance(kinds, list) and len(kinds) == depth(config) and kinds[layer] in ("dense", "sparse")
    config.require("mlp_layer_types", known, "dense or sparse for each layer")
    return kinds[layer] == "sparse"


def _deepseek(config: Config, router: Router, indexed: bool = False) -> Decoder:
    config.refuse(mlp_bias=False, partial_rotary_factor=1, indexer_rope_interleave=False, use_mla=True)
    config.refuse(layer_types=["indexed_attention" if indexed else "full_attention"] * depth(config))
    rotary, sharpening = read_latent_rotary(config, config.count("qk_rope_head_dim"))
    mixer = latent_attention(config, replace(rotary, interleaved=config.flag("rope_interleave", True)), sharpening)
    if indexed:
        mixer = replace(mixer, indexer=_indexer(config, rotary))
    shared = config.count("n_shared_experts", 0, least=0) * config.count("moe_intermediate_size")
    mixture = Mixture(router, experts(config), shared_mlp(config, shared))
    drafts = config.count("num_nextn_predict_layers", config.count("num_mtp_layers", 0, least=0), least=0)
    unused = tuple(f"model.layers.{depth(config) + index}." for index in range(min(drafts, MOST_LAYERS)))
    return decoder(
        config, lambda layer: (mixer, mixture if _has_experts(config, layer) else mlp(config)), unused=unused
    )


def _v2(config: Config) -> Decoder:
    """Its authors scale the routing weights only if they do not renormalise them."""
    router = grouped_router(config, scoring="softmax", method="greedy", renormalise=False)
    renormalise = router.renormalise and router.top_k > 1
    return _deepseek(config, replace(router, renormalise=renormalise, scale=1.0 if renormalise else router.scale))


def _v3(config: Config) -> Decoder:
    router = grouped_router(config, scale=2.5, groups=(8, 4))
    return _deepseek(config, router, indexed=config.get("model_type") == "deepseek_v32")


LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
V2 = LLAMA | LATENT | {"vocab_size": 102400, "first_k_dense_replace": 0, "n_shared_experts": 2}
V3 = V2 | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "num_mtp_layers": 1,
}
V32 = V3 | {"max_position_embeddings": 163840, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
FAMILIES = MappingProxyType(
    {
        "deepseek_v2": Family(("DeepseekV2ForCausalLM",), _v2, V2),
        "deepseek_v3": Family(("DeepseekV3ForCausalLM",), _v3, V3),
        "kimi_k2": Family(("DeepseekV3ForCausalLM",), _v3, V3),
        "deepseek_v32": Family(("DeepseekV32ForCausalLM",), _v3, V32),
    }
)
