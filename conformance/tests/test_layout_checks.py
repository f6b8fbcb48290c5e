"""The checks on several ranks: planted faults are caught and named, and the draws reach what they should."""

import pytest

from trueup.engine_faults.layouts import FAULTS
from trueup.errors import CannotRun
from trueup.harness.sampling import sample
from trueup.layouts.strategy import plans, simpler, why_not
from trueup.suites.test_layouts import SAMPLE, _has_experts
from trueup.tiny import FAMILIES
from trueup.verifying.checks import verify_here
from trueup.verifying.kept_ranks import KeptRanks
from trueup.verifying.plan import Plan
from trueup_engine.layout import Layout


@pytest.fixture(scope="module")
def ranks():
    return KeptRanks(4)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_is_named(fault, ranks):
    result = fault.detect(ranks)
    assert result.verdict == "fail"
    assert fault.stage.found in result.findings[0].summary


def test_draws_reach_every_setting_and_uneven_loads():
    drawn = sample(plans(Plan("")), 0)
    layouts = [Layout.parse(plan.layout) for plan in drawn]
    for name, default in vars(Layout()).items():
        assert any(getattr(layout, name) != default for layout in layouts), name
    assert max(layout.ranks for layout in layouts) == 8
    assert any({"0", "1", "6"} <= set(plan.loads.split(",")) for plan in drawn)
    assert not any(why_not(plan.model.removeprefix("tiny:"), plan.layout) for plan in drawn)


def test_a_failing_plan_has_simpler_ones():
    plan = Plan("tiny:qwen3_moe", layout="tp=4,dp=2,overlap=on", loads="0,6")
    assert [(each.layout, each.loads) for each in simpler(plan)] == [
        ("tp=4,dp=2", "0,6"),
        ("tp=4,overlap=on", ""),
        ("tp=4,dp=2,overlap=on", ""),
    ]


def test_the_suite_knows_which_families_have_experts():
    assert all(_has_experts(family) != bool(why_not(family, "tp=2,ep=2")) for family in FAMILIES)
    assert not any(why_not(family, layout) for layout, families in SAMPLE.items() for family in families)


@pytest.mark.parametrize("loads", ["1", "0,0", "1,x", "60,60"])
def test_bad_loads(loads):
    with pytest.raises(CannotRun, match="a count for each of the 2 attention groups"):
        verify_here(Plan("tiny:llama", "cpu", layout="tp=2,dp=2", loads=loads))
