"""One rank's place in a parallel layout."""

import re
from dataclasses import dataclass
from types import MappingProxyType

from trueup_engine.errors import BadOption

TRANSPORTS = MappingProxyType({"cpu": "gloo", "cuda": "nccl", "npu": "hccl"})


@dataclass(frozen=True)
class Mesh:
    rank: int
    layers: range  # those that this rank holds
    transport: str  # the backend of `torch.distributed` for its device

    @classmethod
    def from_layout(cls, layout: str | None, layer_count: int, device_type: str = "cpu") -> "Mesh":
        """`layout` is spelled like "tp=4,dp=2". An axis that is left out has size 1."""
        for part in str(layout).split(",") if layout else ():
            axis = re.fullmatch(r"\s*(tp|dp|ep|pp)\s*=\s*([1-9][0-9]{0,5})\s*", part, re.IGNORECASE)
            if axis is None:
                raise BadOption(f"cannot read {part!r} in layout {layout!r}: give tp, dp, ep or pp, as in 'tp=1,pp=1'")
            if axis[2] != "1":
                raise BadOption(f"layout {layout!r} needs several ranks, and the engine runs on a single rank")
        return cls(rank=0, layers=range(layer_count), transport=TRANSPORTS[device_type])
