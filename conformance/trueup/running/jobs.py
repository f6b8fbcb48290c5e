"""A job is one pytest item: one group of one suite in one cell."""

from dataclasses import dataclass
from pathlib import Path

from trueup.results import Result
from trueup.running.matrix import Cell


@dataclass(frozen=True)
class Settings:
    profile: str  # quick or full
    seed: int
    failures: Path  # the folder for reproducers

    @property
    def thorough(self) -> bool:
        return self.profile == "full"


@dataclass(frozen=True)
class Job:
    cell: Cell
    suite: str
    group: str

    def blank_result(self) -> Result:
        cell = self.cell
        return Result(
            cell.target,
            suite=self.suite,
            group=self.group,
            hardware=cell.hardware,
            dtype=cell.dtype,
            layout=cell.layout,
        )
