"""Which families the quick profile runs in a cell."""

from trueup.running.matrix import DTYPES, Cell
from trueup.tiny import FAMILIES

DENSE = ("llama", "qwen2", "qwen3")
FURTHER = tuple(family for family in FAMILIES if family not in DENSE)


def has_turn(cell: Cell, family: str) -> bool:
    """Each of the further families has one dtype in each backend."""
    return DTYPES[FURTHER.index(family) % len(DTYPES)] == cell.dtype
