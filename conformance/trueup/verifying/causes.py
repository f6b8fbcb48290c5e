"""Why an operation is wrong. A named mistake is one under which the engine's result fits the budget."""

import numpy as np

from trueup.budgets.core import LIMIT, Expected
from trueup.budgets.model import Formats
from trueup.verifying.kinds import Evidence, expected_call, kind_of
from trueup_reference import Model
from trueup_reference.rounding import largest, unit_roundoff

UNEXPLAINED = 0.05  # of the wrong values; a constant that is fitted to rounded results is not exact
FAR_TOO_LARGE = 10  # attention averages its values, so no wrong choice of keys gives an error of this relative size


def likely_cause(evidence: Evidence, model: Model, formats: Formats) -> str | None:
    call, expected, actual = evidence.call, evidence.expected, evidence.actual
    if actual is None:
        return "the checkpoint calls for this operation, but the engine does not run it, or not in this shape"
    if not np.isfinite(actual).all():
        overflows = np.abs(expected.value).max() > largest(expected.dtype)
        return f"the right result overflows {expected.dtype}" if overflows else "the result holds NaN or infinity"
    wrong, in_part = expected.used(actual) > 1, None
    for words, changed in () if call.kind == "cache_write" else kind_of(call).mistakes(evidence, actual, model):
        left = expected_call(call, formats, **changed)[evidence.index].used(actual) > 1
        if left.sum() <= UNEXPLAINED * wrong.sum():
            return words
        # A mask that reaches too far back finds the right keys only until their pages are released.
        if call.kind == "attention" and np.any((wrong.mean(axis=(1, 2)) > 0.5) & ~left.any(axis=(1, 2))):
            in_part = in_part or f"{words}, which explains some of the wrong positions"
    return _miswired(evidence) or in_part or _from_the_error(evidence, actual, formats)


def _miswired(evidence: Evidence) -> str | None:
    call = evidence.call
    if call.kind == "rmsnorm" and evidence.read("inputs.residual", evidence.expected.value.shape) is not None:
        return None  # its input is the sum, which has been judged
    for name, right in call.inputs.items():
        given = evidence.read(f"inputs.{name}", right.shape)
        if given is not None and not np.array_equal(given, right, equal_nan=True):
            return f"its input {name} is not the result that should feed it: the wiring is wrong, or it was overwritten"
    return None


def _from_the_error(evidence: Evidence, actual: np.ndarray, formats: Formats) -> str | None:
    kind, expected = evidence.call.kind, evidence.expected
    if kind != "cache_write" and kind_of(evidence.call).discrete:
        return "its inputs are right, but no rounding of the scores gives this choice"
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
    if kind in ("attention", "latent_attention") and relative > FAR_TOO_LARGE:
        return f"the result is {relative:,.0f} times too large, as if the cache were read in another dtype or unscaled"
    since = "were stored rightly, so they have been overwritten, or it reads the wrong ones, or weighs them"
    if kind == "attention":
        return f"the keys and values {since} wrongly"
    if kind == "latent_attention":
        return f"the latents {since} or merges them wrongly"
    return "its input is right, so its weights or its arithmetic are wrong" if evidence.call.weights else None
