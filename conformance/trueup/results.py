"""What a check found. `--json`, results.json and every report are made from these records."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

SINGLE_RANK = "tp=1"
SHRUNK = "some cases were made smaller to suit the kernel's speed on this machine"  # a note that baselines heed


@dataclass(frozen=True)
class Finding:
    summary: str
    kind: str = "value"
    case: str = ""
    reproducer: str = ""  # the path of a script
    replay: str = ""  # a command
    detail: str = ""
    picture: tuple[tuple[float, ...], ...] = ()  # share of the budget: tokens down, the other axes across


class Record(NamedTuple):
    """One case."""

    case: str
    verdict: str  # pass, fail, declined, or advisory for a failure that does not count
    used: float | None = None  # the largest share of the budget
    seconds: float = 0.0
    size: int = 0  # keys in the longest request, or the like
    note: str = ""  # why it was declined, or how it failed


@dataclass
class Result:
    """One target's verdict on some cases: all of a `trueup check`, or one pytest item of a run."""

    target: str
    verdict: str = "unsupported"  # pass, fail, unsupported or error
    reason: str = ""  # for the last two
    suite: str = "attention"
    group: str = ""
    hardware: str = "cpu"
    dtype: str = ""
    layout: str = SINGLE_RANK
    ran: str = "not run"  # device, emulated or not run
    precision: tuple[str, ...] = ()  # declared
    seconds: float = 0.0
    required: bool = False  # its cell must run on the device
    known: str = ""  # the reason that a list of known failures gives for it, whether or not it failed
    by_layer: list[float] = field(default_factory=list)  # of a whole model: each layer's largest share of its budget
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)

    @property
    def cell(self) -> tuple[str, str, str, str]:
        return self.hardware, self.target, self.dtype, self.layout

    @property
    def id(self) -> str:
        """Also the pytest item's id. The layout of one rank is left out."""
        layout = "" if self.layout == SINGLE_RANK else self.layout
        return "-".join(filter(None, (self.hardware, self.target, self.dtype, layout, self.suite, self.group)))

    @property
    def cases(self) -> int:
        """How many were judged."""
        return sum(record.verdict in ("pass", "fail") for record in self.records)

    @property
    def used(self) -> float:
        """The largest share of the budget in a case that passed."""
        return max((record.used or 0.0 for record in self.records if record.verdict == "pass"), default=0.0)

    def declined(self) -> Counter[str]:
        return Counter(record.note for record in self.records if record.verdict == "declined")

    def conclude(self) -> None:
        """Sets the verdict from the records. Having checked nothing is never a pass."""
        if self.findings or any(record.verdict == "fail" for record in self.records):
            self.verdict = "fail"
        elif self.verdict != "error":
            self.verdict = "pass" if self.cases else "unsupported"
        if self.verdict == "unsupported":
            self.ran = "not run"
            reasons = "; ".join(reason for reason, _ in self.declined().most_common(2))
            self.reason = self.reason or (f"every case was declined: {reasons}" if reasons else "no case applies")


def exit_status(results: Iterable[Result]) -> int:
    """For targets that were each asked for by name."""
    verdicts = {result.verdict for result in results}
    return 1 if "fail" in verdicts else 0 if verdicts == {"pass"} else 2


def unmet_requirements(results: Sequence[Result]) -> list[tuple[str, str, str, str]]:
    """The required cells in which nothing ran on the device."""
    ran = {result.cell for result in results if result.ran == "device" and result.cases}
    return list(dict.fromkeys(result.cell for result in results if result.required and result.cell not in ran))


def fixed_known_failures(results: Sequence[Result]) -> list[str]:
    """The reasons of known failures whose cases ran and all passed."""
    failing = {result.known for result in results if result.verdict == "fail"}
    return sorted({result.known for result in results if result.known and result.verdict == "pass"} - failing)


def run_status(results: Sequence[Result]) -> int:
    """For a matrix, where cells that this machine cannot run are normal unless they are required."""
    if any(result.verdict == "fail" and not result.known for result in results):
        return 1
    broken = any(result.verdict == "error" for result in results) or unmet_requirements(results)
    return 2 if broken or not any(result.cases for result in results) else 0
