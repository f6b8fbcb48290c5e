"""The frequencies of rotary position embeddings, and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup_reference.config import Config

Scaled = tuple[np.ndarray, float]  # the frequencies, and a factor on the rotated channels


@dataclass(frozen=True)
class Rotary:
    inv_freq: tuple[float, ...]  # radians per position, for each pair
    factor: float = 1.0
    interleaved: bool = False

    def settings(self) -> dict[str, Any]:
        return {"inv_freq": np.array(self.inv_freq), "interleaved": self.interleaved, "factor": self.factor}


def _plain(rope: Config, inv_freq: np.ndarray) -> Scaled:
    return inv_freq, 1.0


def _linear(rope: Config, inv_freq: np.ndarray) -> Scaled:
    """Position interpolation (Chen et al., 2023)."""
    return inv_freq / rope.number("factor"), 1.0


def _llama3(rope: Config, inv_freq: np.ndarray) -> Scaled:
    """Pairs that turn often within the original context stay, those that turn seldom slow down, with a ramp between."""
    turns = rope.count("original_max_position_embeddings") * inv_freq / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    rope.require("high_freq_factor", high >= low, "at least low_freq_factor")
    kept = np.interp(turns, [low, high], [0, 1])
    return inv_freq * (kept + (1 - kept) / rope.number("factor")), 1.0


def _stretch(rope: Config) -> float:
    return rope.number("factor", rope.count("max_position_embeddings") / rope.count("original_max_position_embeddings"))


def _sharpening(rope: Config, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(_stretch(rope), 1))


def _yarn(rope: Config, inv_freq: np.ndarray) -> Scaled:
    """YaRN (Peng et al., 2023). As in its authors' code, the ramp is linear in the pair's index, not in its turns."""
    pairs, original = len(inv_freq), rope.count("original_max_position_embeddings")
    stretch = _stretch(rope)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), rope.number("rope_theta"))

    low, high = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)

    factor = _sharpening(rope, 1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        factor = _sharpening(rope, rope.number("mscale")) / _sharpening(rope, rope.number("mscale_all_dim"))
    return inv_freq * (1 - slowed + slowed / stretch), rope.number("attention_factor", factor)


SCALINGS = MappingProxyType({"default": _plain, "linear": _linear, "llama3": _llama3, "yarn": _yarn})


def _settings(config: Config) -> Config:
    """From `rope_parameters`, or from the older `rope_scaling` and `rope_theta`, with transformers' precedence."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    nested = config.get(key, {})
    flat = isinstance(nested, dict) and not any(isinstance(value, dict) for value in nested.values())
    config.require(key, flat, "one set of RoPE settings for all layers")
    longest = config.count("max_position_embeddings")
    original = config.get("original_max_position_embeddings", nested.get("original_max_position_embeddings", longest))
    return Config(
        {
            "rope_type": nested.get("type", "default"),
            "rope_theta": config.get("rope_theta", 10_000.0),
            "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
            **nested,
            "max_position_embeddings": longest,
            "original_max_position_embeddings": original,
        }
    )


def read_rotary(config: Config, head_dim: int) -> Rotary:
    config.require("head_dim", head_dim <= 2**16, f"heads of at most 65536 channels, not {head_dim}")
    rope = _settings(config)
    rope.refuse(mrope_section=None, attn_factor=1, extrapolation_factor=1)
    rope.require("rope_theta", rope.number("rope_theta") > 1, "a number above 1")
    width = int(head_dim * rope.number("partial_rotary_factor", 1.0))
    fits = 0 < width <= head_dim and width % 2 == 0
    rope.require("partial_rotary_factor", fits, f"it to cover an even number of a head's {head_dim} channels")
    unscaled = rope.number("rope_theta") ** (-np.arange(0, width, 2) / width)
    inv_freq, factor = rope.choice("rope_type", SCALINGS)(rope, unscaled)
    return Rotary(tuple(inv_freq.tolist()), factor)


def read_latent_rotary(config: Config, width: int) -> tuple[Rotary, float]:
    """Also a factor on the softmax scale. In DeepSeek's YaRN, `mscale_all_dim` sharpens every channel of a query and a
    key, and the rotation makes up the difference to `mscale`.
    """
    rotary, rope = read_rotary(config, width), _settings(config)
    if rope.get("rope_type") != "yarn":
        return rotary, 1.0
    turned, every = (
        _sharpening(rope, rope.number(key, default) if rope.get(key, default) else 0)
        for key, default in (("mscale", 1), ("mscale_all_dim", 0))
    )
    return Rotary(rotary.inv_freq, rope.number("attention_factor", turned / every)), every**2
