"""What to verify, and how far it has got. Both cross between processes."""

import shlex
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

from trueup.results import SINGLE_RANK, Result

TINY = "tiny:"


@dataclass(frozen=True)
class Plan:
    """None leaves the choice to the engine."""

    model: str  # a folder, a Hugging Face name, or tiny:FAMILY
    device: str | None = None
    dtype: str | None = None  # fp8 stands for bf16 with an e4m3 cache
    kv_dtype: str | None = None
    backend: str | None = None  # a name, FILE.py:FUNC or module:FUNC
    layout: str | None = None
    page_size: int | None = None
    tokens: int = 160  # of the longest prompt
    seed: int = 0
    precision: str = ""  # besides what the attention function itself declares
    loads: str = ""  # requests for each attention group, as in "0,1,6"; if empty, the engine routes the usual ones
    speculate: str | None = None
    draft_tokens: int = 4
    draft_branches: int = 1
    directory: str = field(default_factory=lambda: str(Path.cwd()))  # where relative paths start

    def blank_result(self) -> Result:
        return Result(self.model, suite="models", dtype=self.dtype or "", layout=self.layout or SINGLE_RANK)

    def command(self) -> str:
        words = ["trueup", "verify", self.model]
        for option in fields(self):
            value = asdict(self)[option.name]
            if option.name not in ("model", "directory") and value != option.default:
                words += [f"--{option.name.replace('_', '-')}", str(value)]
        return shlex.join(words)


class Stage(NamedTuple):
    """What happens next."""

    activity: str
    patience: float | None = None  # for a step of the engine: the seconds after which it counts as hung
