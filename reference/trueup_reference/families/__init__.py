"""Each family arranges the shared parts from its config, under the names that its tensors have on disk."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from trueup_reference.config import Config
from trueup_reference.discovery import tables
from trueup_reference.errors import ModelError
from trueup_reference.families.decoder import Family
from trueup_reference.parts.core import Decoder

# Settings that change the mathematics, each with the value that changes nothing. A family that `reads` one has it.
NEUTRAL = MappingProxyType(
    {
        "is_causal": True,
        "rope_interleaved": False,
        "attention_chunk_size": None,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "dual_chunk_attention_config": None,
        "per_layer_config": None,
        "attention_multiplier": None,
        "query_pre_attn_scalar": None,
        "embedding_multiplier": 1,
        "residual_multiplier": 1,
        "logits_scaling": 1,
        "logit_scale": 1,
        "clip_qkv": None,
        "alibi": False,
        "use_mrope": False,
        "use_qk_norm": False,
        "no_rope_layers": None,
    }
)


def read_decoder(values: Mapping[str, Any]) -> Decoder:
    """The model that a config.json describes."""
    model_type, named = values.get("model_type"), values.get("architectures")
    families: Mapping[str, Family] = tables(__name__, "FAMILIES")
    family = families.get(str(model_type))
    if family is None or (named and named not in [[each] for each in family.architectures]):
        known = ", ".join(sorted(name for each in families.values() for name in each.architectures))
        raise ModelError(f"unknown architecture {named} with model_type {model_type!r}; the reference has {known}")
    config = Config({**family.defaults, **values})
    config.refuse(**{key: value for key, value in NEUTRAL.items() if key not in family.reads})
    return family.build(config)
