"""RoPE, attention and its cache."""

from types import MappingProxyType
from typing import Any

import numpy as np

from trueup.budgets.attention import expected_attention
from trueup.budgets.cache_write import expected_stored
from trueup.budgets.core import Expected
from trueup.budgets.model import Formats, cast
from trueup.budgets.rope import expected_rope
from trueup.dtypes import FP8
from trueup.verifying.kinds import Evidence, Kind, Mistakes, in_dtype
from trueup_reference import Call, Model
from trueup_reference.operations import rotary_pairs
from trueup_reference.rounding import FORMATS
from trueup_reference.softmax_attention import Options


def as_cached(values: np.ndarray, scale: float, formats: Formats) -> np.ndarray:
    """What a cache stores for these values, before its scale is undone."""
    return cast(values.astype(np.float32) / np.float32(scale) if formats.kv_dtype in FP8 else values, formats.kv_dtype)


def expected_cached(values: np.ndarray, scale: float, formats: Formats) -> Expected:
    """For values [tokens, heads, width]."""
    scales = np.full(values.shape[1], scale) if formats.kv_dtype in FP8 and scale != 1 else None
    return expected_stored(values, scales, dtype=formats.dtype, kv_dtype=formats.kv_dtype)


def _expected_attention(
    formats: Formats, q: np.ndarray, k: np.ndarray, v: np.ndarray, cache_scales: tuple[float, float], **options: Any
) -> Expected:
    k, v = (as_cached(values, scale, formats) for values, scale in zip((k, v), cache_scales, strict=True))
    if formats.kv_dtype in FP8 and cache_scales != (1, 1):
        options["k_scale"], options["v_scale"] = (np.full(k.shape[1], scale) for scale in cache_scales)
    return expected_attention(q, k, v, Options(**options), formats.dtype, formats.kv_dtype, formats.precision)[0]


def _stored(call: Call, formats: Formats) -> dict[str, Expected]:
    scales = zip("kv", call.settings["cache_scales"], strict=True)
    return {name: expected_cached(call.inputs[name], scale, formats) for name, scale in scales}


