"""The operations of recurrent layers, in plain torch. docs/reference/operations.md has the contracts.

With `single_tokens` they never wait for the device. Otherwise they read the lengths, and take prompts one by one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

GATES = ("silu", "sigmoid")
_CHUNK, _CHUNK_PER_CHANNEL = 64, 16  # with a decay for each channel, a chunk's decays are [chunk, chunk, dk]

# From the states of some requests and their inputs, to their outputs and their last states.
Advance = Callable[..., tuple[Tensor, Tensor]]


def require_gate(activation: str) -> None:
    if activation not in GATES:
        raise ValueError(f"activation must be one of {', '.join(GATES)}, not {activation!r}")


def _by_request(
    out: Tensor,
    inputs: Sequence[Tensor],
    state: Tensor,
    requests: tuple[Tensor, Tensor, Tensor],  # lengths, read slots and write slots
    single_tokens: bool,
    step: Advance,  # one token of each of many requests
    prompt: Advance,  # many tokens of one
) -> Tensor:
    q_lens, read, write = (each.long() for each in requests)
    if not len(out):
        return out
    if single_tokens:
        live, rows = q_lens > 0, q_lens.cumsum(0) - 1
        stepped, after = step(state[read], *(each[rows] for each in inputs))
        state[write] = torch.where(live.view(-1, *[1] * (state.ndim - 1)), after, state[write])
        owners = (torch.arange(len(out), device=out.device)[:, None] > rows).sum(1)
        return stepped[owners.clamp(max=len(rows) - 1)].to(out.dtype)
    lengths = q_lens.tolist()
    if 1 in lengths:
        single = q_lens == 1
        rows = q_lens.cumsum(0)[single] - 1
        stepped, state[write[single]] = step(state[read[single]], *(each[rows] for each in inputs))
        out[rows] = stepped.to(out.dtype)
    for end, length, source, target in zip(accumulate(lengths), lengths, read.tolist(), write.tolist(), strict=True):
        if length > 1:
            own = slice(end - length, end)
            out[own], state[target] = prompt(state[source], *(each[own] for each in inputs))
    return out


def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    q_lens: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    bias: Tensor | None = None,
    single_tokens: bool = False,
) -> Tensor:
    taps = weight.T.float().contiguous()

    def prompt(before: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens are the last axis but one."""
        rows, count = torch.cat([before, new], -2), new.shape[-2]
        total = rows.narrow(-2, 0, count) * taps[0]
        for tap in range(1, len(taps)):
            total.addcmul_(rows.narrow(-2, tap, count), taps[tap])
        return functional.silu(total if bias is None else total + bias), rows[..., count:, :]

    def step(before: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        out, after = prompt(before, new[:, None])
        return out[:, 0], after

    return _by_request(x.new_zeros(x.shape), [x], state, (q_lens, read_slots, write_slots), single_tokens, step, prompt)


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str = "silu", gate_first: bool = False
) -> Tensor:
    require_gate(activation)
    opened = functional.silu(gate.float()) if activation == "silu" else gate.float().sigmoid()
    normed = functional.rms_norm(x * opened if gate_first else x.float(), x.shape[-1:], eps=eps) * weight
    return (normed if gate_first else normed * opened).to(x.dtype)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    q_lens: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    per_channel: bool = False,
    single_tokens: bool = False,
) -> Tensor:
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q.float(), k.float()))
    interval = functional.softplus(a.float() + dt_bias)
    log_decay = -A_log.exp()[:, None] * (interval if per_channel else interval[..., None])
    inputs = q * q.shape[-1] ** -0.5, k, v.float(), log_decay, b.float().sigmoid()[..., None]
    scan, requests = _Scan(corrects=True), (q_lens, read_slots, write_slots)
    return _by_request(v.new_zeros(v.shape), inputs, state, requests, single_tokens, scan.step, scan.prompt)


def mamba2(
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    A_log: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    q_lens: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    dt_limit: tuple[float, float] | None = None,
    single_tokens: bool = False,
) -> Tensor:
    interval = functional.softplus(dt.float() + dt_bias).clamp(*dt_limit or (0, math.inf))[..., None]
    wide = x.float()
    inputs = C.float(), B.float(), wide, -A_log.exp()[:, None] * interval, interval
    scan, requests = _Scan(corrects=False), (q_lens, read_slots, write_slots)
    out = _by_request(wide.new_zeros(x.shape), inputs, state, requests, single_tokens, scan.step, scan.prompt)
    return out.addcmul_(wide, D[:, None]).to(x.dtype)


@dataclass(frozen=True)
class _Scan:
    """S = S * decay + written k^T and out = S q, where written = gain * v, or gain * (v - S k) if it `corrects`.

    Inputs are float32 [rows, heads, width]. q and k may have fewer heads, and the decay and the gain a width of 1.
    """

    corrects: bool

    def step(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, gain: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`state` is a copy, and is changed in place."""
        q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], 1)[..., None, :] for each in (q, k))
        state *= log_decay.exp()[..., None, :]
        written = gain * (v - (k @ state.mT)[..., 0, :] if self.corrects else v)
        return (q @ state.addcmul_(written[..., None], k).mT)[..., 0, :], state

    def prompt(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outs, size = [], _CHUNK if inputs[3].shape[-1] == 1 else _CHUNK_PER_CHANNEL
        for chunk in zip(*(each.transpose(0, 1).split(size, 1) for each in inputs), strict=True):
            out, state = self._chunk(state, *chunk)
            outs.append(out.transpose(0, 1))
        return torch.cat(outs), state

    def _chunk(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, gain: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Heads come first here. Every exponent is at most 0, so nothing overflows however fast the decay."""
        q, k = (each.repeat_interleave(len(v) // len(each), 0) for each in (q, k))
        since_start = log_decay.cumsum(1)
        between = _decay(since_start[:, :, None] - since_start[:, None])  # [heads, reader, writer, 1 or dk]

        def overlaps(readers: Tensor) -> Tensor:
            if between.shape[-1] == 1:
                return (readers @ k.mT * between[..., 0]).tril()
            return (between * k[:, None] @ readers[..., None])[..., 0].tril()

        kept = _decay(since_start)
        written = gain * (v - k * kept @ state.mT if self.corrects else v)
        if self.corrects:  # each token also corrects what those before it in the chunk wrote
            written = torch.linalg.solve_triangular(gain * overlaps(k), written, upper=False, unitriangular=True)
        out = q * kept @ state.mT + overlaps(q) @ written
        return out, state * kept[:, -1:] + written.mT @ (k * between[:, -1])


def _decay(exponent: Tensor) -> Tensor:
    """Exactly 0 below 2^-100, since a CPU is slow on subnormal numbers."""
    return exponent.clamp(-70, 0).exp().masked_fill_(exponent < -70, 0)


@dataclass(frozen=True)
class RecurrentOps:
    """Their fields of `Ops`."""

    causal_conv: Callable[..., Tensor] = causal_conv
    delta_rule: Callable[..., Tensor] = delta_rule
    mamba2: Callable[..., Tensor] = mamba2
    gated_norm: Callable[..., Tensor] = gated_norm
