"""A sampler in steps, each of which a fault or an honest variation replaces. Settings are columns, [rows, 1]."""

import numpy as np
import torch
from torch import Tensor

from trueup.detection.kinds import BATCH, BOUNDARY, DROPPED, SAMPLING, STRIDE
from trueup.faults import honest, planted
from trueup.faults._views import as_if_contiguous


class Sampler:
    def __call__(
        self,
        logits: Tensor,
        temperature: Tensor,
        top_k: Tensor | None,
        top_p: Tensor | None,
        min_p: Tensor | None,
        seeds: Tensor,
    ) -> Tensor:
        top_k = torch.zeros_like(seeds) if top_k is None else top_k
        top_p = torch.ones_like(temperature) if top_p is None else top_p
        min_p = torch.zeros_like(temperature) if min_p is None else min_p
        ranked, tokens = self.rank(logits)
        temperature, top_k, top_p, min_p = map(self.column, (temperature, top_k, top_p, min_p))
        chances = (ranked / temperature.where(temperature > 0, 1)).softmax(-1)
        chances = self.filter(chances, top_k.where(top_k > 0, logits.shape[1]).where(temperature > 0, 1), top_p, min_p)
        return tokens.gather(1, self.draw(chances, seeds))[:, 0]

    def rank(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits.sort(descending=True)

    def column(self, setting: Tensor) -> Tensor:
        return setting[:, None]

    def filter(self, chances: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
        return self.above(self.nucleus(self.first(chances, top_k), top_p), min_p)

    def first(self, chances: Tensor, top_k: Tensor) -> Tensor:
        return chances * (torch.arange(chances.shape[1], device=chances.device) < top_k)

    def nucleus(self, chances: Tensor, top_p: Tensor) -> Tensor:
        return chances * (chances.cumsum(-1) - chances < top_p * chances.sum(-1, keepdim=True))

    def above(self, chances: Tensor, min_p: Tensor) -> Tensor:
        return chances * (chances >= min_p * chances[:, :1])

    def uniform(self, seeds: Tensor, count: int) -> Tensor:
        """[rows, count] in (0, 1), from MurmurHash3's finaliser applied to the seed and then to a counter on it."""
        bits = seeds.cpu().numpy().astype(np.uint64)[:, None]
        for counter in (np.uint64(0), np.arange(count, dtype=np.uint64)):
            bits = bits + counter
            for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
                bits = (bits ^ (bits >> 33)) * multiplier
        return torch.from_numpy(((bits >> 41).astype(np.float32) + 0.5) / 2**23).to(seeds.device)

    def draw(self, chances: Tensor, seeds: Tensor) -> Tensor:
        running = chances.cumsum(-1)
        return torch.searchsorted(running, self.uniform(seeds, 1) * running[:, -1:])


@honest
class KeepsExactlyK(Sampler):
    """Breaks ties by the sort's order, and inverts the distribution function."""


@honest
class KeepsTiesAndRaces(Sampler):
    """Keeps every token tied with the k-th, and draws by a race of exponentials."""

    def first(self, chances: Tensor, top_k: Tensor) -> Tensor:
        return chances * (chances >= chances.gather(1, top_k.clamp(max=chances.shape[1]) - 1))

    def draw(self, chances: Tensor, seeds: Tensor) -> Tensor:
        return (chances / -self.uniform(seeds, chances.shape[1]).log()).argmax(-1, keepdim=True)


@planted(BOUNDARY)
class TopKKeepsOneMore(Sampler):
    """Ranks up to and including k survive, unless the draw is greedy."""

    def first(self, chances: Tensor, top_k: Tensor) -> Tensor:
        return super().first(chances, top_k + (top_k > 1))


@planted(BOUNDARY)
class TopPDropsTheCrossingToken(Sampler):
    """A token survives only if the mass including it is within top_p."""

    def nucleus(self, chances: Tensor, top_p: Tensor) -> Tensor:
        within = (chances.cumsum(-1) <= top_p * chances.sum(-1, keepdim=True)) | (top_p == 1)
        within[:, 0] = True
        return chances * within


@planted(BOUNDARY)
class OnlyTheFirst1024(Sampler):
    """No more than 1,024 candidates are ever kept."""

    def first(self, chances: Tensor, top_k: Tensor) -> Tensor:
        return super().first(chances, top_k.clamp(max=1024))


@planted(SAMPLING)
class TopPBeforeTopK(Sampler):
    """top_p is measured on the distribution that top-k has not yet cut."""

    def filter(self, chances: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
        return self.above(self.first(self.nucleus(chances, top_p), top_k), min_p)


@planted(SAMPLING)
class MinPIsAbsolute(Sampler):
    """min_p is compared with the probability itself."""

    def above(self, chances: Tensor, min_p: Tensor) -> Tensor:
        return chances * (chances >= torch.minimum(min_p, chances[:, :1]))


@planted(SAMPLING)
class UniformNoiseInTheRace(Sampler):
    """Probabilities are divided by uniform noise, where the race needs exponential noise."""

    def draw(self, chances: Tensor, seeds: Tensor) -> Tensor:
        return (chances / self.uniform(seeds, chances.shape[1])).argmax(-1, keepdim=True)


@planted(SAMPLING)
class LastThreePercentNeverDrawn(Sampler):
    """The random number stops short of 1, as if a slice of the mass were lost."""

    def uniform(self, seeds: Tensor, count: int) -> Tensor:
        return 0.97 * super().uniform(seeds, count)


@planted(DROPPED)
class FirstRowsSettings(Sampler):
    """The batch is sampled with its first row's settings."""

    def column(self, setting: Tensor) -> Tensor:
        return setting[:1, None]


@planted(BATCH)
class RowIndexInTheSeed(Sampler):
    """A row's place in the batch is mixed into its random numbers."""

    def uniform(self, seeds: Tensor, count: int) -> Tensor:
        return super().uniform(seeds + (torch.arange(len(seeds), device=seeds.device) << 32), count)


@planted(STRIDE)
class PaddedVocabularyIgnored(Sampler):
    """The logits are read as if contiguous."""

    def rank(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return super().rank(as_if_contiguous(logits))
