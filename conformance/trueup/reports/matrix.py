"""Results arranged as hardware x backend x layout, by dtype."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from trueup.results import SINGLE_RANK, Result, fixed_known_failures, unmet_requirements
from trueup.words import cell_name, share, some

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
PLACES = ("device", "emulated", "not run")  # best first
SEVERAL = "mixed"  # the column of a `trueup check`, whose one verdict covers several dtypes
DTYPES = ("fp32", "fp16", "bf16", "fp8", "e4m3", "e5m2")
STATES = ("fail", "error", "unmet", "known", "pass", "emulated", "not run")  # the first that applies stands for a cell


def grouped(values: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return dict(groups)


def state(result: Result) -> str:
    if result.verdict == "fail":
        return "known" if result.known else "fail"
    if result.verdict == "error":
        return "error"
    if result.verdict == "unsupported" or result.ran == "not run":
        return "not run"
    return "pass" if result.ran == "device" else "emulated"


def place(result: Result) -> str:
    return "not run" if state(result) == "not run" else result.ran


def column(result: Result) -> str:
    return SEVERAL if "," in result.dtype else result.dtype or "any"


def in_dtype_order(dtypes: Iterable[str]) -> list[str]:
    return sorted(set(dtypes), key=lambda dtype: (DTYPES.index(dtype) if dtype in DTYPES else len(DTYPES), dtype))


def outranking(results: Iterable[Result]) -> list[Result]:
    """Of each item, the results from its best place, and every failure or error from anywhere."""
    kept: list[Result] = []
    for same in grouped(results, lambda result: (result.cell, result.suite, result.group)).values():
        best = min(map(place, same), key=PLACES.index)
        shown = [result for result in same if place(result) == best or result.verdict in ("fail", "error")]
        if all(state(result) == "not run" for result in shown):
            # Counted once, with the reason from a machine that has the hardware, if there is one.
            shown = [min(shown, key=lambda result: result.reason == f"no {result.hardware} device")]
        kept += shown
    return kept


class Row(NamedTuple):
    hardware: str
    target: str
    layout: str


@dataclass
class Cell:
    results: list[Result]
    unmet: bool

    @property
    def name(self) -> str:
        return cell_name(self.results[0].cell)

    @cached_property
    def states(self) -> Counter[str]:
        return Counter(map(state, self.results)) + Counter(unmet=self.unmet)

    @property
    def state(self) -> str:
        return min(self.states, key=STATES.index)

    @cached_property
    def deciding(self) -> list[Result]:
        return [result for result in self.results if state(result) == self.state]

    @property
    def emulated(self) -> bool:
        """Whether its state rests on emulation alone."""
        return bool(self.deciding) and all(result.ran == "emulated" for result in self.deciding)

    @cached_property
    def used(self) -> float:
        return max((result.used for result in self.deciding), default=0.0)

    @property
    def label(self) -> str:
        """At most nine characters."""
        if self.state in ("pass", "emulated"):
            return f"{'emu' if self.emulated else 'ok+emu' if self.states['emulated'] else 'ok'} {share(self.used)}"
        word = {"fail": "FAIL", "error": "ERROR", "unmet": "UNMET", "known": "known", "not run": "-"}[self.state]
        return f"{word} emu" if self.emulated else word


class Place(NamedTuple):
    """What ran on the device, or emulated."""

    items: int
    cases: int
    passed: int  # items
    hardware: list[str]


class Matrix:
    def __init__(self, results: Sequence[Result]) -> None:
        self.results = outranking(results)
        self.unmet = unmet_requirements(results)
        self.now_passing = fixed_known_failures(results)
        self.by_state = {name: list[Result]() for name in STATES} | grouped(self.results, state)
        self.columns = in_dtype_order(map(column, self.results))
        self.device, self.emulated = self._ran("device"), self._ran("emulated")
        unmet = set(self.unmet)
        rows = grouped(self.results, lambda result: Row(result.hardware, result.target, result.layout))
        self.rows = {
            row: {
                dtype: Cell(same, any(result.cell in unmet for result in same))
                for dtype, same in grouped(rows[row], column).items()
            }
            for row in sorted(rows, key=lambda row: (row.hardware, row.target, row.layout != SINGLE_RANK, row.layout))
        }

    def _ran(self, where: str) -> Place:
        results = [result for result in self.results if place(result) == where]
        passed = sum(result.verdict == "pass" for result in results)
        hardware = sorted({result.hardware for result in results})
        return Place(len(results), sum(result.cases for result in results), passed, hardware)

    def not_run(self) -> list[tuple[str, int]]:
        """Items by reason."""
        return _by_reason(result.reason or "no reason given" for result in self.by_state["not run"])

    def declined(self) -> list[tuple[str, int]]:
        """Cases by reason."""
        records = (record for result in self.results for record in result.records)
        return _by_reason(record.note for record in records if record.verdict == "declined")

    def known(self) -> list[tuple[str, int]]:
        """Failing items by reason."""
        return Counter(result.known for result in self.by_state["known"]).most_common()


def _by_reason(reasons: Iterable[str]) -> list[tuple[str, int]]:
    """A list of reasons counts under its first, if that also stands alone. Else each combination would have a line."""
    counts, merged = Counter(reasons), Counter[str]()
    for reason, count in counts.items():
        first = reason.partition("; ")[0]
        merged[first if first in counts else reason] += count
    return merged.most_common()


def explanation(result: Result) -> str:
    """Why it did not pass."""
    if result.findings:
        return result.findings[0].summary
    failed = next((record for record in result.records if record.verdict == "fail"), None)
    return result.reason or (f"{failed.note or 'failed'} ({failed.case})" if failed else "no reason given")


def headline(result: Result) -> str:
    """A finding's first sentence is its diagnosis."""
    return explanation(result).partition(". ")[0] if result.findings else explanation(result)


def alike(results: Iterable[Result]) -> list[list[Result]]:
    """One fault fails many groups, and each shrinks to the same case. Such results are shown once."""

    def story(result: Result) -> Hashable:
        findings = tuple((finding.summary, finding.replay) for finding in result.findings)
        return result.cell, result.suite, result.verdict, result.ran, result.known, findings or explanation(result)

    return list(grouped(results, story).values())


def folded(entries: Iterable[tuple[str, str]]) -> list[tuple[list[str], str]]:
    """(subject, text) pairs, with the subjects of each text together."""
    groups = grouped(entries, lambda entry: entry[1])
    return [([subject for subject, _ in same], text) for text, same in groups.items()]


def braced(ids: Iterable[str], most: int = 40) -> list[str]:
    """Ids that differ only in their last part become one, as in cpu-torch-bf16-attention-{window, tree}."""
    stems = grouped(dict.fromkeys(ids), lambda name: name.rpartition("-")[0] or name)
    return [
        f"{stem}-{{{some([name[len(stem) + 1 :] for name in names], most)}}}" if len(names) > 1 else names[0]
        for stem, names in stems.items()
    ]
