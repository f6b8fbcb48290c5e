"""RoPE frequencies from a config, in the spellings of transformers 4 and 5."""

import math
from dataclasses import replace

import numpy as np

from trueup_engine.families.config import Config
from trueup_engine.spec import Rope


def _section(config: Config) -> Config:
    old, new = config.get("rope_scaling", dict, {}), config.get("rope_parameters", dict, {})
    if old and new and old != new:
        raise config.invalid("rope_scaling", "rope_parameters is given too, and differs; keep one of them")
    return config.section("rope_scaling" if old else "rope_parameters")


def read_rope(
    config: Config, head_dim: int, trained_length: int, theta: float = 10000.0, share: float = 1.0
) -> tuple[Rope, int]:
    """The rotation, and the context length that it allows. `theta` and `share` are the family's defaults."""
    section = _section(config)
    base = section.positive("rope_theta", float, config.positive("rope_theta", float, theta))
    share = config.positive("partial_rotary_factor", float, share, most=1)
    rotary = int(head_dim * section.positive("partial_rotary_factor", float, share, most=1))
    if rotary % 2 or not rotary:
        raise config.invalid("head_dim", f"RoPE turns channels in pairs, and would have to turn {rotary}")

    frequencies = float(base) ** -(np.arange(0, rotary, 2) / rotary)
    kind = section.get("rope_type", str, section.get("type", str, "default"))
    original = section.positive("original_max_position_embeddings", int, trained_length)
    original = config.positive("original_max_position_embeddings", int, original)
    magnitude, length = 1.0, trained_length
    if kind == "linear":
        frequencies /= section.positive("factor", float)
    elif kind == "llama3":
        frequencies = _slowed(
            frequencies, section.positive("factor", float), _llama3_ramp(section, frequencies, original)
        )
    elif kind == "yarn":
        factor = section.positive("factor", float, trained_length / original)
        if base <= 1:
            raise config.invalid("rope_theta", "YaRN needs a base above 1")
        frequencies = _slowed(frequencies, factor, _yarn_ramp(section, base, rotary, original))
        magnitude, length = _yarn_magnitude(section, factor), max(trained_length, int(factor * original))
    elif kind != "default":
        key = "rope_type" if "rope_type" in section else "type"
        raise section.invalid(key, "the kinds of RoPE implemented are default, linear, llama3 and yarn")
    for key in section.unread():
        raise section.invalid(key, f"this setting is not implemented for {kind} RoPE")
    return Rope(tuple(frequencies.tolist()), magnitude), length


def read_latent_rope(config: Config, width: int, trained_length: int) -> tuple[Rope, int, float]:
    """Also a gain on the softmax scale. DeepSeek's YaRN moves that much of the rotation's factor onto all channels."""
    (rope, length), section = read_rope(config, width, trained_length), _section(config)
    if section.get("rope_type", str, section.get("type", str, None)) != "yarn":
        return rope, length, 1.0
    original = section.positive("original_max_position_embeddings", int, trained_length)
    growth = 0.1 * math.log(max(section.positive("factor", float, trained_length / original), 1))
    shared = 1 + growth * section.get("mscale_all_dim", float, 0)
    factor = section.positive("attention_factor", float, (1 + growth * section.get("mscale", float, 1)) / shared)
    return replace(rope, factor=float(factor)), length, shared**2


def _slowed(frequencies: np.ndarray, factor: float, ramp: np.ndarray) -> np.ndarray:
    """Unchanged where the ramp is at most 0, divided by `factor` where it is at least 1."""
    return frequencies * (1 + ramp.clip(0, 1) * (1 / factor - 1))


def _llama3_ramp(section: Config, frequencies: np.ndarray, original: int) -> np.ndarray:
    low, high = section.positive("low_freq_factor", float), section.positive("high_freq_factor", float)
    if high < low:
        raise section.invalid("high_freq_factor", "it must be at least low_freq_factor")
    turns = frequencies * original / math.tau
    return (turns < low).astype(float) if high == low else (high - turns) / (high - low)


def _yarn_ramp(section: Config, base: float, rotary: int, original: int) -> np.ndarray:
    turns = section.positive("beta_fast", float, 32), section.positive("beta_slow", float, 1)
    start, end = (rotary / 2 * math.log(original / (math.tau * count), base) for count in turns)
    if section.get("truncate", bool, True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, rotary - 1)
    return (np.arange(rotary // 2) - start) / ((end - start) or 0.001)


def _yarn_magnitude(section: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = section.get("mscale", float, 0), section.get("mscale_all_dim", float, 0)
    section.get("finetuned", bool, False)  # only dynamic YaRN consults it
    derived = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return float(section.positive("attention_factor", float, derived))
