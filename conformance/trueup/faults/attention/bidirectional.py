"""Faults of encoder-only attention and cross-attention."""

from dataclasses import replace

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, PHASE, UNUSED
from trueup.faults import planted
from trueup.faults.attention.flash import Flash, Request


@planted(PHASE)
class CausalMaskInEncoder(Flash):
    """A batch without any cached prefix goes to a prefill kernel, which is causal whatever the flag says."""

    def visible(self, request: Request) -> Tensor:
        call = request.call
        whole = len(call.q_lens) > 1 and torch.equal(call.q_lens, call.kv_lens)
        return super().visible(replace(request, call=replace(call, causal=True)) if whole else request)


@planted(BOUNDARY)
class EncoderSkipsLaterTiles(Flash):
    """Without a mask, the loop over keys still ends with the query's own tile of 256."""

    def visible(self, request: Request) -> Tensor:
        query, key = self.positions(request)
        return super().visible(request) & (key // 256 <= query // 256)


@planted(BOUNDARY)
class CrossQueriesCutToKeys(Flash):
    """The grid is sized by the keys, so queries beyond their number are never computed."""

    def store(self, request: Request, out: Tensor) -> Tensor:
        out[:, request.keys :] = 0
        return out


@planted(UNUSED)
class CrossKeysPaddedToQueries(Flash):
    """The prefix's length is clamped at 0, so a request with more queries than keys reads past its keys."""

    def attend(self, request: Request) -> tuple[Tensor, Tensor]:
        room = request.call.page_table.shape[1] * request.call.page_size
        return super().attend(replace(request, keys=min(max(request.new, request.keys), room)))
