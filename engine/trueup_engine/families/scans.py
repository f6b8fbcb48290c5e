"""What the families with recurrent layers read in the same way."""

from trueup_engine.families.config import Config
from trueup_engine.families.decoder import MOST_HEAD_DIM, read_activation

MOST_TAPS = 16


def scan_names(module: str) -> dict[str, tuple[str, ...]]:
    """Under Mamba's names for the tensors of a recurrent mixer."""
    names = {op: op for op in ("in_proj", "out_proj", "A_log", "D", "dt_bias")}
    return {op: (f"{module}.{name}",) for op, name in (names | {"conv": "conv1d", "gated_norm": "norm"}).items()}


def read_scan(config: Config, **defaults: int) -> tuple[int, int, int, int]:
    """Heads, key heads, the keys' width and the convolution's taps, from their keys in that order."""
    keys = heads_key, key_heads_key, _, taps_key = tuple(defaults)
    heads, key_heads, dk, taps = (config.positive(key, int, defaults[key], most=MOST_HEAD_DIM) for key in keys)
    if heads % key_heads:
        raise config.invalid(key_heads_key, f"it must divide {heads_key}, {heads}")
    return heads, key_heads, dk, read_taps(config, taps_key, taps)


def read_taps(config: Config, key: str, default: int) -> int:
    if not 2 <= (taps := config.get(key, int, default)) <= MOST_TAPS:
        raise config.invalid(key, f"convolutions of 2 to {MOST_TAPS} taps are implemented")
    return taps


def require_silu(config: Config, key: str) -> None:
    if read_activation(config, key) != "silu":
        raise config.invalid(key, "the only activation implemented after a convolution is silu")


def ignore(config: Config, *keys: str) -> None:
    for key in keys:
        config.spelling(key)
