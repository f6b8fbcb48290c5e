"""An access outside a tensor: whether it is a fault, and how to say it."""

from pathlib import Path
from traceback import FrameSummary
from typing import NamedTuple

# PyTorch rounds GPU allocations up to this many bytes. Good kernels read a tile of the page table without a mask.
SLACK = 512


class Stray(NamedTuple):
    argument: str
    shape: list[int]
    element: int  # the offset from the argument's pointer
    beyond: int | None  # bytes past the end of the storage; None before its start
    writes: bool
    program: tuple[int, ...]
    allocated: bool
    place: FrameSummary | None = None

    @property
    def is_fault(self) -> bool:
        """A new tensor without elements has no allocation, and so no slack."""
        return self.writes or self.beyond is None or self.beyond > (SLACK if self.allocated else 0)

    @property
    def deed(self) -> str:
        """The same for every case."""
        side = "before the start" if self.beyond is None else "past the end"
        where = f" at {Path(self.place.filename).name}:{self.place.lineno}" if self.place else ""
        return f"{'writes' if self.writes else 'reads'} {side} of {self.argument}{where}"

    def __str__(self) -> str:
        wrapped = ", as if a 32-bit offset overflowed" if self.element <= -(2**30) else ""
        where = f"offset {self.element:,} in a tensor of shape {self.shape}"
        return f"{self.deed}: {where}, by program {self.program}{wrapped}"
