"""Which families the quick profile runs in a cell. A cell's turn depends on no other cell."""

import zlib

from trueup.results import SINGLE_RANK
from trueup.running.matrix import DTYPES, Cell
from trueup.tiny import FAMILIES

DENSE = ("llama", "qwen2", "qwen3")
FURTHER = tuple(family for family in FAMILIES if family not in DENSE)
_AMONG_RANKS = 8  # a layout of several ranks takes one in this many


def has_turn(cell: Cell, family: str) -> bool:
    """Each of the further families has one dtype in each backend."""
    index = FURTHER.index(family)
    if cell.layout != SINGLE_RANK:
        return (index + zlib.crc32(f"{cell.layout} {cell.dtype}".encode())) % _AMONG_RANKS == 0
    return DTYPES[index % len(DTYPES)] == cell.dtype
