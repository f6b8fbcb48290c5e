"""Latent attention, its cache, and the indexer's choice of keys."""

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.index_topk import Choice, Scored, mistaken_scores, scores_and_spreads
from trueup.budgets.latent import expected_latent_attention
from trueup.budgets.model import Formats, cast
from trueup.dtypes import FP8
from trueup.verifying.kinds import Evidence, Kind, Mistakes
from trueup.verifying.kinds.attention import as_cached, expected_cached
from trueup_reference import Call, Model
from trueup_reference.parts.sparse import causal_blocks

CACHED = ("latent", "k_rope")


def _expected_attention(formats: Formats, cache_scale: float, **given: Any) -> Expected:
    undo = cache_scale if formats.kv_dtype in FP8 else 1.0
    given |= {name: undo * as_cached(given[name], cache_scale, formats) for name in CACHED}
    return expected_latent_attention(
        **given, dtype=formats.dtype, kv_dtype=formats.kv_dtype, precision=formats.precision
    )


def _stored(call: Call, formats: Formats) -> dict[str, Expected]:
    return {name: expected_cached(call.inputs[name], call.settings["cache_scale"], formats) for name in CACHED}


def _attention(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    """A mistake may be made on one route only, so each is tried at just the positions that it explains better."""
    call, inputs = evidence.call, evidence.call.inputs
    (_, heads, nope), rank, rope = inputs["q"].shape, inputs["latent"].shape[-1], inputs["k_rope"].shape[-1]
    scale, plain, errors = call.settings["scale"], (nope + rope) ** -0.5, _row_errors(evidence.expected.value, actual)

    def rescaled(words: str, other: float) -> tuple[str, dict[str, Any]]:
        better = _row_errors(call.compute(scale=other), actual) <= errors
        factor = np.where(better, other / scale, 1)[:, None, None]
        words += ", on one route only" * bool(np.sum(~better) > 2)
        return words, {name: inputs[name] * factor for name in ("q", "q_rope")}

    fitted = _fitted_scale(call, actual, evidence.expected.used(actual).max(axis=(1, 2)) > 1)
    known = {
        "YaRN's mscale_all_dim is left out": plain,
        f"it is taken from the cache's {rank + rope} channels": scale / plain * (rank + rope) ** -0.5,
        f"it is taken from the {nope} channels that are not rotated": scale / plain * nope**-0.5,
    }
    for why, other in known.items():
        if abs(other / fitted - 1) < 0.015:
            yield rescaled(f"the softmax scale is {other:.3g}, not {scale:.3g}: {why}", other)
    yield rescaled(f"the softmax scale is about {fitted:.3g}, not {scale:.3g}", fitted)
    yield "the rotary part of the keys is ignored", {"k_rope": 0 * inputs["k_rope"]}
    for fp8 in FP8:
        yield f"the rotary part of the keys is read through {fp8}", {"k_rope": cast(inputs["k_rope"], fp8)}
        yield f"the cache is read through {fp8}", {name: cast(inputs[name], fp8) for name in CACHED}
    values_first = np.roll(call.weights["weight"].reshape(heads, -1, rank), nope, axis=1).reshape(-1, rank)
    yield "it takes a head's first rows of kv_b_proj for values, not keys", {"weight": values_first}
    if "chosen" in inputs:
        yield "it attends to every earlier key, not just the chosen ones", {"chosen": None}


def _row_errors(out: np.ndarray, actual: np.ndarray) -> np.ndarray:
    return np.square(out - actual).sum(axis=(1, 2))


def _fitted_scale(call: Call, actual: np.ndarray, rows: np.ndarray) -> float:
    """The best for these rows on a grid of logarithms, refined twice."""
    fitted = call.settings["scale"]
    for step in (0.25, 0.04, 0.006):
        grid = fitted * np.exp(step * np.arange(-3, 4))
        fitted = float(min(grid, key=lambda each: _row_errors(call.compute(scale=each), actual)[rows].sum()))
    return fitted


def _expected_choice(formats: Formats, q: np.ndarray, k: np.ndarray, weights: np.ndarray, top_k: int) -> Choice:
    def blocks() -> Iterator[Scored]:
        for rows, seen in causal_blocks(*weights.shape):
            yield rows, *scores_and_spreads(q[rows], k[: rows.stop, 0], weights[rows], seen, formats.dtype)

    return Choice.of(blocks, len(q), top_k)


def _index_key(call: Call, formats: Formats) -> dict[str, Expected]:
    return {"index_key": expected_cached(call.inputs["k"], 1.0, Formats(formats.dtype, formats.dtype))}


def _choice(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    q, k, weights = (evidence.call.inputs[name] for name in ("q", "k", "weights"))
    if 0 < (most := int((actual >= 0).sum(-1).max())) < actual.shape[1]:
        yield f"it chooses at most {most} keys, not {actual.shape[1]}", {"top_k": most}
    yield from mistaken_scores(q, weights)
    for fp8 in FP8:
        yield f"the index keys pass through {fp8}", {"k": cast(k, fp8)}


KINDS = MappingProxyType(
    {
        "latent_attention": Kind(_expected_attention, mistakes=_attention, stored=_stored),
        "index_topk": Kind(_expected_choice, ("ids",), mistakes=_choice, stored=_index_key, discrete=True),
    }
)
