"""DeepSeek V2, V3 and V3.2: latent attention, and experts in all but the first layers."""

from dataclasses import dataclass, replace
from types import MappingProxyType

from trueup_engine.families.config import Config
from trueup_engine.families.decoder import (
    LAYER,
    MOST_HEAD_DIM,
    MOST_LAYERS,
    WEIGHT_NAMES,
    read_activation,
    read_depth,
    read_layer_types,
    read_model,
)
from trueup_engine.families.experts import expert_names, read_expert, read_grouped_routing, shared_mlp
from trueup_engine.families.rotary import read_latent_rope
from trueup_engine.parts.experts import Mixture, Routing
from trueup_engine.parts.indexer import IndexerSpec
from trueup_engine.parts.latent import LatentAttention
from trueup_engine.parts.mlp import GatedMlp
from trueup_engine.spec import LayerSpec, ModelSpec, Rope

MOST_CHOSEN_KEYS = 1 << 20


def read_latent(config: Config, q_rank: int | None = 1536) -> LatentAttention:
    """Without RoPE. `q_rank` stands if the config has no such key; a null there means none."""
    heads = config.positive("num_attention_heads")
    if config.positive("num_key_value_heads", int, heads) != heads:
        raise config.invalid("num_key_value_heads", f"latent attention expands keys for all {heads} heads")
    defaults = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    rank, nope, rope, dv = (config.positive(key, int, default, MOST_HEAD_DIM) for key, default in defaults.items())
    for derived in ("head_dim", "qk_head_dim"):  # transformers saves these, and overwrites them on loading
        config.get(derived, int, None)
    q_rank = config.positive("q_lora_rank", int, None if "q_lora_rank" in config else q_rank)
    bias = config.get("attention_bias", bool, False)
    return LatentAttention(heads, q_rank, rank, nope, rope, dv, None, (nope + rope) ** -0.5, bias)


def latent_names(spec: LatentAttention) -> dict[str, tuple[str, ...]]:
    """To be joined to a family's other weight names."""
    modules = {
        "latent_proj": "q_a_proj kv_a_proj_with_mqa" if spec.q_rank else "kv_a_proj_with_mqa",
        "q_latent_norm": "q_a_layernorm",
        "q_proj": "q_b_proj" if spec.q_rank else "q_proj",
        "latent_norm": "kv_a_layernorm",
        "kv_up_proj": "kv_b_proj",
        "index_q_proj": "indexer.wq_b",
        "index_k_proj": "indexer.wk",
        "index_k_norm": "indexer.k_norm",
        "index_weights_proj": "indexer.weights_proj",
    }
    return {op: tuple(f"{LAYER}self_attn.{name}" for name in names.split()) for op, names in modules.items()}


def _count(config: Config, key: str, default: int, most: int = MOST_LAYERS) -> int:
    if not 0 <= (count := config.get(key, int, default)) <= most:
        raise config.invalid(key, f"it must be from 0 to {most}")
    return count


def _read_indexer(config: Config, attention: LatentAttention, rope: Rope) -> IndexerSpec:
    if not attention.q_rank:
        raise config.invalid("q_lora_rank", "the indexer reads the compressed queries")
    width = config.positive("index_head_dim", int, 128, MOST_HEAD_DIM)
    if width < attention.rope_dim or width % 2:
        raise config.invalid("index_head_dim", f"it must be even, and at least qk_rope_head_dim, {attention.rope_dim}")
    top_k = config.positive("index_topk", int, 2048, MOST_CHOSEN_KEYS)
    return IndexerSpec(config.positive("index_n_heads", int, 64), width, top_k, rope)


@dataclass(frozen=True)
class DeepSeek:
    """The numbers are transformers' defaults."""

    architectures: tuple[str, ...]
    context_length: int
    dense_layers: int = 3
    shared_experts: int = 1
    draft_layers: int = 1
    indexed: bool = False

    def read(self, config: Config) -> ModelSpec:
        count, (attention, length) = read_depth(config), self._attention(config)
        kind = "indexed_attention" if self.indexed else "full_attention"
        read_layer_types(config, [kind] * count, [kind])
        first, step = (
            _count(config, "first_k_dense_replace", self.dense_layers),
            config.positive("moe_layer_freq", int, 1),
        )
        implied = ["sparse" if layer >= first and layer % step == 0 else "dense" for layer in range(count)]
        kinds = read_layer_types(config, implied, ("dense", "sparse"), "mlp_layer_types")

        expert = read_expert(config)
        shared = _count(config, "n_shared_experts", 0 if "n_shared_experts" in config else self.shared_experts)
        mixture = Mixture(self.routing(config), expert, shared_mlp(config, shared * expert.width))
        dense = GatedMlp(config.positive("intermediate_size"), read_activation(config))
        layers = (LayerSpec(attention, mixture if kind == "sparse" else dense) for kind in kinds)
        drafts = _count(config, "num_nextn_predict_layers", _count(config, "num_mtp_layers", self.draft_layers))
        unused = tuple(LAYER.format(layer=count + index) for index in range(drafts))
        names = {op: modules for op, modules in WEIGHT_NAMES.items() if op != "qkv_proj"}
        return read_model(config, layers, length, names | latent_names(attention) | expert_names(), unused=unused)

    def routing(self, config: Config) -> Routing:
        return read_grouped_routing(config, scale=2.5, groups=(8, 4))

    def _attention(self, config: Config) -> tuple[LatentAttention, int]:
        plain, trained = read_latent(config), config.positive("max_position_embeddings", int, self.context_length)
        rope, length, gain = read_latent_rope(config, plain.rope_dim, trained)
        if not config.get("use_mla", bool, True):
            raise config.invalid("use_mla", "this family always has latent attention")
        indexer = _read_indexer(config, plain, rope) if self.indexed else None
        rope = replace(rope, interleaved=config.get("rope_interleave", bool, True))
        return replace(plain, rope=rope, scale=plain.scale * gain, indexer=indexer), length


class DeepSeekV2(DeepSeek):
    def routing(self, config: Config) -> Routing:
        """Its weights are either renormalised or scaled."""
        routing = read_grouped_routing(config, "softmax", "greedy", renormalise=False)
        if routing.renormalise and routing.top_k > 1:
            return replace(routing, scale=1.0)
        return replace(routing, renormalise=False)


FAMILIES = MappingProxyType(
    {
        "deepseek_v2": DeepSeekV2(("DeepseekV2ForCausalLM",), 2048, dense_layers=0, shared_experts=2, draft_layers=0),
        "deepseek_v3": DeepSeek(("DeepseekV3ForCausalLM",), 4096),
        "kimi_k2": DeepSeek(("DeepseekV3ForCausalLM",), 4096),
        "deepseek_v32": DeepSeek(("DeepseekV32ForCausalLM",), 163840, indexed=True),
    }
)
