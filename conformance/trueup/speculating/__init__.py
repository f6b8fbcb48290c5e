"""Speculation changes nothing but the speed. docs/reference/speculation.md."""

from dataclasses import dataclass

SUITE = "speculation"


@dataclass(frozen=True)
class Trial:
    """What is being checked. It crosses between processes, and stands in reproducers."""

    check: str  # greedy or distribution
    family: str = "llama"
    speculate: str = "ngram"  # as `trueup verify` takes it
    branches: int = 1
    backend: str = "torch"
    dtype: str = "fp32"  # "fp8" is bf16 with an e4m3 cache
    device: str = "cpu"
    size: int = 24  # tokens of each output, or samples
    seed: int = 0
