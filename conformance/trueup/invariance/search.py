"""Runs one group: its fixed workloads, then what Hypothesis draws. A failure is shrunk, and stored as a script."""

import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from hypothesis import HealthCheck, Phase, Verbosity, assume, given, seed, settings
from hypothesis.errors import Flaky, Unsatisfiable
from hypothesis.stateful import run_state_machine_as_test

from trueup.errors import CannotRun, Unavailable
from trueup.invariance import FIRST_FAMILY, STATE_MACHINE, SUITE, Effort, Setup
from trueup.invariance.audit import EVENTS
from trueup.invariance.catalogue import PROPERTIES
from trueup.invariance.judging import judge
from trueup.invariance.machine import FIXED_HISTORY, CacheMachine, History
from trueup.invariance.rig import Rig
from trueup.invariance.workloads import Workload
from trueup.leftovers import scratch_folder
from trueup.reproducers import with_reproducer
from trueup.results import Finding, Record
from trueup.violations import Violation
from trueup_engine import RankPool

HISTORIES_PER_EXAMPLE = 5
ACTIONS = 15  # rules applied in a history, at most


@dataclass
class Checked:
    records: list[Record] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Spent(BaseException):
    """Ends Hypothesis's run, which catches every `Exception`."""


class _Search:
    """Counts the passes until the first failure, and from then on keeps the smallest failure."""

    def __init__(self, effort: Effort) -> None:
        self.checked = Checked()
        self.failure: tuple[Workload | History, Violation] | None = None
        self.effort, self._runs_left, self._started = effort, effort.shrinks, 0.0

    def begin(self) -> None:
        self._runs_left -= self.failure is not None
        if self._runs_left < 0:
            raise _Spent
        self._started = time.monotonic()

    def passed(self, case: Workload | History, used: float | None) -> None:
        if not self.failure:
            self._record(case, "pass", used)

    def failed(self, case: Workload | History, violation: Violation) -> None:
        if not self.failure:
            self._record(case, "fail", note=str(violation))
        if not self.failure or case.size <= self.failure[0].size:
            self.failure = case, violation

    def explore(self, group: str, examples: int, run: Callable[[Callable, settings], None]) -> None:
        if self.failure:  # a fixed case has failed, and drawn ones may lead to a smaller failure
            examples = self.effort.shrinks
        if not examples:
            return
        chosen = settings(
            max_examples=examples,
            stateful_step_count=ACTIONS,
            phases=[Phase.generate, Phase.shrink],
            database=None,
            deadline=None,
            derandomize=False,
            report_multiple_bugs=False,
            verbosity=Verbosity.quiet,
            suppress_health_check=list(HealthCheck),
        )
        with suppress(Violation, _Spent, Unsatisfiable):
            try:
                run(seed(self.effort.seed << 32 | zlib.crc32(group.encode())), chosen)
            except Flaky:  # a failure that does not recur is one all the same, and has been kept
                if not self.failure:
                    raise

    def _record(self, case: Workload | History, verdict: str, used: float | None = None, note: str = "") -> None:
        """A name is only a place in the order, so that runs with different seeds have the same cases."""
        records, seconds = self.checked.records, round(time.monotonic() - self._started, 4)
        records.append(Record(f"example {len(records) + 1}", verdict, used, seconds, case.size, note))


def check_family(
    setup: Setup, groups: Sequence[str], effort: Effort, failures: Path | None = None, ranks: RankPool | None = None
) -> Checked:
    """Those of the properties that the family can show, up to the first that fails."""
    checked = Checked()
    with scratch_folder() as folder:
        rig = Rig(setup, folder, ranks)
        for group in groups:
            if _why_not(rig, group) is None and not checked.findings:
                found = _check(rig, group, effort, failures)
                checked.records += [each._replace(case=f"{group}: {each.case}") for each in found.records]
                checked.findings += [replace(each, case=f"{group}: {each.case}") for each in found.findings]
                checked.notes += [f"{group}: {note}" for note in found.notes]
    return checked


def check_group(setup: Setup, group: str, effort: Effort, failures: Path | None = None) -> Checked:
    """`failures` is the folder for a reproducer."""
    with scratch_folder() as folder:
        rig = Rig(setup, folder)
        if reason := _why_not(rig, group):
            raise Unavailable(reason)
        return _check(rig, group, effort, failures)


