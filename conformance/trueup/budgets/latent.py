"""The error budget of latent attention, from the queries and the cached latents c to each head's output.

With a head's up-projections K and V, the *expanded* route rounds the keys k = K c and the values v = V c, and may round
the results of several runs of keys before it merges them. The *absorbed* route rounds the query b = K'q, and the mixed
latent m = sum p c before it meets V. A row may take either, so each term is the larger of the two, or their sum where
that costs little. As in budgets/attention.py, an error sigma in a score moves the output o by p (v - o) sigma:

    sigma^2  = scale^2 ((u^2 + u_q^2) max(sum q^2 k^2, sum b^2 c^2)    k or b is rounded, and so is the kernel's query
                        + u_q^2 sum q_rope^2 k_rope^2
                        + (u^2 + a^2) sum q^2 K^2 c^2)                 K or c is dequantised, and k or b is summed
    spread^2 = sum p^2 (v - o)^2 sigma^2
             + (u^2 + u_p^2 + a^2) sum p^2 v^2                         v is rounded, and so are the weights
             + (u^2 + a^2) V^2 (m^2 + sum p^2 c^2)                     m is rounded, or V or c is dequantised
             + (u^2 + a^2) o^2 + (BOUNDED u sum p |v|)^2               the result, and those of the runs
             + what the weights lose to underflow

The last square is a hard bound, whatever the runs are. It assumes that they are merged in float32.
"""

import numpy as np

from trueup.budgets.attention import FAST_EXP, SECANT, Roundoff
from trueup.budgets.core import BOUNDED, U32, Expected, accumulation, floor
from trueup.budgets.index_topk import among
from trueup.precision import STANDARD, Precision
from trueup_reference.parts.sparse import causal_blocks
from trueup_reference.softmax_attention import Options


def expected_latent_attention(
    q: np.ndarray,
    q_rope: np.ndarray,
    latent: np.ndarray,
    k_rope: np.ndarray,
    weight: np.ndarray,
    scale: float,
    chosen: np.ndarray | None = None,
    *,
    dtype: str,
    kv_dtype: str,
    precision: Precision = STANDARD,
) -> Expected:
    """For one sequence, with the reference's shapes. `latent` and `k_rope` are what the cache holds, dequantised."""
    (tokens, heads, nope), c, shared = q.shape, latent[:, 0], k_rope[:, 0]
    roundoff = Roundoff.of(dtype, kv_dtype, Options(scale), precision)
    u2, cast = roundoff.output**2, roundoff.query**2 + roundoff.key**2
    summed = float(accumulation(c.shape[1] + shared.shape[1])) ** 2
    out, variance = np.empty((2, tokens, heads, len(weight) // heads - nope))
    for head, up in enumerate(weight.reshape(heads, -1, c.shape[1])):
        k_up, v_up = up[:nope], up[nope:]
        all_k, all_v, all_c2 = c @ k_up.T, c @ v_up.T, c * c
        all_terms = all_c2 @ (v_up * v_up).T  # of each value's sum
        for rows, causal in causal_blocks(tokens, 1):
            k, v, c2, terms, turned = (each[: rows.stop] for each in (all_k, all_v, all_c2, all_terms, shared))
            seen = causal if chosen is None else among(chosen[rows], rows.stop)
            own, own_turned = scale * q[rows, head], scale * q_rope[rows, head]
            scores = own @ k.T + own_turned @ turned.T
            peak = scores.max(-1, keepdims=True, where=seen, initial=-1e30)
            p = np.exp(np.where(seen, scores - peak, -np.inf))
            total = np.maximum(p.sum(-1, keepdims=True), 1)
            p /= total
            o = out[rows, head] = p @ v

            products = np.maximum(own**2 @ (k * k).T, (own @ k_up) ** 2 @ c2.T)
            sigma2 = (u2 + cast + summed) * products + (cast + summed) * (own_turned**2 @ (turned * turned).T)
            sigma2 += (u2 + summed) * (own**2 @ k_up**2 @ c2.T) + (summed + 2 * roundoff.score**2) * scores**2
            sigma2 += (max(1, scale) * roundoff.query_underflow) ** 2 * (c2.sum(-1) + (turned * turned).sum(-1))
            exponential = FAST_EXP**2 + (2 * U32 * (peak + np.log(total)).clip(-1e6)) ** 2
            error = np.expm1(np.minimum(SECANT * np.sqrt(sigma2 + exponential), 200)) / SECANT  # exp is convex
            moved = np.minimum(p * error, 1e3) ** 2
            from_scores = moved @ (v * v) - 2 * o * (moved @ v) + o * o * moved.sum(-1, keepdims=True)

            stored = u2 + summed + accumulation(seen.sum(-1, keepdims=True)) ** 2 + exponential + roundoff.value**2
            from_values = (stored + roundoff.weight**2) * (p * p @ (v * v)) + stored * o * o
            from_latents = stored * ((p @ c[: rows.stop]) ** 2 @ (v_up * v_up).T + p * p @ terms)
            lost = np.where(p < U32 / 2, p, np.minimum(p, roundoff.weight_underflow))
            bounded = BOUNDED * ((roundoff.output * p + lost) @ np.abs(v) + floor(dtype) * (2 + np.abs(v_up).sum(-1)))
            variance[rows, head] = from_scores.clip(0) + from_values + from_latents + bounded**2
    return Expected(out, np.sqrt(variance), dtype)
