"""Llama, Qwen2 and Qwen3: pre-norm decoders with grouped-query attention and a gated MLP."""

from dataclasses import dataclass, replace
from types import MappingProxyType

from trueup_engine.families.config import Config
from trueup_engine.families.decoder import read_activation, read_depth, read_heads, read_layer_types, read_model
from trueup_engine.families.rotary import read_rope
from trueup_engine.parts.attention import SoftmaxAttention
from trueup_engine.parts.mlp import GatedMlp
from trueup_engine.spec import LayerSpec, ModelSpec


@dataclass(frozen=True)
class DenseFamily:
    """A bias is fixed by the family (a bool) or follows a config key. The numbers are transformers' defaults."""

    architectures: tuple[str, ...]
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

        heads, activation = read_heads(config, self.head_dim), read_activation(config)
        rope, length = read_rope(config, heads[2], config.positive("max_position_embeddings", int, self.context_length))
        attention = SoftmaxAttention(
            *heads, rope, qk_norm=self.qk_norm, qkv_bias=switch(self.qkv_bias), out_bias=switch(self.out_bias)
        )
        mlp = GatedMlp(config.positive("intermediate_size"), activation, switch(self.mlp_bias))
        layers = (LayerSpec(replace(attention, window=window), mlp) for window in self._windows(config))
        return read_model(config, layers, length)

    def _windows(self, config: Config) -> list[int | None]:
        count = read_depth(config)
        window, first = None, 0
        if self.windows:
            config.get("sliding_window", int, None)  # without use_sliding_window it is only a leftover
            first = config.get("max_window_layers", int, 28)
            if config.get("use_sliding_window", bool, False):
                window = config.positive("sliding_window", int, None if "sliding_window" in config else 4096)
        implied = ["sliding_attention" if window and layer >= first else "full_attention" for layer in range(count)]
        kinds = read_layer_types(config, implied, ("full_attention", "sliding_attention"))
        if window is None and "sliding_attention" in kinds:
            raise config.invalid("layer_types", "sliding layers need Qwen's use_sliding_window and sliding_window")
        return [window if kind == "sliding_attention" else None for kind in kinds]


FAMILIES = MappingProxyType(
    {
        "llama": DenseFamily(("LlamaForCausalLM",), 2048, "attention_bias", "attention_bias", mlp_bias="mlp_bias"),
        "qwen2": DenseFamily(("Qwen2ForCausalLM",), 32768, qkv_bias=True, out_bias=False, windows=True),
        "qwen3": DenseFamily(
            ("Qwen3ForCausalLM",), 32768, "attention_bias", "attention_bias", qk_norm=True, windows=True, head_dim=128
        ),
    }
)
