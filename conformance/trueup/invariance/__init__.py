"""A request's result depends on nothing but the request, and the cache loses nothing. docs/reference/suites.md."""

from dataclasses import dataclass
from types import MappingProxyType

SUITE = "invariance"
STATE_MACHINE = "state-machine"
PROPERTY_NAMES = (
    "chunking",
    "page-size",
    "prefix-hits",
    "window-pool",
    "eviction",
    "batch-mates",
    "graph-padding",
    "preemption",
    "combined",
    "sampling",
)
GROUPS = (*PROPERTY_NAMES, STATE_MACHINE)

FIRST_FAMILY = "qwen2"  # it has a full layer and a sliding one, and runs every group
SHARPEST = "fp32"  # its envelope is the tightest, so it gets the most examples
# By (profile, emulated): how many workloads a property draws after its fixed ones, in that dtype and in the others.
_DRAWN = MappingProxyType(
    {("quick", False): (5, 0), ("quick", True): (0, 0), ("full", False): (200, 40), ("full", True): (10, 2)}
)
_FURTHER_FAMILIES = 10  # the others each draw this many times fewer, and in the quick profile none


@dataclass(frozen=True)
class Setup:
    """What is being checked. It crosses between processes, and stands in reproducers."""

    backend: str = "torch"
    dtype: str = "fp32"  # "fp8" is bf16 with an e4m3 cache
    device: str = "cpu"
    engine: str = "trueup_engine:Engine"  # module:class
    family: str = FIRST_FAMILY  # of trueup.tiny


@dataclass(frozen=True)
class Effort:
    drawn: int  # workloads after the fixed ones
    shrinks: int = 0  # further runs once one has failed
    seed: int = 0

    @classmethod
    def of(
        cls, profile: str, dtype: str, seed: int = 0, *, emulated: bool = False, family: str = FIRST_FAMILY
    ) -> "Effort":
        drawn = _DRAWN[profile, emulated][dtype != SHARPEST] // (1 if family == FIRST_FAMILY else _FURTHER_FAMILIES)
        return cls(drawn, 10 if emulated else 150, seed)
