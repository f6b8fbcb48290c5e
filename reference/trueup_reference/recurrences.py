"""The operations of recurrent layers, one token at a time. Arrays may come in any float type; results are float64."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from trueup_reference.operations import rmsnorm, sigmoid, silu

GATES = MappingProxyType({"silu": silu, "sigmoid": sigmoid})


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, x)


def causal_sum(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None, before: np.ndarray | None = None
) -> np.ndarray:
    """Each channel of x [tokens, channels] under its own filter, weight [channels, taps], whose last tap is the token.

    `before` [taps - 1, channels] holds the tokens that came before x, or else they are zero.
    """
    channels, taps = weight.shape
    rows = np.concatenate([np.zeros((taps - 1, channels)) if before is None else before, x], dtype=np.float64)
    total = sum(rows[tap : tap + len(x)] * weight[:, tap].astype(np.float64) for tap in range(taps))
    return np.asarray(total if bias is None else total + bias.astype(np.float64))


def gated_norm(
    x: np.ndarray, gate: np.ndarray, weight: np.ndarray, eps: float, activation: str = "silu", gate_first: bool = False
) -> np.ndarray:
    """RMSNorm over the last axis, with the gate applied before it or after it."""
    opened = GATES[activation](gate.astype(np.float64))
    return rmsnorm(x.astype(np.float64) * opened, weight, eps) if gate_first else rmsnorm(x, weight, eps) * opened


@dataclass(frozen=True)
class Scan:
    """Each head keeps a matrix S [dv, dk] that maps keys to values. At each token:

    S = S * decay
    S = S + gain * (v - S k) k^T   if it `corrects`, and else   S + gain * v k^T
    out = S q + skip * v
    """

    q: np.ndarray  # [tokens, heads, dk]
    k: np.ndarray
    v: np.ndarray  # [tokens, heads, dv]
    rate: np.ndarray  # [heads, 1]; decay = exp(-rate * interval)
    interval: np.ndarray  # [tokens, heads, 1 or dk]
    gain: np.ndarray  # [tokens, heads, 1]
    corrects: bool
    skip: np.ndarray | float = 0.0  # [heads, 1]

    @property
    def empty_state(self) -> np.ndarray:
        return np.zeros((*self.v.shape[1:], self.k.shape[2]))

    def steps(self, state: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each token: the value that it writes under its key, the state after it, and its output."""
        for q, k, v, interval, gain in zip(self.q, self.k, self.v, self.interval, self.gain, strict=True):
            state = state * np.exp(-self.rate * interval)[:, None, :]
            written = gain * (v - np.einsum("hvk,hk->hv", state, k) if self.corrects else v)
            state += written[:, :, None] * k[:, None, :]
            yield written, state, np.einsum("hvk,hk->hv", state, q) + self.skip * v

    def outputs(self) -> np.ndarray:
        """[tokens, heads, dv], from the start of a sequence."""
        return np.array([out for _, _, out in self.steps(self.empty_state)]).reshape(self.v.shape)


def _for_each_head(x: np.ndarray, heads: int) -> np.ndarray:
    """Neighbouring heads share their queries and keys."""
    return np.repeat(x.astype(np.float64), heads // x.shape[1], axis=1)


def delta_rule(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, a: np.ndarray, b: np.ndarray, A_log: np.ndarray, dt_bias: np.ndarray
) -> Scan:
    """The gated delta rule (Yang et al., 2025). With a [tokens, heads, dk] for [tokens, heads], it is Kimi's KDA."""
    heads, dk = v.shape[1], k.shape[2]
    q, k = (_for_each_head(each, heads) for each in (q, k))
    q, k = (each / np.sqrt(np.sum(each * each, -1, keepdims=True) + 1e-6) for each in (q, k))
    interval = np.atleast_3d(softplus(a.astype(np.float64) + dt_bias))
    rate, gain = np.exp(A_log.astype(np.float64))[:, None], sigmoid(b.astype(np.float64))[..., None]
    return Scan(q / np.sqrt(dk), k, v.astype(np.float64), rate, interval, gain, corrects=True)


def mamba2(
    x: np.ndarray,
    dt: np.ndarray,
    B: np.ndarray,
    C: np.ndarray,
    A_log: np.ndarray,
    D: np.ndarray,
    dt_bias: np.ndarray,
    dt_limit: tuple[float, float] | None = None,
) -> Scan:
    """The state space layer of Dao and Gu (2024). C is the query, B the key and x the value."""
    interval = softplus(dt.astype(np.float64) + dt_bias).clip(*dt_limit or (0, np.inf))[..., None]
    q, k = (_for_each_head(each, x.shape[1]) for each in (C, B))
    rate, skip = np.exp(A_log.astype(np.float64))[:, None], D.astype(np.float64)[:, None]
    return Scan(q, k, x.astype(np.float64), rate, interval, interval, corrects=False, skip=skip)
