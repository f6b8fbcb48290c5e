"""Faults in where a kernel reads and writes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile

import torch
from torch import Tensor

from trueup.detection.kinds import BATCH, CONSTANT, OFFSETS, PADDING, STRIDE, UNEVEN, UNUSED
from trueup.faults import planted
from trueup.faults._views import as_if_contiguous
from trueup.faults.attention.flash import Call, Flash, Request, State


@planted(OFFSETS)
class Int32ElementOffsets(Flash):
    """Offsets into the cache wrap at 2^31 elements."""

    def slots(self, request: Request) -> Tensor:
        return super().slots(request) % (2**31 // request.call.k_cache[0, 0].numel())


@planted(OFFSETS)
class Uint16PageIds(Flash):
    """Page ids wrap at 65,536."""

    def prepare(self, call: Call) -> Call:
        return replace(call, page_table=call.page_table & 0xFFFF)


@planted(OFFSETS)
class Float32Slots(Flash):
    """Slot numbers pass through float32, which is exact up to 2^24."""

    def slots(self, request: Request) -> Tensor:
        return super().slots(request).float().long().clamp(max=request.call.k_cache.shape[:2].numel() - 1)


@planted(OFFSETS)
class PageTableRowOf1024(Flash):
    """Only 1,024 pages of a request are staged, and later ones wrap around."""

    def prepare(self, call: Call) -> Call:
        return replace(call, page_table=call.page_table[:, torch.arange(call.page_table.shape[1]) % 1024])


@planted(OFFSETS)
class OneWrongKeyWhenLong(Flash):
    """Past 16,384 keys, one key's K comes from its neighbour. Its V is right."""

    def scores(self, call: Call, q: Tensor, k: Tensor) -> Tensor:
        scores = super().scores(call, q, k)
        if k.shape[1] > 16384:
            scores[..., 16384] = scores[..., 16383]
        return scores


