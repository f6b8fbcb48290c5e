"""Gives cases to a worker and keeps the score: records, and stand-ins for declined cases."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from trueup.case_ids import case_id
from trueup.contract import Case, Scope
from trueup.dtypes import ARITHMETIC, FP8
from trueup.harness.explaining import Explainer
from trueup.harness.pace import Pace
from trueup.harness.shrinking import Failure
from trueup.harness.subject import Outcome, Trial
from trueup.harness.worker import Worker
from trueup.ops import load_operation
from trueup.results import Finding, Record, Result

SLOWEST = 3.0  # seconds that a case may be expected to take: a tenth of what counts as a hang
MOST_CRASHES = 8  # each costs a new process


class Session:
    def __init__(
        self,
        worker: Worker,
        result: Result,
        dtypes: Iterable[str] | None,
        failures: Path | None,  # the folder for reproducers; None to stop at the first failure, unexplained
        *,
        thorough: bool = False,
        explained: dict[Failure, Finding] | None = None,  # shared by sessions on one kernel, which add to it
        on_case: Callable[[Result], None] = lambda _: None,
    ) -> None:
        self.worker, self.result, self.failures, self.on_case = worker, result, failures, on_case
        self.explainer = Explainer(worker, result, failures, {} if explained is None else explained)
        self.operation = load_operation(worker.subject.op)
        fp8 = self.operation.fp8_parameters
        possible = (*ARITHMETIC, *(FP8 if fp8 and worker.loaded.parameters.issuperset(fp8) else ()))
        wanted = tuple(dtype for dtype in dtypes or possible if dtype in possible)
        if missing := [dtype for dtype in dtypes or () if dtype not in possible]:
            why = f"the kernel does not name {' and '.join(fp8)}" if fp8 else f"{self.operation.name} has no fp8 cases"
            result.notes.append(f"{' and '.join(missing)} not checked: {why}")
            result.reason = "" if wanted else why
        self.scope = Scope(worker.loaded.parameters, wanted, thorough)
        result.precision = tuple(sorted(worker.loaded.precision))
        self.pace = Pace()
        self.stopped = False  # more cases would tell nothing new
        self.shrunk = False  # a case was made smaller to suit the kernel's pace
        self._tried: set[Case] = set()
        self._unjudged: set[Case] = set()  # declined, and their stand-ins too
        self._accepted: Case | None = None
        self._accepts: dict[str, bool] = {}
        self._crashes = 0

    def edge_cases(self, dtype: str) -> dict[str, list[Case]]:
        groups: dict[str, list[Case]] = {}
        for group, case in self.operation.edge_cases(replace(self.scope, dtypes=(dtype,))):
            groups.setdefault(group, []).append(case)
        return groups

    def random_cases(self, seed: int, most: int | None = None) -> Iterator[Case]:
        """Once one of them was declined in every shape, the rest leave out the options that the kernel declines."""
        from trueup.harness.sampling import endless_cases

        for case in endless_cases(self.operation.strategy(self.scope), seed, most):
            yield case
            if case in self._unjudged:
                break
        taken = frozenset(name for name in self.scope.parameters if not self._declines(name))
        yield from endless_cases(self.operation.strategy(replace(self.scope, parameters=taken)), seed, most)

    def _declines(self, parameter: str) -> bool:
        """Judging by the first edge case with only this option, and by its stand-ins."""
        fp8, accepted = frozenset(self.operation.fp8_parameters), self._foothold
        cases = (case for _, case in self.operation.edge_cases(self.scope) if case.parameters() - fp8 == {parameter})
        if not accepted or not (case := next(cases, None)):
            return False
        return all(self.worker.run(Trial(each)).verdict == "declined" for each in (case, *case.like(accepted)))

    def attempt(self, case: Case) -> None:
        """If the kernel declines, the nearest case that it accepts is judged as well."""
        if case in self._tried or self.stopped:
            return
        outcome = self._run(case)
        self._record(case, outcome)
        if outcome.verdict != "declined":
            return
        accepted = self._foothold
        for nearest in case.like(accepted) if accepted else ():
            stand_in = self.pace.fitted(nearest, 2 * SLOWEST)
            if stand_in not in self._tried and (outcome := self._run(stand_in)).verdict != "declined":
                self._record(stand_in, outcome)
                self.shrunk |= stand_in != nearest
                return
        self._unjudged.add(case)

    def attempt_within(self, case: Case, seconds: float) -> bool:
        """Works up to the case through its halvings while each is sure to be quick enough. True if it got there."""
        while (fitted := self.pace.fitted(case, seconds)) not in self._tried and not self.stopped:
            self.attempt(fitted)
        self.shrunk |= case not in self._tried and not self.stopped
        return case in self._tried

    def accepts(self, dtype: str) -> bool:
        """Whether the kernel takes any small case in this dtype. If not, that is recorded as one declined case."""
        if dtype not in self._accepts:
            scope = replace(self.scope, dtypes=(dtype,))
            edges = sorted((case for _, case in self.operation.edge_cases(scope)), key=lambda case: max(case.work()))
            cases = chain(self.operation.footholds(scope), edges[: len(edges) * 3 // 4 + 1])
            if self._accepted:  # its shape is known, so a few tries tell
                cases = chain(*([case, *case.like(self._accepted)] for case in islice(cases, 8)), edges[:40])
            declined = None
            for case in cases:
                outcome = self.worker.run(Trial(case))
                if outcome.verdict == "fail":
                    self._record(case, outcome)
                if outcome.verdict != "declined":
                    self._accepted, declined = self._accepted or case, None
                    break
                declined = declined or (case, outcome)
            self._accepts[dtype] = declined is None
            if declined:
                self._record(*declined)
        return self._accepts[dtype]

    @property
    def _foothold(self) -> Case | None:
        """A case that the kernel accepts."""
        for dtype in self.scope.dtypes:
            if self._accepted is None:
                self.accepts(dtype)
        return self._accepted

    def _run(self, case: Case) -> Outcome:
        self._tried.add(case)
        outcome = self.worker.run(Trial(case, self.explainer.assumed))
        if outcome.used is not None:
            # An accelerator's time goes to compiling, and no case is large for it.
            if self.worker.subject.device == "cpu":
                self.pace.record(case, outcome.seconds)
            self._accepted = self._accepted or case
        return outcome

    def _record(self, case: Case, outcome: Outcome) -> None:
        result, verdict = self.result, outcome.verdict
        if verdict == "fail" and outcome.kind == "value" and case.advisory() and not self.worker.loaded.ours:
            verdict = "advisory"
        used = None if outcome.used is None else float(f"{outcome.used:.4g}")
        seconds = round(outcome.seconds, 6)
        result.records.append(Record(case_id(case), verdict, used, seconds, case.work()[0], outcome.message))
        if verdict != "declined" and result.ran != "emulated":
            result.ran = "emulated" if outcome.emulated else "device"
        self.on_case(result)
        if outcome.remark and outcome.remark not in result.notes:
            result.notes.append(outcome.remark)
        if verdict == "advisory":
            self._note_advisory(case)
        if verdict == "fail":
            self._crashes += outcome.kind in ("crash", "exception") and not self.worker.running
            self.stopped = self.failures is None or outcome.kind == "hang" or self._crashes >= MOST_CRASHES
            self.explainer.explain(case, outcome)

    def _note_advisory(self, case: Case) -> None:
        """Unless the case fails without the property at stake too, which is a fault like any other."""
        plain = next((simpler for simpler in case.simpler() if not simpler.advisory()), None)
        if plain:
            self.attempt(plain)
        note = f"not required, and not met: {case.advisory()}"
        if note not in self.result.notes and self.result.records[-1].verdict != "fail":
            self.result.notes.append(note)
