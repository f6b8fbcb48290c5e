"""The operations beside attention. Arrays may come in any float type; arithmetic and results are float64."""

import math
from types import MappingProxyType

import numpy as np


def _wide(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, dtype=np.float64)


def rmsnorm(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    """Over the last axis (Zhang and Sennrich, 2019)."""
    x = _wide(x)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * _wide(weight)


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """x [tokens, in], weight [out, in], bias [out]."""
    product = _wide(x) @ _wide(weight).T
    return product if bias is None else product + _wide(bias)


def rotary_pairs(pairs: int, interleaved: bool) -> tuple[slice, slice]:
    """Where the first and the second members of the rotated pairs lie in a head."""
    if interleaved:
        return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return slice(0, pairs), slice(pairs, 2 * pairs)


def rotate(
    x: np.ndarray, positions: np.ndarray, inv_freq: np.ndarray, interleaved: bool = False, factor: float = 1.0
) -> np.ndarray:
    """Turn pair i of each head of x [tokens, heads, d] by position * inv_freq[i] (Su et al., 2021), times `factor`.

    Channels past the last pair stay as they are.
    """
    x = _wide(x)
    first, second = rotary_pairs(len(inv_freq), interleaved)
    angle = np.outer(positions, _wide(inv_freq))[:, None]
    cos, sin = factor * np.cos(angle), factor * np.sin(angle)
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def rope(
    q: np.ndarray,
    k: np.ndarray,
    positions: np.ndarray,
    inv_freq: np.ndarray,
    interleaved: bool = False,
    factor: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    return rotate(q, positions, inv_freq, interleaved, factor), rotate(k, positions, inv_freq, interleaved, factor)


def sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def gelu(x: np.ndarray) -> np.ndarray:
    """x times the normal distribution function (Hendrycks and Gimpel, 2016)."""
    return x * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2)) / 2


def gelu_tanh(x: np.ndarray) -> np.ndarray:
    """The same paper's approximation. (1 + tanh z) / 2 is sigmoid(2z), which does not cancel for negative z."""
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))


ACTIVATIONS = MappingProxyType({"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh})


def gated_activation(x: np.ndarray, activation: str = "silu") -> np.ndarray:
    """x [tokens, 2 * width] holds the gate, then what it multiplies (Shazeer, 2020)."""
    gate, up = np.split(_wide(x), 2, axis=-1)
    return ACTIVATIONS[activation](gate) * up


def token_probabilities(
    logits: np.ndarray, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> np.ndarray:
    """The chance of each token, for logits [vocabulary]. Of equal logits the lower id ranks first."""
    order = np.argsort(-_wide(logits), kind="stable")
    ranked = _wide(logits)[order][: 1 if temperature == 0 else top_k or None]
    weights = np.exp((ranked - ranked[0]) / (temperature or 1.0))
    mass_before = (np.cumsum(weights) - weights) / weights.sum()
    kept = ((mass_before < top_p) | (top_p >= 1)) & (weights >= min_p)
    kept[0] = True
    probabilities = np.zeros(len(logits))
    probabilities[order[: len(ranked)]] = weights * kept / weights[kept].sum()
    return probabilities
