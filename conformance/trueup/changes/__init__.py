"""A result depends on its own adapter and on the weights in force, and on nothing that the engine held before."""

from dataclasses import dataclass

SUITES = ("adapters", "updates", "release")  # docs/reference/suites.md


@dataclass(frozen=True)
class Trial:
    """What is being checked. It crosses between processes, and stands in reproducers."""

    suite: str
    family: str = "qwen2"
    backend: str = "torch"
    dtype: str = "fp32"  # "fp8" is bf16 with an e4m3 cache
    device: str = "cpu"
    layout: str | None = None
    seed: int = 0
    engine: str = "trueup_engine:Engine"  # module:class
