"""The ranks that split a part between them, and each one's share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from trueup_engine.errors import BadOption

if TYPE_CHECKING:
    from trueup_engine.parallel.links import Link


@dataclass(frozen=True)
class Share:
    """One rank's range of an axis. Times a width, a range of heads becomes one of channels."""

    start: int
    stop: int
    total: int

    @classmethod
    def of(cls, size: "Size") -> "Share":
        return size if isinstance(size, Share) else cls(0, size, size)

    @property
    def whole(self) -> bool:
        return len(self) == self.total

    def __len__(self) -> int:
        return self.stop - self.start

    def __mul__(self, width: int) -> "Share":
        return Share(self.start * width, self.stop * width, self.total * width)


Size = int | Share  # an integer is the whole axis


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    link: "Link | None" = None

    def share(self, count: int) -> Share:
        """As even as `count` allows."""
        return Share(count * self.rank // self.size, count * (self.rank + 1) // self.size, count)

    def heads(self, count: int, what: str, *, replicate: bool = False) -> Share:
        """An equal share. If `replicate`, neighbouring ranks hold the same head when there are too few."""
        if count % self.size == 0:
            return self.share(count)
        if replicate and self.size % count == 0:
            return Share(head := count * self.rank // self.size, head + 1, count)
        rule = "divide them, or be a multiple of them" if replicate else "divide them"
        raise BadOption(f"{self.size} ranks cannot split {count} {what}: tp / dp must {rule}")

    def sum(self, x: Tensor, name: str) -> Tensor:
        """Over the ranks. `name` tells this call from the others of a step."""
        return self.link.sum(x, name) if self.link else x

    def gather(self, x: Tensor, name: str) -> Tensor:
        """[ranks, *x.shape]."""
        return self.link.gather(x, name) if self.link else x[None]