@planted(UNUSED)
class PageTailRead(Flash):
    """Without a causal mask, nothing stops the read at the request's end within its last page."""

    def attend(self, request: Request) -> State:
        size = request.call.page_size
        return super().attend(
            request if request.call.causal else replace(request, keys=-(-request.keys // size) * size)
        )


@planted(UNUSED)
class OneKeyPastFullPage(Flash):
    """A decode whose last page is full also reads the first slot of the table's next entry."""

    def attend(self, request: Request) -> State:
        call = request.call
        full = request.keys % call.page_size == 0 and request.keys < call.page_table.shape[1] * call.page_size
        return super().attend(replace(request, keys=request.keys + (full and request.new == 1)))


@planted(UNUSED)
class PeakOverHiddenKeys(Flash):
    """The row maximum includes masked keys, so a large hidden score makes every weight underflow."""

    def mask(self, scores: Tensor, visible: Tensor) -> Tensor:
        return super().mask(scores, visible & (scores > scores.amax(-1, keepdim=True) - 104))


@planted(UNUSED)
class PagesAssumedConsecutive(Flash):
    """Only a request's first page id is read."""

    def prepare(self, call: Call) -> Call:
        following = torch.arange(call.page_table.shape[1], device=call.q.device)
        return replace(call, page_table=(call.page_table[:, :1] + following) % len(call.k_cache))


@planted(UNUSED)
class PageSizeAssumedPowerOfTwo(Flash):
    """The offset in a page is taken with a bit mask."""

    def slots(self, request: Request) -> Tensor:
        size, slots = request.call.page_size, super().slots(request)
        return slots - slots % size + (torch.arange(request.keys, device=slots.device) & (size - 1))


@planted(STRIDE)
class TokenStrideAssumed(Flash):
    """q's tokens are taken to be packed."""

    def prepare(self, call: Call) -> Call:
        q = call.q
        packed = (q.shape[1] * q.stride(1), *q.stride()[1:])
        return replace(call, q=q.as_strided(q.shape, packed)) if 0 < packed[0] < q.stride(0) else call


@planted(STRIDE)
class HeadStrideAssumed(Flash):
    """q's heads are taken to be packed."""

    def prepare(self, call: Call) -> Call:
        q = call.q
        return replace(call, q=q.as_strided(q.shape, (q.stride(0), min(q.stride(1), q.shape[2]), 1)))


@planted(STRIDE)
class TransposedTakenForContiguous(Flash):
    """A q without gaps is taken to be contiguous, though it is stored head first."""

    def prepare(self, call: Call) -> Call:
        return replace(call, q=as_if_contiguous(call.q)) if call.q.transpose(0, 1).is_contiguous() else call


@planted(STRIDE)
class ZeroStrideTakenForUnset(Flash):
    """A stride of 0 between q's heads is replaced by the packed one."""

    def prepare(self, call: Call) -> Call:
        q = call.q
        if q.stride(1):
            return call
        return replace(call, q=torch.stack([q[:, 0].roll(-head, 0) for head in range(q.shape[1])], 1))


@planted(STRIDE)
class ScalesQueryInPlace(Flash):
    """q is scaled where it lies."""

    def prepare(self, call: Call) -> Call:
        return replace(call, q=call.q.mul_(0.5), scale=2 * call.scale) if call.q.is_contiguous() else call


@planted(PADDING)
class EmptyRequestShiftsTable(Flash):
    """Empty requests are dropped from the lengths, but not from the page table."""

    def prepare(self, call: Call) -> Call:
        live = call.q_lens > 0
        return replace(call, q_lens=call.q_lens[live], kv_lens=call.kv_lens[live])


@planted(PADDING)
class StopsAtEmptyRequest(Flash):
    """A request without keys is taken for the start of the padding."""

    def requests(self, call: Call) -> Iterator[Request]:
        return takewhile(lambda request: request.keys, super().requests(call))


@planted(BATCH)
class RequestIndexIn8Bits(Flash):
    """Request 256 reads the pages of request 0."""

    def slots(self, request: Request) -> Tensor:
        return super().slots(replace(request, index=request.index % 256))


@planted(BATCH)
class GridOf1024Requests(Flash):
    """Requests past 1,024 are never computed."""

    def requests(self, call: Call) -> Iterator[Request]:
        return islice(super().requests(call), 1024)


@planted(BATCH)
class LargeBatchesSkipSplits(Flash):
    """With more than 64 requests splitting is turned off, and only the first split is computed."""

    def splits(self, request: Request) -> list[slice]:
        return super().splits(request)[: 1 if len(request.call.q_lens) > 64 else None]


@planted(BATCH)
class SharedPagesReadOnce(Flash):
    """A page that an earlier request also holds is skipped."""

    def visible(self, request: Request) -> Tensor:
        call = request.call
        held = torch.arange(call.page_table.shape[1], device=call.q.device) * call.page_size < call.kv_lens[:, None]
        earlier = call.page_table[: request.index][held[: request.index]]
        return super().visible(request) & ~torch.isin(self.slots(request) // call.page_size, earlier)


@planted(UNEVEN)
class HeadsInterleaved(Flash):
    """Query head h uses KV head h % kv_heads."""

    def spread_heads(self, call: Call, heads: Tensor) -> Tensor:
        return heads.repeat(call.group, 1, 1)


@planted(UNEVEN)
class GroupRoundedToPowerOfTwo(Flash):
    """The KV head is found with a shift."""

    def spread_heads(self, call: Call, heads: Tensor) -> Tensor:
        return heads[torch.arange(call.q.shape[1]) >> (call.group - 1).bit_length()]


@planted(UNEVEN)
class GroupOfAtMost16(Flash):
    """One tile of 16 heads is computed for each KV head."""

    def store(self, request: Request, out: Tensor) -> Tensor:
        out.unflatten(0, (-1, request.call.group))[:, 16:] = 0
        return out


@planted(CONSTANT)
class MlaDropsRopeChannels(Flash):
    """MLA's scores leave out the last 64 channels."""

    def scores(self, call: Call, q: Tensor, k: Tensor) -> Tensor:
        width = 512 if q.shape[-1] == 576 else None
        return super().scores(call, q[..., :width], k[..., :width])


@planted(CONSTANT)
class ValuesTakenFromKeys(Flash):
    """Whenever dv is below dk, the cache is taken for a latent one."""

    def prepare(self, call: Call) -> Call:
        dk, dv = call.k_cache.shape[-1], call.v_cache.shape[-1]
        return replace(call, v_cache=call.k_cache[..., :dv]) if dv < dk else call


@planted(CONSTANT)
class ChannelsInBlocksOf32(Flash):
    """Channels past the last whole block of 32 are left out of the scores."""

    def scores(self, call: Call, q: Tensor, k: Tensor) -> Tensor:
        width = max(32, q.shape[-1] // 32 * 32)
        return super().scores(call, q[..., :width], k[..., :width])
