"""Faults in which keys a query sees."""

from dataclasses import replace

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, ORIGIN, PHASE, TREE, WINDOW
from trueup.faults import planted
from trueup.faults.attention.flash import Call, Flash, Request


@planted(WINDOW)
class WindowTooLong(Flash):
    """The window holds one key more."""

    def in_window(self, request: Request, query: Tensor, key: Tensor, window: int) -> Tensor:
        return key >= query - window


@planted(WINDOW)
class WindowShortInDecode(Flash):
    """Decode's window holds one key fewer than prefill's."""

    def in_window(self, request: Request, query: Tensor, key: Tensor, window: int) -> Tensor:
        return key > query - max(1, window - (request.new == 1))


@planted(WINDOW)
class LargeWindowTooLong(Flash):
    """Windows of 4,096 keys or more hold one key more."""

    def in_window(self, request: Request, query: Tensor, key: Tensor, window: int) -> Tensor:
        return key > query - (window + (window >= 4096))


@planted(WINDOW)
class WindowRoundedToPage(Flash):
    """The window starts where its first page does."""

    def in_window(self, request: Request, query: Tensor, key: Tensor, window: int) -> Tensor:
        return key >= (query - window + 1) // request.call.page_size * request.call.page_size


@planted(WINDOW)
class ChunkKeepsBoundaryKey(Flash):
    """A chunk also holds the last key of the chunk before."""

    def in_chunk(self, request: Request, query: Tensor, key: Tensor, chunk: int) -> Tensor:
        return key >= query // chunk * chunk - 1


@planted(ORIGIN)
class CausalFromTopLeft(Flash):
    """Query positions start at 0 whatever the prefix."""

    def positions(self, request: Request) -> tuple[Tensor, Tensor]:
        query, key = super().positions(request)
        return query - (request.keys - request.new) * (request.new > 1), key


@planted(ORIGIN)
class WindowForgetsPrefix(Flash):
    """The window is measured from the query's index among the new tokens."""

    def in_window(self, request: Request, query: Tensor, key: Tensor, window: int) -> Tensor:
        return key > query - (request.keys - request.new) - window


@planted(ORIGIN)
class ChunksStartAtPrefix(Flash):
    """In extend, chunks are counted from the first new token."""

    def in_chunk(self, request: Request, query: Tensor, key: Tensor, chunk: int) -> Tensor:
        prefix = (request.keys - request.new) * (request.new > 1)
        return (key - prefix) // chunk == (query - prefix) // chunk


@planted(ORIGIN)
class HalfPrecisionPositions(Flash):
    """The causal test compares positions in float16, which is exact up to 2,048."""

    def positions(self, request: Request) -> tuple[Tensor, Tensor]:
        query, key = super().positions(request)
        return (query, key) if request.call.chunk or request.keys > 60000 else (query.half(), key.half())


@planted(BOUNDARY)
class LastKeyAfterFullSplits(Flash):
    """A split of one key is dropped."""

    def splits(self, request: Request) -> list[slice]:
        return [part for part in super().splits(request) if part.stop - part.start > 1 or part.start == 0]


@planted(BOUNDARY)
class MoreSplitsThanKeys(Flash):
    """A decode always has 16 splits, and one that would start past the keys is clamped to the last key."""

    def splits(self, request: Request) -> list[slice]:
        if request.new > 1 or request.keys >= self.most_splits:
            return super().splits(request)
        return [slice(min(start, request.keys - 1), start + 1) for start in range(self.most_splits)]


@planted(BOUNDARY)
class SplitsOverlapWhenLong(Flash):
    """Past 16,384 keys, the last two splits share one key."""

    def splits(self, request: Request) -> list[slice]:
        *others, last = super().splits(request)
        return [*others, slice(last.start - (request.keys > 16384), last.stop)]


@planted(BOUNDARY)
class KeyLostAt65536(Flash):
    """Key 65,536 is never read."""

    def visible(self, request: Request) -> Tensor:
        visible = super().visible(request)
        visible[:, 65536:65537] = False
        return visible


@planted(BOUNDARY)
class KeyLostAt100000(Flash):
    """Past 100,000 keys, one key in the middle is never read."""

    def visible(self, request: Request) -> Tensor:
        visible = super().visible(request)
        visible[:, request.keys // 3] &= request.keys <= 100_000
        return visible


@planted(BOUNDARY)
class SplitCountCapped(Flash):
    """Keys past 32,768 are dropped, because the number of splits has a limit."""

    def splits(self, request: Request) -> list[slice]:
        return super().splits(replace(request, keys=min(request.keys, 32768)))


@planted(BOUNDARY)
class DiagonalLeaksAtTileEdge(Flash):
    """The last query of each tile of 128 sees the next key."""

    def visible(self, request: Request) -> Tensor:
        query, key = self.positions(request)
        return super().visible(request) | ((query % 128 == 127) & (key == query + 1))


@planted(BOUNDARY)
class QueriesPast1024Unwritten(Flash):
    """The grid covers 1,024 queries of a request."""

    def store(self, request: Request, out: Tensor) -> Tensor:
        out[:, 1024:] = 0
        return out


@planted(TREE)
class TreeMaskOfFirstRequest(Flash):
    """Requests of equal length all use the first one's tree."""

    def tree(self, request: Request) -> Tensor | None:
        return super().tree(replace(request, start=0) if request.new == request.call.q_lens[0] else request)


@planted(TREE)
class TreeWindowByIndex(Flash):
    """In a tree, the window is measured by index instead of depth."""

    def in_window(self, request: Request, query: Tensor, key: Tensor, window: int) -> Tensor:
        index = torch.arange(request.keys, device=key.device)
        return index > index[-request.new :, None] - window


@planted(TREE)
class TreeMaskPackedIn32Bits(Flash):
    """The tree hides only the first 32 new tokens."""

    def visible(self, request: Request) -> Tensor:
        visible = super().visible(request)
        if request.call.tree_mask is not None:
            visible[:, -request.new :][32:, 32:] |= torch.ones_like(visible[32:, -request.new :][:, 32:]).tril()
        return visible


@planted(PHASE)
class ShortExtendTakenForDecode(Flash):
    """Up to four new tokens after a prefix are treated as decodes, with no causal mask among them."""

    def visible(self, request: Request) -> Tensor:
        call = request.call
        plain = not (call.window or call.chunk) and call.tree_mask is None
        return super().visible(request) | (plain and request.new <= 4 < request.keys)


@planted(PHASE)
class AsManyTokensAsRequests(Flash):
    """A batch with as many tokens as requests is taken for a decode, although some requests are empty."""

    def prepare(self, call: Call) -> Call:
        if len(call.q) != len(call.q_lens) or call.tree_mask is not None:
            return call
        return replace(call, q_lens=torch.ones_like(call.q_lens), kv_lens=call.kv_lens.clamp(min=1))
