"""Llama, Qwen2 and Qwen3: pre-norm decoders with grouped-query attention and a gated MLP."""

from dataclasses import dataclass, replace
from types import MappingProxyType

from trueup_engine.families.config import Config
from trueup_engine.families.rotary import read_rope
from trueup_engine.spec import GatedMlp, LayerSpec, ModelSpec, SoftmaxAttention

_MOST_LAYERS = 4096
_MOST_HEAD_DIM = 65536
_ACTIVATIONS = MappingProxyType(
    {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
)
_LAYER = "model.layers.{layer}."
_WEIGHT_NAMES = MappingProxyType(
    {
        "embedding": ("model.embed_tokens",),
        "attention_norm": (_LAYER + "input_layernorm",),
        "qkv_proj": tuple(f"{_LAYER}self_attn.{part}_proj" for part in "qkv"),
        "q_norm": (_LAYER + "self_attn.q_norm",),
        "k_norm": (_LAYER + "self_attn.k_norm",),
        "o_proj": (_LAYER + "self_attn.o_proj",),
        "mlp_norm": (_LAYER + "post_attention_layernorm",),
        "gate_up_proj": (_LAYER + "mlp.gate_proj", _LAYER + "mlp.up_proj"),
        "down_proj": (_LAYER + "mlp.down_proj",),
        "final_norm": ("model.norm",),
        "head": ("lm_head",),
    }
)


@dataclass(frozen=True)
class DenseFamily:
    """A bias is fixed by the family (a bool) or follows a config key. The numbers are transformers' defaults."""

    architecture: str
    context_length: int
    qkv_bias: bool | str
    out_bias: bool | str
    mlp_bias: bool | str = False
    qk_norm: bool = False
    windows: bool = False
    head_dim: int | None = None

    def read(self, config: Config) -> ModelSpec:
        def switch(setting: bool | str) -> bool:
            return setting if isinstance(setting, bool) else config.get(setting, bool, False)

        hidden, q_heads = config.positive("hidden_size"), config.positive("num_attention_heads")
        kv_heads = config.positive("num_key_value_heads", int, q_heads)
        if q_heads % kv_heads:
            raise config.invalid("num_key_value_heads", f"it must divide num_attention_heads, {q_heads}")
        if not config.get("is_causal", bool, True):
            raise config.invalid("is_causal", "bidirectional attention is not implemented")
        activation = config.get("hidden_act", str, "silu")
        if activation not in _ACTIVATIONS:
            raise config.invalid("hidden_act", f"the activations implemented are {', '.join(_ACTIVATIONS)}")
        head_dim = config.positive("head_dim", int, self.head_dim or hidden // q_heads, most=_MOST_HEAD_DIM)
        rope, length = read_rope(config, head_dim, config.positive("max_position_embeddings", int, self.context_length))
        attention = SoftmaxAttention(
            q_heads,
            kv_heads,
            head_dim,
            rope,
            qk_norm=self.qk_norm,
            qkv_bias=switch(self.qkv_bias),
            out_bias=switch(self.out_bias),
        )
        mlp = GatedMlp(config.positive("intermediate_size"), _ACTIVATIONS[activation], switch(self.mlp_bias))
        return ModelSpec(
            family=config.get("model_type", str),
            vocab_size=config.positive("vocab_size"),
            hidden_size=hidden,
            context_length=length,
            norm_eps=float(config.positive("rms_norm_eps", float)) if "rms_norm_eps" in config else 1e-6,
            tied_head=config.get("tie_word_embeddings", bool, False),
            layers=tuple(LayerSpec(replace(attention, window=window), mlp) for window in self._windows(config)),
            weight_names=_WEIGHT_NAMES,
        )

    def _windows(self, config: Config) -> list[int | None]:
        count = config.positive("num_hidden_layers", most=_MOST_LAYERS)
        window, first = None, 0
        if self.windows:
            config.get("sliding_window", int, None)  # without use_sliding_window it is only a leftover
            first = config.get("max_window_layers", int, 28)
            if config.get("use_sliding_window", bool, False):
                window = config.positive("sliding_window", int, None if "sliding_window" in config else 4096)
        implied = ["sliding_attention" if window and layer >= first else "full_attention" for layer in range(count)]
        kinds = config.get("layer_types", list, implied)
        if len(kinds) != count:
            raise config.invalid("layer_types", f"it must have one entry for each of the {count} layers")
        if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            raise config.invalid("layer_types", "the kinds implemented are full_attention and sliding_attention")
        if window is None and "sliding_attention" in kinds:
            raise config.invalid("layer_types", "sliding layers need Qwen's use_sliding_window and sliding_window")
        return [window if kind == "sliding_attention" else None for kind in kinds]


DENSE_FAMILIES = MappingProxyType(
    {
        "llama": DenseFamily("LlamaForCausalLM", 2048, "attention_bias", "attention_bias", mlp_bias="mlp_bias"),
        "qwen2": DenseFamily("Qwen2ForCausalLM", 32768, qkv_bias=True, out_bias=False, windows=True),
        "qwen3": DenseFamily(
            "Qwen3ForCausalLM", 32768, "attention_bias", "attention_bias", qk_norm=True, windows=True, head_dim=128
        ),
    }
)
