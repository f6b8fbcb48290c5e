"""Why an operation is wrong. A named mistake is one under which the engine's result fits the budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup.budgets.core import LIMIT, Expected
from trueup.budgets.model import Formats, expected_call
from trueup.verifying.workload import Transcript
from trueup_reference import Call, Model
from trueup_reference.operations import ACTIVATIONS, rotary_pairs
from trueup_reference.rounding import largest, unit_roundoff

UNEXPLAINED = 0.05  # of the wrong values; a constant that is fitted to rounded results is not exact
Mistakes = Iterator[tuple[str, dict[str, Any]]]  # in words, and as changed arguments


@dataclass(frozen=True)
class Evidence:
    """One result of one operation, for one request."""

    call: Call
    transcript: Transcript
    index: int  # among the call's results
    name: str
    expected: Expected
    actual: np.ndarray | None  # None if the engine recorded no such result
    read: Callable[[str], np.ndarray | None]  # the operation's other recorded tensors


def likely_cause(evidence: Evidence, model: Model, formats: Formats) -> str | None:
    call, expected, actual = evidence.call, evidence.expected, evidence.actual
    if actual is None:
        return "the checkpoint calls for this operation, but the engine does not run it, or not in this shape"
    if not np.isfinite(actual).all():
        overflows = np.abs(expected.value).max() > largest(expected.dtype)
        return f"the right result overflows {expected.dtype}" if overflows else "the result holds NaN or infinity"
    wrong = np.sum(expected.used(actual) > 1)
    for words, changed in _MISTAKES[call.kind](evidence, actual, model) if call.kind in _MISTAKES else ():
        if np.sum(expected_call(call, formats, **changed)[evidence.index].used(actual) > 1) <= UNEXPLAINED * wrong:
            return words
    return _miswired(evidence) or _from_the_error(evidence, actual, formats)


def _miswired(evidence: Evidence) -> str | None:
    call = evidence.call
    if call.kind == "rmsnorm" and evidence.read("inputs.residual") is not None:
        return None  # its input is the sum, which has been judged
    for name, right in call.inputs.items():
        given = evidence.read(f"inputs.{name}")
        if given is not None and not np.array_equal(given, right, equal_nan=True):
            return f"its input {name} is not the result that should feed it: the wiring is wrong, or it was overwritten"
    return None


def _from_the_error(evidence: Evidence, actual: np.ndarray, formats: Formats) -> str | None:
    kind, expected = evidence.call.kind, evidence.expected
    right, u = expected.value, unit_roundoff(expected.dtype)
    factor = np.vdot(actual, right) / np.vdot(right, right)
    scaled = Expected(right, expected.spread + 2 * u * np.abs(right) / LIMIT, expected.dtype)
    if abs(factor - 1) > 2 * u and np.mean(scaled.used(actual / factor) <= 1) > 0.95:
        return f"the result is {factor:.3g} times the right one, so a scale is missing or applied twice"
    if kind == "cache_write":
        return "the cache does not hold these tokens' keys and values at their slots"
    relative = np.linalg.norm(actual - right) / np.linalg.norm(right)
    wrong_rows = (expected.used(actual) > 1).reshape(len(right), -1).any(axis=1)
    if relative < 16 * unit_roundoff("bf16") and wrong_rows.mean() > 0.5:
        return (
            f"the result is off by {relative:.1e} of its size throughout, as if it were summed or rounded more"
            f" coarsely than {formats.dtype} allows, or a constant were slightly off"
        )
    if kind == "attention":
        return "the keys and values were stored rightly, so it reads the wrong ones, or weighs them wrongly"
    return "its input is right, so its weights or its arithmetic are wrong" if evidence.call.weights else None


def _add(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    zero = np.zeros_like(actual)
    yield "the residual is dropped", {"residual": zero}
    yield "the branch's output is dropped", {"x": zero}
    yield "the residual is added twice", {"residual": 2 * evidence.call.inputs["residual"]}


def _other_weights(call: Call, model: Model) -> Mistakes:
    """The same module in another layer, or another module of the same shape in this one."""
    if call.layer is None:
        return
    prefix, shapes = model.decoder.layer_prefix, model.tensors.shapes
    own = prefix.format(call.layer) + call.name
    siblings = [name.removesuffix(".weight") for name in shapes if name.startswith(prefix.format(call.layer))]
    layers = sorted(range(len(model.decoder.layers)), key=lambda layer: abs(layer - (call.layer or 0)))
    for module in siblings + [prefix.format(layer) + call.name for layer in layers]:
        if module != own and all(shapes.get(f"{module}.{leaf}") == w.shape for leaf, w in call.weights.items()):
            weights = {leaf: model.tensors.read(f"{module}.{leaf}") for leaf in call.weights}
            yield f"it uses the weights of {module} in place of {own}", weights


def _linear(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    call = evidence.call
    if "bias" in call.weights:
        yield "the bias is missing", {"bias": None}
        yield "the bias is added twice", {"bias": 2 * call.weights["bias"]}
    if len(set(call.weights["weight"].shape)) == 1:
        yield "the weight is transposed", {"weight": call.weights["weight"].T}
    yield from _other_weights(call, model)


def _rmsnorm(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    call = evidence.call
    x, weight, eps = call.inputs["x"], call.weights["weight"], call.settings["eps"]
    yield "the weight is not applied", {"weight": np.ones_like(weight)}
    yield "it multiplies by 1 + weight", {"weight": 1 + weight}
    yield "it applies the weight before it normalises", {"x": x * weight, "weight": np.ones_like(weight)}
    # Each row's gain gives an eps. The smaller the row, the better.
    squares, gain = np.mean(x * x, -1), np.vecdot(actual, x * weight) / np.vecdot(x * weight, x * weight)
    fitted = float(np.sum((gain**-2 - squares) * gain**4) / np.sum(gain**4))
    yield f"eps is missing or far below {eps:g}", {"eps": 0.0}
    yield f"eps is about {fitted:.2g}, not {eps:g}", {"eps": fitted}
    yield from _other_weights(call, model)


def _rope(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    settings = evidence.call.settings
    positions, inv_freq, interleaved = settings["positions"], settings["inv_freq"], settings["interleaved"]
    if (given := evidence.read("inputs.positions")) is not None and (wrong := np.flatnonzero(given != positions)).size:
        yield f"it is given position {given[wrong[0]]:.0f} for position {wrong[0]}", {"positions": given}
    layouts = ("the two halves of a head", "neighbouring channels")
    yield f"it pairs {layouts[not interleaved]}, not {layouts[interleaved]}", {"interleaved": not interleaved}
    yield "nothing is rotated", {"positions": 0 * positions}
    yield "it rotates the wrong way", {"positions": -positions}
    for shift in (1, -1):
        yield f"positions are off by {shift:+}", {"positions": positions + shift}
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
    in_turn = np.arange(q.shape[1]) % k.shape[1]
    yield "query head h reads KV head h % kv_heads, not h // group", {"k": k[:, in_turn], "v": v[:, in_turn]}
    fitted = scale
    for _ in range(6):  # Gauss-Newton on the scale's logarithm
        out = call.compute(scale=fitted)
        slope = (call.compute(scale=fitted * 1.001) - out) / 0.001
        fitted *= float(np.exp(np.clip(np.vdot(actual - out, slope) / np.vdot(slope, slope), -1, 1)))
    yield f"the softmax scale is about {fitted:.3g}, not {scale:.3g}", {"scale": fitted}


def _gated_activation(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    x, right = evidence.call.inputs["x"], evidence.call.settings["activation"]
    yield "the gate and what it multiplies are swapped", {"x": np.roll(x, x.shape[-1] // 2, axis=-1)}
    for activation in ACTIVATIONS:
        yield f"it computes {activation}, not {right}", {"activation": activation}


_MISTAKES = MappingProxyType(
    {
        "add": _add,
        "linear": _linear,
        "rmsnorm": _rmsnorm,
        "rope": _rope,
        "attention": _attention,
        "gated_activation": _gated_activation,
    }
)
