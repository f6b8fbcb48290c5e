"""The error budget of the recurrences: the gated delta rule, KDA and Mamba-2. `Scan` has their common form.

The state is float32. A kernel may go token by token, or in chunks of any length that start anywhere, and may round
each operand of a chunk's matrix products to the dtype. With r the relative error of one rounding, S the state, w_s the
value that token s writes under its key k_s, and d the decay since then, a read of the state by x has these errors:

    held(x)   = sum_c x_c^2 (M_c + V_c)     x, the state at a chunk's start and each decayed key are rounded
                M = max_s (d S_s)^2,  V = sum_s (d k_s w_s)^2
    spread^2  = 2 r^2 (out^2 + held(q) + sum_s (q . z_s)^2 E_s + sum_{s in the chunk} (q . d k_s)^2 E_s)

E_s is the squared size of what is rounded on the way to w_s, and z_s is what remains of k_s. For Mamba z = d k and
E = w^2, and the last sum is a part of the one before. The delta rule erases along each new key, so that
z <- z - gain (z . k) k, but it does not correct the rounding errors of its own chunk: hence the last sum, over CHUNK
tokens. It finds w by a triangular solve on v - S k, where S is the state at the chunk's start:

    own_s = gain_s^2 (v_s^2 + held(k_s) + the largest (d S_j k_s)^2 of the last CHUNK tokens j)
    E_s   = own_s + gain_s^2 sum_j (k_s . z_j)^2 own_j

Some operands are rounded twice, such as a key that is normalised and then decayed: hence the factor 2. The last state
has the same errors channel by channel, except that what is only carried over keeps float32's precision. Equal tokens
round alike, so there the square of all that the call wrote stands in for M.

r is the dtype's unit roundoff together with these float32 errors. Sums run over dk channels or LONGEST tokens. A decay
is the exponential of a difference of two running sums of up to LONGEST logarithms, each off by U32 times its size.
Token by token, each factor is off by 4 U32, and by rate * U32 more if softplus is log(1 + exp), which loses U32
absolutely; errors of one sign add up for as long as the state remembers. Mamba's gain has that absolute error too.
Operands may underflow, which matters in float16: each then meets an undecayed partner, and those of equal tokens
add up.
"""

import math
from itertools import islice

import numpy as np

from trueup.budgets.attention import TF32
from trueup.budgets.core import BOUNDED, U32, Expected, accumulation, floor
from trueup.precision import STANDARD, Precision
from trueup_reference.recurrences import Scan
from trueup_reference.rounding import unit_roundoff

CHUNK = 64  # tokens of a triangular solve; twice as many fit in the headroom
LONGEST = 256
_BLOCK = 64  # tokens that meet all earlier ones in one product; it has no bearing on the budget


def _memory(log_decay: np.ndarray) -> np.ndarray:
    """[heads, 1]: the most tokens over which a head's errors add up."""
    reach, most = np.zeros(log_decay.shape[1:]), np.zeros(log_decay.shape[1:])
    for decay in np.exp(log_decay):
        reach = decay * reach + 1
        np.maximum(most, reach, out=most)
    return most.max(-1, keepdims=True)


def _float32_error(scan: Scan, memory: np.ndarray) -> np.ndarray:
    """[heads, 1], relative."""
    running = np.cumsum(scan.rate * scan.interval, axis=0)
    running[LONGEST:] -= running[:-LONGEST].copy()
    exponent = 2 * running.max(axis=(0, 2), initial=0)[:, None]
    sums = accumulation(scan.k.shape[2]) ** 2 + accumulation(min(len(scan.k), LONGEST)) ** 2
    return np.sqrt(sums + U32**2 * (8**2 + exponent**2 + (BOUNDED * (4 + scan.rate) * memory) ** 2))


def _read(keys: np.ndarray, x: np.ndarray) -> np.ndarray:
    """[heads, tokens, 1], for keys [heads, tokens, dk] and x [heads, dk]."""
    return keys @ x[:, :, None]


