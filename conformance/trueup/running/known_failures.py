"""Failures that are known and do not gate a release. Each target has a file of them. They still run."""

import glob
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from trueup.results import Result
from trueup.running.toml_files import checked, read_toml


@dataclass(frozen=True)
class KnownFailure:
    target: str
    item: str  # patterns, in which * stands for any text
    case: str
    reason: str

    def covers(self, result: Result, case: str) -> bool:
        target = result.target.rpartition(":")[2].lower()  # a function's file is named after the function alone
        return self.target == target and _fits(result.id, self.item) and _fits(case, self.case)


def _fits(text: str, pattern: str) -> bool:
    return fnmatchcase(text.lower(), "*".join(map(glob.escape, pattern.strip().lower().split("*"))))


def read_known_failures(folder: Path) -> tuple[KnownFailure, ...]:
    known = []
    for path in sorted(folder.glob("*.[tT][oO][mM][lL]")):
        for number, table in enumerate(checked(read_toml(path), str(path), {}, failure=[])["failure"], 1):
            entry = checked(table, f"{path}: failure {number}", {"item": str, "reason": str}, case="*")
            known.append(KnownFailure(path.stem.lower(), entry["item"], entry["case"], entry["reason"].strip()))
    return tuple(known)


def known_reason(result: Result, known: tuple[KnownFailure, ...]) -> str:
    """The reason for a failed result if entries cover every case that failed, and for a passed one if any applies."""
    cases = [record.case for record in result.records if record.verdict == result.verdict] or [""]
    reasons = [next((entry.reason for entry in known if entry.covers(result, case)), "") for case in cases]
    return "" if result.verdict == "fail" and not all(reasons) else next(filter(None, reasons), "")
