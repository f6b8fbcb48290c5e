"""What changed since a baseline: verdicts and coverage. `drift` compares the numbers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from trueup.errors import CannotRun
from trueup.reports.drift import Change, grown_errors, slowdowns
from trueup.reports.matrix import PLACES, explanation, grouped, headline, outranking, place
from trueup.result_files import Run
from trueup.results import SHRUNK, Result
from trueup.words import cell_name, counted, some

VARYING_GROUPS = ("search", "")  # their cases depend on the seed; those of a `trueup check` on its speed too


class Section(NamedTuple):
    title: str
    noun: str
    gates: bool  # whether an entry makes the exit status 1
    changes: list[Change]


class Index:
    """Finds an item's results. Those of `trueup check` span several dtypes, and count for each."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.results = [result for run in runs for result in run.results]
        self._items = grouped(self.results, self._key)

    @staticmethod
    def _key(result: Result) -> tuple[str, ...]:
        return result.hardware, result.target, result.layout, result.suite, result.group

    def like(self, result: Result) -> list[Result]:
        return [other for other in self._items.get(self._key(result), ()) if _dtypes(other) & _dtypes(result)]


def compare(baseline: Sequence[Run], runs: Sequence[Run], strict: bool = False) -> list[Section]:
    before, now = Index(baseline), Index(runs)
    return [
        Section("New failures", "new failure", True, _distinct(_new_failures(before, now))),
        Section("Lost coverage", "coverage gap", True, _distinct(_lost_coverage(before, now))),
        Section("Error grew inside its budget", "grown error", strict, list(grown_errors(baseline, runs))),
        Section("Slowdowns", "slowdown", strict, [*slowdowns(baseline, runs), *_distinct(_shrunk(before, now))]),
        Section("Newly listed as known", "newly known failure", False, _distinct(_newly_known(before, now))),
        Section("Fixes", "fix", False, _distinct(_fixes(before, now))),
    ]


def _distinct(changes: Iterable[Change]) -> list[Change]:
    return list({change.subject: change for change in changes}.values())


def _dtypes(result: Result) -> set[str]:
    return set(result.dtype.split(","))


def _cases(results: Iterable[Result], *verdicts: str) -> set[str]:
    return {record.case for result in results for record in result.records if record.verdict in verdicts}


def _failing(results: Iterable[Result]) -> list[Result]:
    return [result for result in results if result.verdict == "fail"]


def _new_failures(before: Index, now: Index) -> Iterator[Change]:
    for result in _failing(now.results):
        earlier = [other for other in before.like(result) if other.ran == result.ran]
        if result.known and not any(other.known == result.known for other in earlier):
            continue  # somebody has just accepted it
        broken = _cases([result], "fail") & _cases(earlier, "pass") - _cases(earlier, "fail")
        if not result.known and not _failing(earlier):
            yield Change(result.id, headline(result))
        elif broken:
            excused = "it is listed as known" if result.known else "it failed before"
            yield Change(result.id, f"{excused}, but {counted(len(broken), 'more case')} failed, such as {min(broken)}")


def _newly_known(before: Index, now: Index) -> Iterator[Change]:
    for result in _failing(now.results):
        if result.known and not any(other.known == result.known for other in before.like(result)):
            yield Change(result.id, result.known)


def _fixes(before: Index, now: Index) -> Iterator[Change]:
    for result in _failing(before.results):
        later = [other for other in now.like(result) if _at_least(other, result)]
        failed = _cases([result], "fail")
        # Another seed's search may just not have drawn the case.
        retried = result.group not in VARYING_GROUPS or not failed or failed & _cases(later, "pass")
        if later and retried and all(other.verdict == "pass" for other in later):
            yield Change(result.id, f"passes now. It was: {headline(result)}")


def _at_least(later: Result, earlier: Result) -> bool:
    """Whether it ran, and in as good a place."""
    return place(later) != "not run" and PLACES.index(place(later)) <= PLACES.index(place(earlier))


def _lost_coverage(before: Index, now: Index) -> Iterator[Change]:
    covered = [result for result in outranking(before.results) if result.cases]
    for cell, results in grouped(covered, lambda result: result.cell).items():
        losses = [(result, _loss(result, now.like(result))) for result in results]
        items = len({result.id for result in results})
        if items > 1 and len(kinds := {loss for _, loss in losses}) == 1 and (loss := kinds.pop()):
            cases = counted(sum(result.cases for result in results), "case")
            yield Change(cell_name(cell), f"the whole cell ({counted(items, 'item')}, {cases}) {loss}")
        else:
            yield from (Change(result.id, loss) for result, loss in losses if loss)


def _loss(earlier: Result, later: Sequence[Result]) -> str | None:
    if not later:
        return "is gone"
    able = [result for result in later if _at_least(result, earlier)]
    if not able and any(place(result) == "emulated" for result in later):
        return "fell from the device to emulation"
    if not able:
        return f"no longer runs: {explanation(later[0])}"
    if dropped := _dtypes(earlier).difference(*map(_dtypes, able)):
        return f"is no longer checked in {some(sorted(dropped))}"
    missing = _cases([earlier], "pass", "fail") - _cases(able, "pass", "fail", "advisory")
    declined = [
        record
        for result in able
        for record in result.records
        if record.verdict == "declined" and record.case in missing
    ]
    if declined:
        count = counted(len({record.case for record in declined}), "case")
        return f"now declines {count} ({declined[0].note}), such as {declined[0].case}"
    gone, _ = _unmatched(earlier, able)
    return f"lost {counted(len(gone), 'fixed case')}, such as {min(gone)}" if gone else None


def _shrunk(before: Index, now: Index) -> Iterator[Change]:
    """A slower machine does this as well as a slower kernel, so it is not lost coverage."""
    for result in outranking(before.results):
        able = [other for other in now.like(result) if _at_least(other, result)]
        if any(SHRUNK in other.notes for other in able) and (cases := _unmatched(result, able)[1]):
            count = counted(len(cases), "fixed case")
            yield Change(result.id, f"{count} ran smaller, to suit the kernel's speed there, such as {min(cases)}")


def _unmatched(earlier: Result, able: Sequence[Result]) -> tuple[set[str], set[str]]:
    """The fixed cases that are no longer judged: those that are gone, and those that were made smaller."""
    judged = _cases(able, "pass", "fail", "advisory")
    missing = _cases([earlier], "pass", "fail") - judged
    # A failure changes which cases follow it, and is reported as itself.
    if not missing or earlier.group in VARYING_GROUPS or _failing([earlier, *able]):
        return set(), set()
    # Some ran only in place of another: as a stand-in for it, or as a halving on the way up to it.
    stood_for = {then.case: record.case for record, then in pairwise(earlier.records) if record.verdict == "declined"}
    tried = judged | _cases(able, "declined")
    outgrown = judged.union(*map(_halvings, tried))
    missing = {name for name in missing - outgrown if stood_for.get(name) not in outgrown}
    if not any(SHRUNK in result.notes for result in able):
        return missing, set()
    shrunk = {name for name in missing if tried & (_halvings(name) | _halvings(stood_for.get(name, name)))}
    return missing - shrunk, shrunk


def _halvings(name: str) -> set[str]:
    from trueup.case_ids import case_id, parse_case

    found = set()
    with suppress(CannotRun):  # not every suite's ids are those of kernel cases
        case = parse_case(name)
        while half := case.halved():
            found.add(case_id(case := half))
    return found
