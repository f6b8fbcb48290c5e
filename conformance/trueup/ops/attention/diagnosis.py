"""Says in plain words why an attention kernel's output is wrong."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trueup.budgets.core import Expected
from trueup.contract import Outputs
from trueup.ops.attention.case import AttentionCase
from trueup.ops.attention.census import Call, flushed_weights, misread_keys, misweighted_keys
from trueup.ops.attention.problem import AttentionProblem
from trueup.ops.attention.rescaling import TILES
from trueup.ops.attention.variants import variants
from trueup.precision import DECLARABLE, Precision
from trueup_reference.softmax_attention import visibility

AFFORDABLE_PAIRS = 1 << 19  # each variant costs one run of the reference
# What to conclude if the case passes with this field at its default.
_CAUSES = (
    ("junk", "NaN in slots that no query sees reaches the result"),
    ("pool", "the kernel reads the wrong memory at high addresses, as if an index or offset were too narrow"),
    ("q_layout", "the kernel assumes a stride of q"),
)


def diagnose(problem: AttentionProblem, outputs: Outputs, precision: Precision, call: Call) -> str | None:
    if problem.case.after != "nothing":
        return "the kernel keeps state between calls: the same call is right when it comes first"
    for name, cause in _CAUSES:
        plain = replace(problem.case, **{name: getattr(AttentionCase, name)})
        if plain != problem.case and (probe := AttentionProblem(plain)).passes(call(probe), precision):
            return cause
    # Where the output is made of small weights, several known mistakes also bring it to about 0.
    small_weights = problem.case.scores in ("dominant", "staircase")
    if small_weights and (flushed := flushed_weights(problem, call)):
        return flushed
    mistakes = _matching_mistakes(problem, outputs, precision, call)
    keys = misread_keys(problem, precision, call)
    if mistakes or keys:
        mistake = f"the kernel {' or '.join(mistakes[:2])}" if mistakes else None
        return ": ".join(filter(None, (mistake, keys)))
    if problem.passes(outputs, frozenset(DECLARABLE)):
        return None  # rounding can explain it, and the harness says which
    if not small_weights and (flushed := flushed_weights(problem, call)):
        return flushed
    return misweighted_keys(problem, outputs, precision, call) or _symptom(problem, outputs, precision)


def _matches(problem: AttentionProblem, outputs: Outputs, precision: Precision, among: list[str] | None) -> list[str]:
    if problem.k_pool.numel() // 16 + problem.case.pairs > AFFORDABLE_PAIRS:
        return []

    def distance(answer: Mapping[str, Expected]) -> float:
        return math.hypot(*(np.linalg.norm(outputs[name] - expected.value) for name, expected in answer.items()))

    def explains(answer: Mapping[str, Expected]) -> bool:
        # A variant with huge scores has a budget that anything fits, so it must also come much closer.
        fits = all(expected.used(outputs[name]).max() <= 1 for name, expected in answer.items())
        return fits and distance(answer) < distance(problem.expected(precision)) / 3

    candidates = (
        (mistake, answer) for mistake, answer in variants(problem, precision) if mistake in (among or [mistake])
    )
    return [mistake for mistake, answer in candidates if explains(answer())]


def _matching_mistakes(problem: AttentionProblem, outputs: Outputs, precision: Precision, call: Call) -> list[str]:
    """The variants that give these outputs. A tiny case fits some by chance, so a larger one has to agree."""
    mistakes = _matches(problem, outputs, precision, None)

    def confirmed(requests: tuple[tuple[int, int], ...]) -> list[str]:
        larger = AttentionProblem(replace(problem.case, requests=requests, seed=problem.case.seed + 1))
        outputs = call(larger)
        return mistakes if larger.passes(outputs, precision) else _matches(larger, outputs, precision, mistakes)

    # Each request stays a decode, a prefill or an extend, so that the kernel takes the same path.
    requests = tuple(
        (new if new < 2 else new + 37, keys + (37 if new > 1 or keys > new else 0))
        for new, keys in problem.case.requests
    )
    mistakes = mistakes and confirmed(requests)
    if len(mistakes) > 1 and requests == ((1, 1),):  # one key cannot tell them apart
        return confirmed(((38, 38),)) or mistakes
    return mistakes


def _hidden_before_nan(problem: AttentionProblem, out: np.ndarray) -> int | None:
    """The largest tile that is hidden, from key 0 on, from exactly the queries that have NaN."""
    if not (problem.case.window or problem.case.chunk) or problem.case.pairs > AFFORDABLE_PAIRS:
        return None
    firsts = np.concatenate([visibility(len(q), len(k), options).argmax(1) for q, k, _, options in problem.sequences()])
    spoiled = np.isnan(out).all(axis=(1, 2))
    return next((tile for tile in TILES[::-1] if spoiled.any() and np.array_equal(spoiled, firsts >= tile)), None)


def _symptom(problem: AttentionProblem, outputs: Outputs, precision: Precision) -> str | None:
    """What the wrong elements have in common."""
    case, used = problem.case, problem.used(outputs, precision)
    wrong = used["out"] > 1
    if not wrong.any():
        return "the output is right and the LSE is wrong"
    actual, right = outputs["out"], problem.expected(precision)["out"].value
    if not np.isfinite(actual).all():
        if hidden := _hidden_before_nan(problem, actual):
            return (
                f"the output is NaN only for queries that see none of the first {hidden} keys, as if a wholly masked"
                " tile left the running maximum at -inf, and exp(-inf - -inf) followed"
            )
        cause = ", as if exp or a sum overflowed or underflowed" if case.scores in ("high", "low", "huge") else ""
        return f"the output holds NaN or infinity{cause}"
    places = []
    for axis, noun in enumerate(("row", "head", "channel")):
        hit = np.flatnonzero(wrong.any(axis=tuple({0, 1, 2} - {axis})))
        filled = np.take(wrong, hit, axis).mean() > 0.3
        if filled and len(hit) == hit[-1] - hit[0] + 1 < wrong.shape[axis]:
            span = f" {hit[0]}" if len(hit) == 1 else f"s {hit[0]}-{hit[-1]}"
            places.append(f"{noun}{span} of {wrong.shape[axis]}")
    where = f" in {', '.join(places)}" if places else ""
    if not actual[wrong].any():
        return f"the output is 0{where}"
    if case.values == "offset" and case.longest > 256:
        bias = actual.sum() / right.sum() - 1
        return f"sums of values of one sign are off by {bias:+.2%} on average{where}, as with a narrow accumulator"
    return f"the output is wrong only{where}" if places else None
