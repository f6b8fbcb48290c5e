"""Latent attention, its cache, and the indexer's choice of keys."""

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.index_topk import Choice, Scored, scores_and_spreads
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
    call = evidence.call
    q, q_rope, latent, k_rope = (call.inputs[name] for name in ("q", "q_rope", *CACHED))
    scale, nope, rope = call.settings["scale"], q.shape[-1], q_rope.shape[-1]
    plain = (nope + rope) ** -0.5
    yield f"the softmax scale is {plain:.3g}, not {scale:.3g}: YaRN's mscale_all_dim is left out", {"scale": plain}
    for what, width in (("the cached latent", latent.shape[-1] + rope), ("a head without its rotary part", nope)):
        words = f"the softmax scale is taken from the {width} channels of {what}, not from {nope + rope}"
        yield words, {"scale": scale / plain * width**-0.5}
    yield "the rotary part of the keys is ignored", {"k_rope": 0 * k_rope}
    if "chosen" in call.inputs:
        yield "it attends to every earlier key, not just the chosen ones", {"chosen": None}
    for fp8 in FP8:
        yield f"the rotary part of the keys passes through {fp8}", {"k_rope": cast(k_rope, fp8)}
        yield f"the latents pass through {fp8}", {"latent": cast(latent, fp8)}
        yield f"the cache is read as if through {fp8}", {name: cast(call.inputs[name], fp8) for name in CACHED}
    by_head = call.weights["weight"].reshape(q.shape[1], -1, latent.shape[-1])
    values_first = np.roll(by_head, nope, axis=1).reshape(-1, latent.shape[-1])
    yield "it takes a head's first rows of kv_b_proj for values, not keys", {"weight": values_first}
    yield _fitted_scale(call, actual)


def _fitted_scale(call: Call, actual: np.ndarray) -> tuple[str, dict[str, Any]]:
    """The best on a grid of logarithms, refined twice."""
    fitted = scale = call.settings["scale"]
    for step in (0.2, 0.03, 0.004):
        grid = fitted * np.exp(step * np.arange(-4, 5))
        fitted = float(min(grid, key=lambda each: float(np.linalg.norm(call.compute(scale=each) - actual))))
    return f"the softmax scale is about {fitted:.3g}, not {scale:.3g}", {"scale": fitted}


def _expected_choice(formats: Formats, q: np.ndarray, k: np.ndarray, weights: np.ndarray, top_k: int) -> Choice:
    def blocks() -> Iterator[Scored]:
        for rows, seen in causal_blocks(*weights.shape):
            yield rows, *scores_and_spreads(q[rows], k[: rows.stop, 0], weights[rows], seen, formats.dtype)

    return Choice.of(blocks, len(q), top_k)


def _index_key(call: Call, formats: Formats) -> dict[str, Expected]:
    return {"index_key": expected_cached(call.inputs["k"], 1.0, Formats(formats.dtype, formats.dtype))}


def _choice(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    q, k, weights = (evidence.call.inputs[name] for name in ("q", "k", "weights"))
    yield "it takes the keys with the lowest scores", {"weights": -weights}
    yield "the heads' weights are ignored", {"weights": np.ones_like(weights)}
    both_signs = {"q": np.concatenate([q, -q], 1), "weights": np.concatenate([weights, -weights], 1)}
    yield "the ReLU is missing", both_signs
    for fp8 in FP8:
        yield f"the index keys pass through {fp8}", {"k": cast(k, fp8)}


KINDS = MappingProxyType(
    {
        "latent_attention": Kind(_expected_attention, mistakes=_attention, stored=_stored),
        "index_topk": Kind(_expected_choice, ("ids",), mistakes=_choice, stored=_index_key, discrete=True),
    }
)
