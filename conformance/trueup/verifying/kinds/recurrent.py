"""Convolutions, scans and the gated norm. A request is judged whole, so a wrong state shows where it is read."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup.budgets.causal_conv import expected_causal_conv
from trueup.budgets.core import Expected
from trueup.budgets.elementwise import expected_scaled
from trueup.budgets.gated_norm import expected_gated_norm
from trueup.budgets.model import Formats
from trueup.budgets.scans import expected_scan, rough_scan
from trueup.verifying.kinds import Evidence, Kind, Mistakes, in_dtype
from trueup_reference import Model, recurrences

_BY_TOKEN = ("x", "q", "k", "v", "a", "b", "dt", "B", "C")
_SUDDEN = 10  # budgets; an error that grows with the length crosses the first one narrowly


def _carrying(budget: Callable[..., Expected]) -> Callable[..., Expected]:
    """Adds two arguments for mistakes: positions before which the state is lost, and one from which it is unknown."""

    def expected(formats: Formats, lost: Sequence[int] = (), unknown: int | None = None, **arguments: Any) -> Expected:
        pieces = {name: np.split(arguments[name], lost) for name in _BY_TOKEN if name in arguments}
        results = [
            budget(formats, **arguments | dict(zip(pieces, piece, strict=True)))
            for piece in zip(*pieces.values(), strict=True)
        ]
        value, spread = (np.concatenate([getattr(each, name) for each in results]) for name in ("value", "spread"))
        if unknown is not None:
            spread[unknown:] = np.inf
        return replace(results[0], value=value, spread=spread)

    return expected


def _scan_kind(scan: Callable[..., recurrences.Scan], formulas: Callable[..., Mistakes]) -> Kind:
    return Kind(
        _carrying(lambda formats, **arguments: expected_scan(scan(**arguments), dtype=formats.dtype)[0]),
        mistakes=partial(_mistakes, formulas),
        rough=lambda formats, **arguments: rough_scan(scan(**arguments), dtype=formats.dtype),
    )


def _mistakes(formulas: Callable[..., Mistakes], evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    yield from formulas(**evidence.call.arguments)
    transcript, used = evidence.transcript, evidence.expected.used(actual).reshape(len(actual), -1).max(axis=1)
    first = int((used > 1).argmax())
    if transcript.prompt_length + 1 < len(used):
        yield "each decoded token starts from an empty state", {"lost": range(transcript.prompt_length, len(used))}
    places = {transcript.prompt_length: "where decoding starts", transcript.cached: "where the cached prefix ends"}
    if first:
        place = f"position {first}, {places.get(first, 'in the middle of the request')}"
        yield f"the state is lost at {place}", {"lost": [first]}
        if used[first] > _SUDDEN:
            yield f"it is right up to {place}, and goes on as if from another state", {"unknown": first}


def _conv(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> Mistakes:
    yield "the taps are in reverse order", {"weight": weight[:, ::-1]}
    if bias is not None:
        yield "the bias is missing", {"bias": None}


def _decay(A_log: np.ndarray, dt_bias: np.ndarray) -> Mistakes:
    yield "dt_bias is missing", {"dt_bias": 0 * dt_bias}
    yield "the state never decays", {"A_log": A_log - np.inf}
    yield "A_log is ignored", {"A_log": 0 * A_log}


def _delta_rule(q: np.ndarray, k: np.ndarray, v: np.ndarray, a: np.ndarray, b: np.ndarray, **decay: Any) -> Mistakes:
    yield from _decay(**decay)
    if a.shape == b.shape:
        yield "a and b are swapped", {"a": b, "b": a}
    else:
        yield "every channel decays as its head's first does", {"a": a[..., 0], "dt_bias": decay["dt_bias"][:, 0]}
    tiled = np.arange(v.shape[1]) % k.shape[1]
    yield "key heads are tiled over the heads, not repeated", {"q": q[:, tiled], "k": k[:, tiled]}


def _mamba2(B: np.ndarray, C: np.ndarray, A_log: np.ndarray, D: np.ndarray, dt_bias: np.ndarray, **_: Any) -> Mistakes:
    yield from _decay(A_log, dt_bias)
    yield "the skip term D x is missing", {"D": 0 * D}
    yield "B and C are swapped", {"B": C, "C": B}
    yield "dt is not clamped to time_step_limit", {"dt_limit": None}
    yield "every head reads the first group's B and C", {"B": B[:, :1], "C": C[:, :1]}


def _gated_norm(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    given = evidence.call.arguments
    first = given["gate_first"]
    yield f"the gate is applied {'after' if first else 'before'} the norm", {"gate_first": not first}
    for activation in recurrences.GATES:
        yield f"the gate is a {activation}, not a {given['activation']}", {"activation": activation}
    yield "it multiplies by 1 + weight", {"weight": 1 + given["weight"]}
    yield f"eps is missing or far below {given['eps']:g}", {"eps": 0.0}


KINDS = MappingProxyType(
    {
        "causal_conv": Kind(_carrying(in_dtype(expected_causal_conv)), mistakes=partial(_mistakes, _conv)),
        "delta_rule": _scan_kind(recurrences.delta_rule, _delta_rule),
        "mamba2": _scan_kind(recurrences.mamba2, _mamba2),
        "gated_norm": Kind(in_dtype(expected_gated_norm), mistakes=_gated_norm),
        "relu2": Kind(lambda formats, x: expected_scaled(x.clip(0), x.clip(0), dtype=formats.dtype)),
    }
)
