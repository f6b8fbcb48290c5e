"""Projections, norms, activations and the steps between them."""

import math
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup.budgets.core import FLUSHED, Expected, accumulation
from trueup.budgets.elementwise import expected_gated, expected_scaled
from trueup.budgets.gated_activation import expected_gated_activation
from trueup.budgets.linear import expected_linear
from trueup.budgets.model import Formats
from trueup.budgets.rmsnorm import expected_rmsnorm, expected_sum
from trueup.verifying.kinds import Evidence, Kind, Mistakes, in_dtype
from trueup_reference import Call, Model, linear
from trueup_reference.operations import ACTIVATIONS
from trueup_reference.rounding import unit_roundoff


def _expected_rmsnorm(formats: Formats, **arguments: Any) -> Expected:
    """A norm of the hidden state may be fused with the addition before it. One of the heads cannot."""
    return expected_rmsnorm(
        **arguments, residual=np.zeros(1) if arguments["x"].ndim == 2 else None, dtype=formats.dtype
    )


def _rough_linear(formats: Formats, x: np.ndarray, **weights: np.ndarray) -> Expected:
    """`expected_linear` at half the cost: a row's mean square stands in for each sum of squared products.

    Of its two roundings to the dtype one is left out, because `emulated_call` makes it.
    """
    out = linear(x, **weights)
    squares = out * out
    relative = math.hypot(unit_roundoff(formats.dtype), accumulation(x.shape[-1]))
    return Expected(out, relative * np.sqrt(squares + squares.mean(-1, keepdims=True)), formats.dtype)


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


def _gated_activation(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    x, right = evidence.call.inputs["x"], evidence.call.settings["activation"]
    yield "the gate and what it multiplies are swapped", {"x": np.roll(x, x.shape[-1] // 2, axis=-1)}
    for activation in ACTIVATIONS:
        yield f"it computes {activation}, not {right}", {"activation": activation}


def _scale(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    yield "the factor is not applied", {"factor": 1.0}
    yield "the factor is applied twice", {"factor": evidence.call.settings["factor"] ** 2}


KINDS = MappingProxyType(
    {
        "embedding": Kind(
            lambda formats, rows: Expected(rows, np.full(rows.shape, FLUSHED), formats.dtype), exact=True
        ),
        "add": Kind(in_dtype(expected_sum), ("residual",), mistakes=_add, exact=True),
        "sum": Kind(lambda formats, x, y: expected_sum(x, y, dtype=formats.dtype), exact=True),
        "scale": Kind(in_dtype(expected_scaled), mistakes=_scale),
        "gate": Kind(in_dtype(expected_gated)),
        "rmsnorm": Kind(_expected_rmsnorm, mistakes=_rmsnorm),
        "linear": Kind(in_dtype(expected_linear), mistakes=_linear, rough=_rough_linear),
        "gated_activation": Kind(in_dtype(expected_gated_activation), mistakes=_gated_activation),
    }
)
