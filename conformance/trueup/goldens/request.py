"""What to hold to the goldens. It crosses between processes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from trueup.bundled import bundled

JUDGE = "trueup.goldens.judging:judge_set"


@dataclass(frozen=True)
class Request:
    name: str  # of an operation or a model
    target: str  # the reference, a backend's name, FILE.py:FUNC or module:FUNC
    device: str = "cpu"
    dtype: str | None = None  # one of the matrix's, or None for all
    layout: str | None = None
    folder: Path = field(default_factory=lambda: bundled("golden"))
    directory: str = field(default_factory=lambda: str(Path.cwd()))  # where a relative target is found

    def takes(self, dtypes: Iterable[str]) -> bool:
        return self.dtype is None or self.dtype in dtypes

    def command(self) -> list[str]:
        words = ["trueup", "golden", "check", "--only", self.name, "--backend", self.target]
        words += ["--device", self.device] * (self.device != "cpu")
        return words + ["--folder", str(self.folder)] * (self.folder != bundled("golden"))
