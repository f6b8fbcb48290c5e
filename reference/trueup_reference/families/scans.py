"""What the families with recurrent layers read in the same way."""

from collections.abc import Mapping
from types import MappingProxyType

from trueup_reference.config import Config

ONLY_SILU = MappingProxyType({"silu": "silu", "swish": "silu"})  # after a convolution


def grouped_heads(config: Config, key: str, groups_key: str) -> tuple[int, int]:
    heads, groups = config.count(key), config.count(groups_key)
    config.require(groups_key, heads % groups == 0, f"a divisor of {key}, {heads}")
    return heads, groups


def kinds_of_layers(config: Config, key: str, implied: list[str], known: Mapping[str, object]) -> list[str]:
    """`implied` has an entry for each layer, and stands if the key is absent."""
    kinds = config.get(key, implied)
    fits = isinstance(kinds, list) and len(kinds) == len(implied) and all(str(kind) in known for kind in kinds)
    config.require(key, fits, f"{' or '.join(known)} for each of the {len(implied)} layers")
    return kinds