def _why_not(rig: Rig, group: str) -> str | None:
    if group == "graph-padding" and not rig.can_replay:
        return f"backend {rig.backend.name} cannot be captured in a graph"
    if group == "window-pool" and not rig.windowed:
        return f"{rig.setup.family} has no window"
    if rig.setup.family != FIRST_FAMILY and (group == STATE_MACHINE or PROPERTIES[group].exact):
        return f"{group} takes no result from the layers, so it runs only on {FIRST_FAMILY}"
    return None


def _check(rig: Rig, group: str, effort: Effort, failures: Path | None) -> Checked:
    search, setup = _Search(effort), rig.setup
    if group == STATE_MACHINE:
        _check_histories(rig, search, effort.drawn * HISTORIES_PER_EXAMPLE)
    else:
        _check_property(rig, search, group, effort.drawn)
    if search.failure:
        case, violation = search.failure
        smallest = case.describe(rig.windowed) if isinstance(case, Workload) else case.describe()
        finding = violation.finding(search.checked.records[-1].case)
        finding = replace(finding, summary=f"{finding.summary} Smallest case found: {smallest}.")
        stored = {"setup": asdict(setup), "group": group, "case": asdict(case)}
        search.checked.findings = with_reproducer([finding], failures, SUITE, stored)
    return search.checked


def _check_property(rig: Rig, search: _Search, group: str, drawn: int) -> None:
    checked = PROPERTIES[group]
    fixed = (rig.recurrent and checked.with_snapshots) or checked.fixed

    def attempt(workload: Workload) -> bool:
        """Whether the variation happened. If it did not, the workload does not count."""
        search.begin()
        try:
            happened, used = judge(rig, checked, workload)
        except Violation as violation:
            search.failed(workload, violation)
            raise
        if happened:
            search.passed(workload, used)
        return happened

    def run(seeded: Callable, chosen: settings) -> None:
        @seeded
        @chosen
        @given(checked.strategy)
        def holds(workload: Workload) -> None:
            assume(attempt(workload))

        holds()

    with suppress(Violation):
        for workload in fixed:
            if not attempt(workload):
                raise CannotRun(f"{group} would test nothing: it expects that {checked.evidence}, in {workload}")
    search.explore(group, drawn, run)
    if search.failure:
        return
    if len(search.checked.records) < len(fixed) + drawn:
        raise CannotRun(f"{group} tested too little: it was rare that {checked.evidence}")
    search.checked.notes.append(f"In every example, {checked.evidence}.")


def _check_histories(rig: Rig, search: _Search, count: int) -> None:
    events: list[str] = []

    def ended(history: History, violation: Violation | None, seen: set[str]) -> None:
        if violation:
            search.failed(history, violation)
        elif len(search.checked.records) <= count:
            search.passed(history, None)
            events.extend(seen)

    def run(seeded: Callable, chosen: settings) -> None:
        def machine() -> CacheMachine:
            search.begin()
            return CacheMachine(rig, ended)

        run_state_machine_as_test(seeded(machine), settings=chosen)

    search.begin()
    try:
        ended(FIXED_HISTORY, None, FIXED_HISTORY.play(rig))
    except Violation as violation:
        search.failed(FIXED_HISTORY, violation)
    search.explore(STATE_MACHINE, count, run)
    if search.failure:
        _drop_actions(rig, search)
        return
    if missing := [event for event in EVENTS if event not in events]:
        raise CannotRun(f"the state machine tested too little: no history had {missing[0]}")
    search.checked.notes.append("Histories with " + ", ".join(f"{event}: {events.count(event)}" for event in EVENTS))


def _drop_actions(rig: Rig, search: _Search) -> None:
    """Hypothesis cannot shrink the fixed history, and takes thousands of runs to finish with a drawn one."""
    assert search.failure
    for index in reversed(range(min(search.failure[0].size, search.effort.shrinks))):
        history = search.failure[0]
        assert isinstance(history, History)
        shorter = replace(history, actions=history.actions[:index] + history.actions[index + 1 :])
        try:
            shorter.play(rig)
        except Violation as violation:
            search.failed(shorter, violation)
