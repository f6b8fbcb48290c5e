"""Handovers between layouts, on one set of ranks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trueup.invariance import Effort, Setup
from trueup.invariance.handover import RESHARDINGS
from trueup.invariance.search import Checked, check_family
from trueup_engine import RankPool


def check_reshardings(
    setup: Setup, sample: Sequence[tuple[str, str | None]], effort: Effort, failures: Path | None = None
) -> Checked:
    """Each family in its pair of layouts, or for None in all pairs, up to the first failure."""
    checked = Checked()
    with RankPool(4) as ranks:
        for family, pair in sample:
            groups = [pair] if pair else list(map(" to ".join, RESHARDINGS))
            found = check_family(replace(setup, family=family), groups, effort, failures, ranks)
            checked.records += [each._replace(case=f"{family}, {each.case}") for each in found.records]
            checked.findings += [replace(each, case=f"{family}, {each.case}") for each in found.findings]
            if checked.findings:
                break
    return checked
