"""Each family is a config and a list of tensors, in a module's `FAMILIES`. Stored outputs depend on both."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from trueup.tiny.parts import Config, Tensors
from trueup.tiny.tokenizer import BOS_ID, EOS_ID, VOCABULARY


@dataclass(frozen=True)
class Family:
    config: Config
    tensors: Callable[[Config], Tensors]
    twin: str | None = None  # of a quantised family: the plain one, as which `write_twin` saves it for transformers
    files: Callable[[Config], Mapping[str, str]] = lambda _: {}  # further files, by name


def tiny_config(model_type: str, architecture: str, **settings: Any) -> Config:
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


def tiny_rope(kind: str, **settings: float) -> dict[str, Any]:
    """The base is small, so that the frequencies which scaling changes turn far within a short prompt."""
    return {"rope_type": kind, "rope_theta": 100.0, **settings}
