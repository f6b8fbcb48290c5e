"""The error budget of attention.

With weights p, values v and output o, an error e_j in score j moves o by p_j (v_j - o) e_j, and a relative error e_j
in weight j alone moves it by p_j v_j e_j. Independent errors add in squares:

    spread(o)^2 = (u_out o)^2                       the output is stored
                + u_p^2 sum p^2 v^2                 the weights are rounded for the second product
                + sum p^2 (v - o)^2 sigma^2         the scores are off by sigma; see `_score_variance`
                + a^2 (o^2 + sum p^2 v^2)           float32 sums, the normaliser, dequantised values
                + sum t^2 v^2 + (BOUNDED sum t v)^2 weights lose t to underflow; see `_underflow`

A rounded query also shifts all of a row's scores together, by a variance that Jensen's inequality bounds by
sum p sigma^2. Among the keys such a shift cancels. It moves the LSE, and it moves the keys against a sink, which is
the same as an error in the sink.
"""

from dataclasses import dataclass

import numpy as np

from trueup.budgets.core import BOUNDED, FLUSHED, U32, Expected, accumulation, floor
from trueup.dtypes import FP8
from trueup.precision import STANDARD, Precision
from trueup_reference.rounding import underflow_error, unit_roundoff
from trueup_reference.softmax_attention import Block, Options, attention_blocks, head_groups, key_blocks

TF32 = 2.0**-10  # 10 stored bits, and tensor cores truncate the rest
FAST_TANH = 2.0**-11  # the documented relative error of PTX's tanh.approx.f32
FAST_EXP = 4 * U32  # ex2.approx is within two units in the last place
SECANT = 4.5  # in sigma: 7.5 standard deviations of the difference of two scores
FP8_WEIGHT_GAIN = 256  # weights are at most 1, so an honest fp8 kernel scales them up to use the format's range


@dataclass(frozen=True)
class Roundoff:
    """The largest error at each place where an honest kernel rounds. Relative, but for the two underflows."""

    output: float
    query: float
    key: float
    key_shared: float
    score: float
    tanh: float
    sink: float
    weight: float
    value: float
    query_underflow: float
    weight_underflow: float

    @classmethod
    def of(cls, dtype: str, kv_dtype: str, options: Options, precision: Precision) -> "Roundoff":
        u = unit_roundoff(dtype)
        tf32 = TF32 if "tf32" in precision and dtype == "fp32" else 0.0
        fp8 = "fp8" in precision and kv_dtype in FP8
        operand = unit_roundoff(kv_dtype) if fp8 else max(u, tf32)
        dequantised_key = 0.0 if options.k_scale is None else u
        return cls(
            output=u,
            query=operand,  # pre-scaled, or cast
            key=max(tf32, dequantised_key),
            # Stored keys of one mantissa round alike, so a score's products form only 1 / (2 u_kv) independent groups.
            # And a k_scale that is itself rounded moves the whole score by at most u.
            key_shared=dequantised_key * (2 * unit_roundoff(kv_dtype) + BOUNDED**2) ** 0.5,
            score=u if "scores16" in precision else 0.0,
            tanh=FAST_EXP if dtype == "fp32" else FAST_TANH,
            sink=unit_roundoff("bf16" if dtype == "fp32" else dtype) if "sinks16" in precision else 0.0,
            weight=operand,
            value=max(tf32, 0.0 if options.v_scale is None else u),
            query_underflow=underflow_error(kv_dtype if fp8 else dtype),
            weight_underflow=underflow_error(kv_dtype) / FP8_WEIGHT_GAIN if fp8 else floor(dtype),
        )


def expected_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    options: Options,
    dtype: str,
    kv_dtype: str | None = None,
    precision: Precision = STANDARD,
) -> tuple[Expected, Expected]:
    """The output and the LSE of one sequence, for inputs that are already rounded. Shapes are the reference's."""
    roundoff = Roundoff.of(dtype, kv_dtype or dtype, options, precision)
    out, out_spread = np.empty((2, *q.shape[:2], v.shape[-1]))
    lse, lse_spread = np.empty((2, *q.shape[:2], 1))
    for heads, (queries, keys, values, theirs) in head_groups(q, k, v, options):
        for block in attention_blocks(queries, keys, values, theirs):
            out_variance, lse_variance = _variances(block, keys[block.keys], values[block.keys], theirs, roundoff)
            place = block.queries, heads
            out[place], lse[place] = block.by_query(block.out), block.by_query(block.lse)
            out_spread[place] = block.by_query(np.sqrt(out_variance + floor(dtype) ** 2))
            lse_spread[place] = block.by_query(np.sqrt(lse_variance))
    return Expected(out, out_spread, dtype), Expected(lse[..., 0], lse_spread[..., 0], "fp32")