def _rope(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    settings = evidence.call.settings
    positions, inv_freq, interleaved = settings["positions"], settings["inv_freq"], settings["interleaved"]
    if (given := evidence.read("inputs.positions", positions.shape)) is not None and (
        wrong := np.flatnonzero(given != positions)
    ).size:
        yield f"it is given position {given[wrong[0]]:.0f} for position {wrong[0]}", {"positions": given}
    layouts = ("the two halves of a head", "neighbouring channels")
    yield f"it pairs {layouts[not interleaved]}, not {layouts[interleaved]}", {"interleaved": not interleaved}
    yield "nothing is rotated", {"positions": 0 * positions}
    yield "it rotates the wrong way", {"positions": -positions}
    for shift in (1, -1):
        yield f"positions are off by {shift:+}", {"positions": positions + shift}
    if end := int(positions[(evidence.expected.used(actual) > 1).any(axis=(1, 2)).argmax()]):
        table = f"as if the table of rotations had only {end:,} rows"
        yield f"positions stop at {end - 1:,}, {table}", {"positions": np.minimum(positions, end - 1)}
        yield f"positions start again from 0, {table}", {"positions": positions % end}
    if settings["factor"] != 1:
        yield f"the attention factor of {settings['factor']:.4g} is missing", {"factor": 1.0}
    first, second = rotary_pairs(len(inv_freq), interleaved)
    before, after = (x[..., first] + 1j * x[..., second] for x in (evidence.call.inputs[evidence.name], actual))
    turn = np.sum(after * before.conj(), axis=1)  # [tokens, pairs]
    # The turn from one position to the next gives each frequency roughly, and a line through the rest refines it.
    fitted, along = np.angle(np.sum(turn[1:] * turn[:-1].conj(), axis=0)), positions[:, None]
    rest = np.angle(turn * np.exp(-1j * along * fitted))
    fitted = np.abs(fitted + np.sum(np.abs(turn) * along * rest, 0) / np.sum(np.abs(turn) * along**2, 0))
    pair = int(np.abs(fitted - inv_freq).argmax())
    words = f"pair {pair} turns by {fitted[pair]:.4g} a position, not {inv_freq[pair]:.4g}"
    yield f"the frequencies are wrong, as from another base or scaling: {words}", {"inv_freq": fitted}


def _attention(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    call = evidence.call
    q, k, v = (call.inputs[name] for name in "qkv")
    window, scale = call.settings["window"], call.settings["scale"]
    if window:
        yield "the sliding window is ignored", {"window": None}
        yield f"the sliding window is one key too long: {window + 1}, not {window}", {"window": window + 1}
        yield f"the sliding window is one key too short: {window - 1}, not {window}", {"window": max(1, window - 1)}
    if chunk := call.settings["chunk"]:
        yield "the chunks are ignored", {"chunk": None}
        yield f"it slides a window of {chunk} keys, where the chunks are fixed", {"chunk": None, "window": chunk}
    if (sinks := call.weights.get("sinks")) is not None:
        yield "the sinks are ignored", {"sinks": None}
        yield "the sinks are scaled like scores", {"sinks": sinks * scale}
        by_group = sinks[np.arange(len(sinks)) // (q.shape[1] // k.shape[1])]
        yield "each query head takes the sink at the index of its KV head", {"sinks": by_group}
        halves = np.pad(sinks.astype(FORMATS["bf16"]), (0, len(sinks)))
        yield "sinks that are stored in bf16 are read as float32", {"sinks": halves.view(np.float32).astype(np.float64)}
    yield "it reads the cache with scales of -1, a loader's placeholder for missing ones", {"k": -k, "v": -v}
    in_turn = np.arange(q.shape[1]) % k.shape[1]
    yield "query head h reads KV head h % kv_heads, not h // group", {"k": k[:, in_turn], "v": v[:, in_turn]}
    fitted = scale
    for _ in range(6):  # Gauss-Newton on the scale's logarithm
        out = call.compute(scale=fitted)
        slope = (call.compute(scale=fitted * 1.001) - out) / 0.001
        fitted *= float(np.exp(np.clip(np.vdot(actual - out, slope) / np.vdot(slope, slope), -1, 1)))
    yield f"the softmax scale is about {fitted:.3g}, not {scale:.3g}", {"scale": fitted}
    if not 0.8 < np.linalg.norm(actual) / np.linalg.norm(evidence.expected.value) < 1.25:
        yield _with_kv_scales(call, actual)


def _with_kv_scales(call: Call, actual: np.ndarray) -> tuple[str, dict[str, Any]]:
    """The factors on keys and on values that fit best. The first is searched on a grid of logarithms, refined twice."""

    def fit(on_keys: float) -> tuple[float, float, float]:
        out = call.compute(scale=call.settings["scale"] * on_keys)
        on_values = float(np.vdot(actual, out) / np.vdot(out, out))
        return float(np.linalg.norm(actual - on_values * out)), on_keys, on_values

    on_keys = 1.0
    for step in (2.0, 0.3, 0.04):
        _, on_keys, on_values = min(map(fit, on_keys * np.exp(step * np.arange(-3, 4))))
    k_scale, v_scale = call.settings["cache_scales"]
    return (
        f"it multiplies the keys by about {on_keys:.2g} and the values by {on_values:.2g}, as with wrong KV scales",
        {
            "scale": call.settings["scale"] * on_keys,
            "v": call.inputs["v"] * abs(on_values),
            "cache_scales": (k_scale, v_scale * abs(on_values)),
        },
    )


KINDS = MappingProxyType(
    {
        "rope": Kind(in_dtype(expected_rope), ("q", "k"), mistakes=_rope),
        "attention": Kind(_expected_attention, mistakes=_attention, stored=_stored),
    }
)