def _overlaps(scan: Scan, block: slice, remaining: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(gain k . z)^2 and (q . z)^2, each [heads, the block's tokens, tokens so far]. Carries z through the block.

    Earlier tokens' z all change by one linear map, so the rows of an identity matrix go through in their place.
    """
    (heads, _, dk), first, count = remaining.shape, block.start, block.stop - block.start
    basis = dk if first else 0
    rows = np.zeros((heads, basis + count, dk))
    rows[:, :basis] = np.eye(basis, dk)
    reads = np.zeros((2, heads, count, basis + count))
    for nth, now in enumerate(range(first, block.stop)):
        k, before = scan.k[now], rows[:, : basis + nth]
        before *= np.exp(-scan.rate * scan.interval[now])[:, None]
        if scan.corrects:
            erased = scan.gain[now][:, None] * _read(before, k)
            before -= erased * k[:, None]
            reads[0, :, nth, : basis + nth] = erased[..., 0]
        rows[:, basis + nth] = k
        reads[1, :, nth, : basis + nth + 1] = _read(rows[:, : basis + nth + 1], scan.q[now])[..., 0]
    if first:
        reads = np.concatenate([reads[..., :dk] @ remaining[:, :first].mT, reads[..., dk:]], axis=-1)
        remaining[:, :first] = remaining[:, :first] @ rows[:, :dk]
    remaining[:, block] = rows[:, basis:]
    by_key, by_query = np.square(reads, out=reads)
    return by_key, by_query


def expected_scan(
    scan: Scan, state: np.ndarray | None = None, *, dtype: str, precision: Precision = STANDARD
) -> tuple[Expected, Expected]:
    """The output and the last state of one request that starts from `state`, for inputs that are already rounded."""
    (tokens, heads, dk), dv = scan.k.shape, scan.v.shape[2]
    state = scan.empty_state if state is None else state.astype(np.float64)
    log_decay = -scan.rate * scan.interval
    memory, survivor = _memory(log_decay), state * np.exp(log_decay.sum(0))[:, None]
    fine = _float32_error(scan, memory)
    tf32 = 2 * TF32 if "tf32" in precision and dtype == "fp32" else 0.0
    relative = 2 * (unit_roundoff(dtype) ** 2 + tf32**2 + fine**2)  # squared, as is all below

    largest, summed, peak = state * state, np.zeros_like(state), np.abs(state).max(-1)  # M and V
    remaining, decayed = np.zeros((2, heads, tokens, dk))  # z and d k
    written, own, sizes = np.zeros((3, heads, tokens, dv))
    out, variance = np.zeros((2, tokens, heads, dv))
    steps = scan.steps(state)
    for first in range(0, tokens, _BLOCK):
        block = slice(first, min(first + _BLOCK, tokens))
        by_key, by_query = _overlaps(scan, block, remaining)
        for now, (new, state, out[now]) in enumerate(islice(steps, _BLOCK), first):
            q, k, v, gain = scan.q[now], scan.k[now], scan.v[now], scan.gain[now]
            recent, decay = slice(max(0, now - CHUNK), now + 1), np.exp(log_decay[now])[:, None]
            largest *= decay * decay
            summed *= decay * decay
            written[:, now] = new
            if scan.corrects:
                decayed[:, recent] *= decay
                decayed[:, now] = k
                since = np.cumsum((_read(decayed[:, recent], k) * written[:, recent])[:, ::-1], axis=1)
                recalled = np.square(_read(state, k).mT - since).max(1)
                own[:, now] = gain * gain * (v * v + _read(largest + summed, k * k)[..., 0] + recalled)
                by_query[:, now - first, recent] += np.square(_read(decayed[:, recent], q)[..., 0])
            else:
                sizes[:, now] = new * new + memory * (U32 * v) ** 2 / relative
            np.maximum(largest, state * state, out=largest)
            summed += (new * new)[:, :, None] * (k * k)[:, None]
            variance[now] = _read(largest + summed, q * q)[..., 0]
        if scan.corrects:
            sizes[:, block] = own[:, block] + by_key @ own[:, : block.stop]
        variance[block] += (by_query @ sizes[:, : block.stop]).swapaxes(0, 1)

    for each in (np.abs(state).max(-1), np.abs(written).max(1, initial=0), np.abs(scan.v).max(0, initial=0)):
        peak = np.maximum(peak, each)
    lengths = sum(np.sum(each * each, -1, keepdims=True).max(0, initial=0) for each in (scan.q, scan.k))
    terms = min(tokens, LONGEST) + dk + (BOUNDED * memory) ** 2
    underflow = floor(dtype) ** 2 * terms * (1 + peak * peak) * (1 + lengths)
    variance = relative * (variance + out * out + np.square(scan.skip * scan.v)) + underflow
    summed += sizes.mT @ (remaining * remaining) + sizes[:, -CHUNK:].mT @ np.square(decayed[:, -CHUNK:])
    summed += np.square(state - survivor)
    carried = relative[..., None] * summed + 2 * fine[..., None] ** 2 * largest + underflow[..., None]
    return Expected(out, np.sqrt(variance), dtype), Expected(state, np.sqrt(carried), "fp32")


def rough_scan(scan: Scan, *, dtype: str) -> Expected:
    """Several times as fast: a head's mean square stands in for the sums of squares."""
    out = scan.outputs()
    relative = np.hypot(unit_roundoff(dtype), _float32_error(scan, _memory(-scan.rate * scan.interval)))
    squares = out * out
    return Expected(out, math.sqrt(2) * relative * np.sqrt(squares + squares.mean(-1, keepdims=True)), dtype)