def _score_variance(block: Block, k: np.ndarray, options: Options, roundoff: Roundoff) -> np.ndarray:
    """sigma^2 for each score s = scale * sum_d q_d k_d.

    Rounding q or k moves each product independently, and the float32 sum adds its own error. A softcap passes these
    on times its slope, and adds the error of a fast tanh: relative on hardware, absolute when built from exp.
    """
    summed = float(accumulation(k.shape[-1])) ** 2
    relative = roundoff.query**2 + roundoff.key**2 + summed
    # A query may underflow before or after it is scaled.
    query_variance = relative * (options.scale * block.q) ** 2 + (max(1, options.scale) * roundoff.query_underflow) ** 2
    variance = np.concatenate([query_variance @ (part * part).mT for _, part in key_blocks(k, options.k_scale)], -1)
    # 16-bit scores are rounded after the product and again after the scale.
    variance += (summed + roundoff.key_shared**2 + 2 * roundoff.score**2) * np.square(block.uncapped)
    if options.softcap is not None:
        # The steepest slope that the error can reach, since tanh is far from linear over a large one.
        nearest = np.maximum(np.abs(block.uncapped) - 3 * np.sqrt(variance), 0)
        variance *= np.square(1 - np.square(np.tanh(nearest / options.softcap)))
        variance += (roundoff.tanh**2 + 2 * roundoff.score**2 + 4 * U32**2) * np.square(block.scores)
        variance += (FAST_EXP * options.softcap) ** 2
    return variance + (FAST_EXP**2 + (2 * U32 * block.lse) ** 2)


def _variances(
    block: Block, k: np.ndarray, v: np.ndarray, options: Options, roundoff: Roundoff
) -> tuple[np.ndarray, np.ndarray]:
    p, o = block.weights, block.out
    score_variance = _score_variance(block, k, options, roundoff)
    sink_weight = np.exp(block.sinks - block.lse)
    sink_variance = (roundoff.sink + 2 * U32) ** 2 * np.square(np.where(sink_weight > 0, block.sinks, 0.0))
    # Float32 sums over the keys, and a normaliser that may pass through a float32 LSE.
    summed = accumulation(block.seen) ** 2 + FAST_EXP**2 + (2 * U32 * block.lse) ** 2

    weight_error = _weight_error(score_variance)
    shift_variance = np.vecdot(p, score_variance)[..., None]
    against_sink = sink_variance + shift_variance / np.maximum(p.sum(-1, keepdims=True), FLUSHED)
    # No weight moves by more than 1. The cap lies well past that, and keeps the expansion below from cancelling.
    moved = np.square(np.minimum(p * weight_error, 1e3))
    lost = _underflow(p, roundoff)
    on_squares = moved + (roundoff.weight**2 + roundoff.value**2 + summed) * np.square(p)
    on_squares += np.square(lost)
    on_values = np.concatenate([moved, lost], axis=1)
    squares, values = np.zeros_like(o), np.zeros((*on_values.shape[:2], o.shape[-1]))
    for keys, part in key_blocks(v, options.v_scale):
        values += on_values[..., keys] @ part
        squares += on_squares[..., keys] @ (part * part)
    rows = o.shape[1]
    # The sink is one more key, whose value is 0.
    all_moved = moved.sum(-1, keepdims=True) + np.square(sink_weight * _weight_error(against_sink)).clip(max=1e6)
    out_variance = np.maximum(squares - 2 * o * values[:, :rows] + o * o * all_moved, 0)
    out_variance += (roundoff.output**2 + roundoff.value**2 + summed) * o * o
    out_variance += np.square(BOUNDED * values[:, rows:])

    # A kernel may sum the weights after it has rounded them.
    rounded_sum = BOUNDED * (roundoff.weight + lost.sum(-1, keepdims=True))
    lse_variance = shift_variance + sink_weight * sink_variance + rounded_sum**2 + summed
    # The LSE moves by log sum p exp(e). Beyond its linear part, a key of little weight can rise to the top.
    risen = SECANT * np.vecdot(p, weight_error - np.sqrt(score_variance))[..., None]
    lse_variance += np.square(np.log1p(risen) / SECANT)
    return out_variance, lse_variance


def _underflow(p: np.ndarray, roundoff: Roundoff) -> np.ndarray:
    """What each weight may lose: half a subnormal step of its format, or all of it if a float32 total absorbs it.

    Normalised weights are the smaller kind, so this also bounds a kernel that rounds them before it normalises.
    """
    return np.where(p < U32 / 2, p, np.minimum(p, roundoff.weight_underflow))


def _weight_error(score_variance: np.ndarray) -> np.ndarray:
    """The relative error of exp(s): sigma while that is small, and else a secant, since exp is convex.

    A weight depends on the difference of two scores, whose errors multiply.
    """
    sigma = np.sqrt(score_variance)
    if sigma.max() < 0.02:
        return sigma
    return np.expm1(np.minimum(SECANT * sigma, 200.0)) / SECANT
