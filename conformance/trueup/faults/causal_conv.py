"""The causal convolution in steps, each of which a fault or an honest variation replaces."""

from copy import copy

import torch
from torch import Tensor
from torch.nn import functional

from trueup.detection.kinds import DROPPED, FORMULA, PHASE, SNAPSHOT, STRIDE
from trueup.faults import honest, planted
from trueup.faults._scans import Carried
from trueup.faults._views import as_if_contiguous


class Conv(Carried):
    weight: Tensor
    bias: Tensor | None

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        state: Tensor,
        q_lens: Tensor,
        read_slots: Tensor,
        write_slots: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        call = copy(self)
        x, call.weight, call.bias = self.load(x, weight, bias)
        return call.each_request([x], state, q_lens, read_slots, write_slots).to(x.dtype)

    def load(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        return x, weight, bias

    def run(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.cat([state, *inputs])
        total = self.summed(rows.unfold(0, len(state) + 1, 1))
        return functional.silu(total if self.bias is None else total + self.bias), self.kept(rows, len(state))

    def summed(self, windows: Tensor) -> Tensor:
        return (windows.float() * self.weight).sum(-1)

    def kept(self, rows: Tensor, count: int) -> Tensor:
        return rows[-count:]


@honest
class RoundsEachStep(Conv):
    """The products, their sum and its sum with the bias are each rounded to the dtype."""

    def summed(self, windows: Tensor) -> Tensor:
        return (windows * self.weight).sum(-1)


@planted(SNAPSHOT)
class ShortChunksDropTheHistory(Conv):
    """A chunk of two or more tokens that is shorter than the state pads it with zeros."""

    def kept(self, rows: Tensor, count: int) -> Tensor:
        return rows[-count:] if len(rows) == count + 1 else torch.cat([0 * rows[:count], rows[count:]])[-count:]


@planted(PHASE)
class SingleTokensReadTheWriteSlot(Conv):
    """A request of one token is taken to be decoding in place."""

    def start(self, state: Tensor, source: int, target: int, length: int) -> Tensor:
        return state[target if length == 1 else source]


@planted(FORMULA)
class TapsReversed(Conv):
    """It convolves where it should correlate."""

    def summed(self, windows: Tensor) -> Tensor:
        return super().summed(windows.flip(-1))


@planted(DROPPED)
class BiasIgnored(Conv):
    """The bias is never added."""

    def load(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        return x, weight, None


@planted(STRIDE)
class RowsAssumedPacked(Conv):
    """x is read as if contiguous."""

    def load(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        return as_if_contiguous(x), weight, bias
