"""The gated delta rule in steps, each of which a fault or an honest variation replaces."""

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, DROPPED, FORMULA, PHASE, PRECISION, SNAPSHOT
from trueup.faults import honest, planted
from trueup.faults._scans import Chunked, Stepwise


class Delta(Stepwise):
    corrects = True
    eps = 1e-6

    def __call__(
        self,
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
    ) -> Tensor:
        q, k = (self.spread(each, v.shape[1]) for each in (q, k))
        q, k = (each / (each.square().sum(-1, keepdim=True) + self.eps).sqrt() for each in (q, k))
        log_decay = -A_log.exp()[:, None] * self.intervals(torch.atleast_3d(a.float() + dt_bias))
        rows = v, q * q.shape[-1] ** -0.5, k, log_decay, b.sigmoid().float()[..., None]
        return self.each_request(rows, state, q_lens, read_slots, write_slots).to(v.dtype)

    def intervals(self, raw: Tensor) -> Tensor:
        return self.softplus(raw)


@honest
class TokenByToken(Delta):
    """In float32, but for a gain in the dtype, and with log(1 + exp) for the softplus."""

    def softplus(self, x: Tensor) -> Tensor:
        return torch.where(x > 20, x, (1 + x.exp()).log())


@honest
class RoundedChunksOf64(Chunked, Delta):
    """Rounds every operand of its products, some of them twice."""


@honest
class RoundedChunksOf128(Chunked, Delta):
    """The same with twice the usual chunk."""

    size = 128


@planted(SNAPSHOT)
class OverwritesWhatItRead(Delta):
    """The last state also goes to the slot that was read, which may be a snapshot."""

    def finish(self, state: Tensor, source: int, target: int, last: Tensor) -> None:
        state[source] = state[target] = last


@planted(PHASE)
class PromptsStartFromZeros(Delta):
    """A request of several tokens is taken for a new one."""

    def start(self, state: Tensor, source: int, target: int, length: int) -> Tensor:
        return state[source] * (length == 1)


@planted(PRECISION)
class StateInBfloat16(Delta):
    """The state is stored rounded to bfloat16."""

    def finish(self, state: Tensor, source: int, target: int, last: Tensor) -> None:
        state[target] = last.bfloat16()


@planted(PRECISION)
class DividesByTheDecay(Chunked, Delta):
    """The decay between two tokens is a quotient of two decays, which underflow."""

    def between(self, running: Tensor) -> Tensor:
        return running.exp()[:, :, None] / running.exp()[:, None]


@planted(BOUNDARY)
class SolveStopsAt16(Chunked, Delta):
    """The triangular solve inverts only its diagonal blocks of 16 tokens."""

    def solved(self, lower: Tensor) -> Tensor:
        block = torch.arange(lower.shape[1], device=lower.device) // 16
        return super().solved(lower * (block[:, None] == block))


@planted(FORMULA)
class NormalisesWithoutEps(Delta):
    """Queries and keys are divided by their exact length."""

    eps = 0.0


@planted(DROPPED)
class OneDecayForAllChannels(Delta):
    """KDA runs with each head's first decay."""

    def intervals(self, raw: Tensor) -> Tensor:
        return self.softplus(raw[..., :1])
