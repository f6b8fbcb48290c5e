"""A strict imitation of torch_npu on the CPU, so that the Ascend backends can be checked without an NPU.

It is written from the vendor's documents. It refuses what they forbid, and stays silent where the real ops do. It is
handed to a backend and never installed as a module, so no other code mistakes this machine for one with an NPU.
"""

from typing import TYPE_CHECKING

from trueup.errors import Unavailable
from trueup.hardware import device_count

if TYPE_CHECKING:
    from trueup_engine.backends import Backend

BACKENDS = ("ascend", "ascend-atb")


def stands_in(backend: str | None, device: str | None) -> bool:
    return backend in BACKENDS and device == "cpu"


def backend_on(name: str, device: str) -> "Backend":
    """A backend by name. On a CPU, an Ascend backend gets the stand-in."""
    from trueup.stand_in.library import StandIn
    from trueup.stand_in.memory import marking_uploads
    from trueup_engine.backends import BUILT_IN, load_backend

    if not stands_in(name, device):
        return load_backend(name)
    if device_count("npu"):
        raise Unavailable(f"this machine has an NPU, so {name} is not emulated: pass --device npu")
    return marking_uploads(next(entry for entry in BUILT_IN if entry.name == name).load())(StandIn(), "cpu")
