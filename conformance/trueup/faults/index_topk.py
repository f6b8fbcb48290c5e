"""An indexer in steps, each of which a fault or an honest variation replaces."""

import math

import torch
from torch import Tensor

from trueup.detection.kinds import BOUNDARY, DROPPED, FORMULA, ORIGIN, PRECISION, STRIDE, UNUSED
from trueup.faults import honest, planted


class Indexer:
    def __call__(
        self,
        q: Tensor,
        weights: Tensor,
        k_cache: Tensor,
        page_table: Tensor,
        requests: Tensor,
        lengths: Tensor,
        top_k: int,
        tree_mask: Tensor | None = None,
    ) -> Tensor:
        chosen = torch.empty(len(q), top_k, dtype=torch.int32, device=q.device)
        for token, (query, weight) in enumerate(zip(*self.load(q, weights), strict=True)):
            keys = k_cache[page_table[requests[token]]].flatten(0, 2)
            seen = self.seen(int(lengths[token]), None if tree_mask is None else tree_mask[token], q.device)
            best = seen[self.rank(self.score(query, keys[seen], weight))[:top_k]]
            chosen[token] = self.fill(best, top_k)
        return chosen

    def load(self, q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return q, weights

    def seen(self, length: int, mask: Tensor | None, device: torch.device) -> Tensor:
        leading = torch.arange(length, device=device)
        return leading if mask is None else torch.cat([leading, length + mask.nonzero()[:, 0]])

    def score(self, q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        return weights.float() @ (q.float() @ keys.float().T).relu()

    def rank(self, scores: Tensor) -> Tensor:
        return scores.argsort(descending=True, stable=True)

    def fill(self, best: Tensor, top_k: int) -> Tensor:
        return torch.cat([best, best.new_full((top_k - len(best),), -1)])


@honest
class LaterKeysWinTies(Indexer):
    """Of equal scores it takes the later key, and it lists the worst first, after the empty places."""

    def rank(self, scores: Tensor) -> Tensor:
        return scores.argsort(stable=True).flip(0)

    def fill(self, best: Tensor, top_k: int) -> Tensor:
        return super().fill(best, top_k).flip(0)


@honest
class ScalesItsOperands(Indexer):
    """Multiplies queries, keys and weights by positive constants, and rounds each to the dtype."""

    def score(self, q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        return super().score(q * 0.3, keys * 0.7, weights * 0.9)


@planted(FORMULA)
class NoRelu(Indexer):
    """Negative products count."""

    def score(self, q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        return weights.float() @ (q.float() @ keys.float().T)


@planted(FORMULA)
class WeightsInsideTheRelu(Indexer):
    """The weights are folded into the queries, which is right only for positive ones."""

    def score(self, q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        return super().score(q.float() * weights[:, None], keys, torch.ones_like(weights))


@planted(FORMULA)
class NegativeScoresRankedByBits(Indexer):
    """A radix select reads the floats as signed integers, which puts negative ones in the wrong order."""

    def rank(self, scores: Tensor) -> Tensor:
        return super().rank((scores + 0.0).view(torch.int32))


@planted(ORIGIN)
class OwnKeyLeftOut(Indexer):
    """A token sees only the keys before its own."""

    def seen(self, length: int, mask: Tensor | None, device: torch.device) -> Tensor:
        return super().seen(max(0, length - 1), mask, device)


@planted(UNUSED)
class SeesTheNextKey(Indexer):
    """The test against the length is not strict."""

    def seen(self, length: int, mask: Tensor | None, device: torch.device) -> Tensor:
        return super().seen(length + (mask is None), mask, device)


@planted(UNUSED)
class FillsWithKeyZero(Indexer):
    """Places without a key hold 0."""

    def fill(self, best: Tensor, top_k: int) -> Tensor:
        return super().fill(best, top_k).clamp(min=0)


@planted(DROPPED)
class TreeMaskIgnored(Indexer):
    """No new key of a tree is seen."""

    def seen(self, length: int, mask: Tensor | None, device: torch.device) -> Tensor:
        return super().seen(length, None, device)


@planted(BOUNDARY)
class PositionsInSixteenBits(Indexer):
    """Chosen positions pass through 16 bits."""

    def fill(self, best: Tensor, top_k: int) -> Tensor:
        return super().fill(best % 65536, top_k)


@planted(BOUNDARY)
class EachBlockGivesItsShare(Indexer):
    """Only the 512 best keys of each block of 1,024 stay candidates."""

    def rank(self, scores: Tensor) -> Tensor:
        ranks = torch.cat([block.argsort(descending=True).argsort() for block in scores.split(1024)])
        return super().rank(scores.masked_fill(ranks >= 512, -math.inf))


@planted(PRECISION)
class UndeclaredFp8(Indexer):
    """Queries and keys are rounded to e4m3, which the kernel does not declare."""

    def score(self, q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        return super().score(q.to(torch.float8_e4m3fn), keys.to(torch.float8_e4m3fn), weights)


@planted(STRIDE)
class WeightsAssumedPacked(Indexer):
    """The weights' row stride is taken to be the number of heads."""

    def load(self, q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return q, weights.as_strided(weights.shape, (weights.shape[1], 1))
