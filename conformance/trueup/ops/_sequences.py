"""Cases of the operations that carry a state for each request, from the slot it reads to the one it writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle, islice
from types import MappingProxyType
from typing import Any, ClassVar

from trueup.ops._cases import SizedCase, Sketch

REQUESTS = ("state", "q_lens", "read_slots", "write_slots")
MOST_REQUESTS, MOST_TOKENS = 4096, 8192  # the budget's time grows with the square of a request's length
BATCH_WORDS: Mapping[str, Mapping[Any, str]] = MappingProxyType(
    {
        "ragged": {False: "", True: "requests of mixed lengths"},
        "slots": {"apart": "", "in_place": "states updated in place", "forked": "all requests reading one slot"},
        "pool": {"small": "", "huge": "state offsets past 2^31 elements"},
        "strided": {False: "", True: "inputs sliced from wider tensors"},
    }
)
RANDOM_BATCHES = MappingProxyType(
    {
        "tokens": (1, 1, 2, 3, 4, 5, 15, 16, 17, 33, 63, 64, 65, 127, 129, 200, 257),
        "requests": (1, 2, 3, 5, 9),
        "ragged": (False, True),
        "slots": tuple(BATCH_WORDS["slots"]),
        "strided": (False, False, True),
    }
)
MIXED: Sketch = {"tokens": 70, "requests": 4, "ragged": True}
BATCH_EDGES: tuple[Sketch, ...] = (
    MIXED | {"strided": True},
    {"requests": 3},
    {"tokens": 2, "requests": 3, "ragged": True},  # as many tokens as requests, but not one each
    MIXED | {"slots": "in_place"},
    {"requests": 4, "ragged": True, "slots": "in_place", "strided": True},
    {"tokens": 5, "requests": 2, "ragged": True, "slots": "forked"},
    {"tokens": 3, "requests": 2, "ragged": True, "pool": "huge"},
    {"tokens": 0},
)


@dataclass(frozen=True, kw_only=True)
class SequenceCase(SizedCase):
    tokens: int = 1  # of the longest request
    requests: int = 1
    ragged: bool = False
    slots: str = "apart"
    pool: str = "small"
    values: str = "gaussian"
    strided: bool = False

    def __post_init__(self) -> None:
        if self.requests > MOST_REQUESTS or self.tokens > MOST_TOKENS:
            raise ValueError(f"a case may have at most {MOST_REQUESTS} requests of {MOST_TOKENS} tokens")
        super().__post_init__()

    @property
    def lengths(self) -> list[int]:
        pattern = (self.tokens, 1, 0, 2, self.tokens // 2 + 1) if self.ragged else (self.tokens,)
        return [min(length, self.tokens) for length in islice(cycle(pattern), self.requests)]

    @property
    def slot_count(self) -> int:
        """One is never named, and must stay as it is."""
        return 2 * self.requests + 1


@dataclass(frozen=True, kw_only=True)
class ScanCase(SequenceCase):
    SIZES: ClassVar = ("tokens", "requests", "key_heads", "group", "dk", "dv")

    key_heads: int = 1
    group: int = 1  # heads for each key head
    dk: int = 32
    dv: int = 32

    @property
    def heads(self) -> int:
        return self.key_heads * self.group

    def work(self) -> tuple[int, ...]:
        """The pool counts twice, as an input and as a result."""
        rows = sum(self.lengths) * self.heads
        return self.tokens, rows, 3 * rows * (self.dk + self.dv) + 2 * self.slot_count * self.heads * self.dk * self.dv

    def tiles(self) -> int:
        """A chunk takes about as long as eight of attention's tiles."""
        return 8 * self.heads * sum(-(-length // 64) for length in self.lengths)


SCAN_VALUES = MappingProxyType(
    {
        "gaussian": "",
        "faint": "faint writes onto a state that hardly decays",
        "abrupt": "tokens at which the state is all but forgotten",
        "repeated": "nearly the same key again and again",
        "small": "queries and keys with a length near 0.001",
    }
)
_GROUPED: Sketch = {"tokens": 5, "requests": 2, "ragged": True, "key_heads": 2, "group": 2}
SCAN_EDGES: Mapping[str, tuple[Sketch, ...]] = MappingProxyType(
    {
        "basics": (_GROUPED, *BATCH_EDGES),
        "numerics": (
            *({"tokens": 130, "requests": 2, "ragged": True, "values": each} for each in list(SCAN_VALUES)[1:]),
            {"tokens": 513},
            {"tokens": 64, "dk": 128, "dv": 128},
            {"tokens": 33, "dk": 64},
            {"tokens": 17, "requests": 2, "ragged": True, "dk": 256, "dv": 64},
            {"tokens": 17, "requests": 2, "ragged": True, "group": 3, "dk": 40, "dv": 72},
        ),
    }
)
RANDOM_SCANS = MappingProxyType(
    {
        **RANDOM_BATCHES,
        "key_heads": (1, 2, 3),
        "group": (1, 2, 4),
        "dk": (32, 64, 128, 16, 96, 256),
        "dv": (32, 64, 128, 8, 80),
        "values": tuple(SCAN_VALUES),
    }
)
