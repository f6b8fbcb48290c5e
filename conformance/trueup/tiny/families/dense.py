"""Llama, Qwen2 and Qwen3."""

from types import MappingProxyType

from trueup.tiny.families import Family, tiny_config, tiny_rope
from trueup.tiny.parts import Config, Tensors, attention, decoder, mlp


def _llama(config: Config) -> Tensors:
    bias = config.get("attention_bias", False)
    return decoder(config, attention(config, bias, bias) | mlp(config, config.get("mlp_bias", False)))


def _qwen2(config: Config) -> Tensors:
    return decoder(config, attention(config, qkv_bias=True, output_bias=False) | mlp(config))


def _qwen3(config: Config) -> Tensors:
    bias = config.get("attention_bias", False)
    return decoder(config, attention({"head_dim": 128, **config}, bias, bias, qk_norm=True) | mlp(config))


FAMILIES = MappingProxyType(
    {
        "llama": Family(
            tiny_config(
                "llama",
                "LlamaForCausalLM",
                head_dim=32,
                num_attention_heads=8,
                attention_bias=True,
                mlp_bias=True,
                rope_parameters=tiny_rope(
                    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
                ),
            ),
            _llama,
        ),
        "qwen2": Family(
            tiny_config(
                "qwen2",
                "Qwen2ForCausalLM",
                use_sliding_window=True,
                sliding_window=8,
                max_window_layers=1,
                tie_word_embeddings=True,
                rope_parameters=tiny_rope("default"),
            ),
            _qwen2,
        ),
        "qwen3": Family(
            tiny_config(
                "qwen3",
                "Qwen3ForCausalLM",
                head_dim=64,
                rope_parameters=tiny_rope(
                    "yarn", factor=16.0, original_max_position_embeddings=256, beta_fast=16.0, beta_slow=2.0
                ),
            ),
            _qwen3,
        ),
    }
)
