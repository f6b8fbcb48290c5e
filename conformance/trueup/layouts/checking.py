"""`trueup verify` on kept ranks, for given plans and for drawn ones."""

from dataclasses import replace
from pathlib import Path

from trueup.changes import Trial
from trueup.changes.checking import check
from trueup.errors import CannotRun
from trueup.harness.sampling import sample
from trueup.layouts import MOST_RANKS
from trueup.layouts.strategy import plans, simpler, why_not
from trueup.results import Result
from trueup.verifying.checks import verify_here
from trueup.verifying.kept_ranks import KeptRanks
from trueup.verifying.plan import TINY, Plan
from trueup_engine import BadOption
from trueup_engine.layout import Layout


class LayoutChecks:
    def __init__(self) -> None:
        self._ranks = KeptRanks(MOST_RANKS)

    def verify(self, plan: Plan) -> Result:
        try:  # a mistake in a matrix, which must not read as a layout that does not apply
            Layout.parse(plan.layout)
        except BadOption as error:
            raise CannotRun(str(error)) from None
        if rule := why_not(plan.model.removeprefix(TINY), str(plan.layout)):
            return replace(plan.blank_result(), reason=rule)
        return verify_here(plan, self._ranks.engine)

    def change(self, trial: Trial, failures: Path | None) -> Result:
        return check(trial, failures, self._ranks)

    def draw(self, base: Plan, count: int) -> list[Plan]:
        """Hypothesis often varies one field of an earlier example, so a few are taken far apart."""
        drawn = sample(plans(base), base.seed)
        return drawn[:: max(1, len(drawn) // count)][:count]

    def shrink(self, plan: Plan, result: Result) -> tuple[Plan, Result]:
        """The simplest plan that still fails."""
        for candidate in simpler(plan):
            if (found := self.verify(candidate)).findings:
                return self.shrink(candidate, found)
        return plan, result
