"""Each family is a config and a list of tensors. Stored outputs depend on both, so change neither."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from trueup.tiny.parts import Config, Tensors, attention, decoder, mlp
from trueup.tiny.tokenizer import BOS_ID, EOS_ID, VOCABULARY


@dataclass(frozen=True)
class Family:
    config: Config
    tensors: Callable[[Config], Tensors]


def _config(model_type: str, architecture: str, **settings: Any) -> Config:
    shared = {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "float32",
        "vocab_size": VOCABULARY,
        "bos_token_id": BOS_ID,
        "eos_token_id": EOS_ID,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "hidden_act": "silu",
        "rms_norm_eps": 0.01,  # large enough to show in bf16
        "tie_word_embeddings": False,
    }
    return MappingProxyType(shared | settings)


def _rope(kind: str, **settings: float) -> dict[str, Any]:
    """The base is small, so that the frequencies which scaling changes turn far within a short prompt."""
    return {"rope_type": kind, "rope_theta": 100.0, **settings}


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
            _config(
                "llama",
                "LlamaForCausalLM",
                head_dim=32,
                num_attention_heads=8,
                attention_bias=True,
                mlp_bias=True,
                rope_parameters=_rope(
                    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
                ),
            ),
            _llama,
        ),
        "qwen2": Family(
            _config(
                "qwen2",
                "Qwen2ForCausalLM",
                use_sliding_window=True,
                sliding_window=8,
                max_window_layers=1,
                tie_word_embeddings=True,
                rope_parameters=_rope("default"),
            ),
            _qwen2,
        ),
        "qwen3": Family(
            _config(
                "qwen3",
                "Qwen3ForCausalLM",
                head_dim=64,
                rope_parameters=_rope(
                    "yarn", factor=16.0, original_max_position_embeddings=256, beta_fast=16.0, beta_slow=2.0
                ),
            ),
            _qwen3,
        ),
    }
)
