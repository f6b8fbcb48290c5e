"""In deterministic mode, a request's results have the same bits however it is served. docs/reference/suites.md."""

from dataclasses import dataclass

SUITE = "determinism"


@dataclass(frozen=True)
class Trial:
    """What is being checked. It crosses between processes, and stands in reproducers."""

    family: str
    backend: str = "torch"
    dtype: str = "fp32"  # "fp8" is bf16 with an e4m3 cache
    device: str = "cpu"
    prompt: int = 40  # tokens; at least two pages
    output: int = 8  # at least 4, and within the prompt's last page
    seed: int = 0
