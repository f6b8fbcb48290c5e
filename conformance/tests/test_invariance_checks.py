"""The invariance suite itself: it catches planted faults, explains them, and never passes vacuously."""

from pathlib import Path

import pytest

from trueup.engine_faults import serving
from trueup.errors import CannotRun, Unavailable
from trueup.invariance import PROPERTY_NAMES, STATE_MACHINE, Effort, Setup, reproducing
from trueup.invariance.driving import serve
from trueup.invariance.properties import PROPERTIES
from trueup.invariance.rig import Rig
from trueup.invariance.search import check_family, check_group
from trueup.invariance.workloads import Ask, Workload
from trueup.reproducers import read_reproducer

MODULE = """
import numpy as np
from trueup_engine import Engine
from trueup_engine.backends import as_function, load_backend

right = as_function(load_backend("torch"))


def honest(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=None):
    return right(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=window)


def wrong_scale(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=None):
    return right(q, k_cache, v_cache, page_table, q_lens, kv_lens, 2 * scale, window=window)


def windowless(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale):
    raise AssertionError


def declining(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=None):
    raise NotImplementedError("not today")


def raising(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=None):
    raise RuntimeError("illegal address")


def with_uncleared_states(*arguments, **options):
    '''A new request starts from the slot that it is given to write, which holds zeros only in a fresh pool.'''
    engine = Engine(*arguments, **options)
    prepare = engine.runner.prepare

    def altered(step, buffers):
        step.state_slots[:, 0] = np.where(step.kv_lens == step.q_lens, *step.state_slots.T[::-1])
        return prepare(step, buffers)

    engine.runner.prepare = altered
    return engine


def without_prefix_cache(*arguments, **options):
    return Engine(*arguments, **options | {"prefix_cache": False})
"""


def faulty(name, **fields):
    return Setup(engine=f"{serving.__name__}:{name}", **fields)


@pytest.fixture
def subjects(tmp_path, monkeypatch):
    (tmp_path / "invariance_subjects.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    return "invariance_subjects"


def test_the_suite_lists_every_property():
    assert tuple(PROPERTIES) == PROPERTY_NAMES


@pytest.mark.parametrize("fault", serving.FAULTS, ids=lambda fault: fault.name)
def test_each_fault_is_caught_by_the_group_that_is_meant_to(fault):
    result = fault.detect()
    assert (result.verdict, result.group) == ("fail", fault.aimed_at)
    # A fault that merely crashed would show nothing about the checks.
    assert result.findings[0].kind == "value"


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_a_wrong_prefix_shows_in_low_precision(dtype):
    assert check_group(faulty("PositionsOmitCachedPrefix", dtype=dtype), "prefix-hits", Effort(0)).findings


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("PositionsOmitCachedPrefix", "is fed token"),
        ("PrefixKeyMissesLastToken", "holds the key of another prefix"),
        ("PaddingKeepsOldSlots", "padding row"),
        ("WindowPageFreedEarly", "of the window pool, where the slot holds nothing"),
        ("WindowSlotsNotTranslated", "of the window pool"),
        ("ReservedPageLeaks", "has lost a page"),
    ],
)
def test_the_state_machine_sees_faults_without_any_arithmetic(fault, words):
    (finding,) = check_group(faulty(fault), STATE_MACHINE, Effort(5)).findings
    assert words in finding.summary


@pytest.mark.parametrize(
    ("fault", "group"), [("PositionsRestartInEachChunk", "chunking"), ("ReservedPageLeaks", STATE_MACHINE)]
)
def test_a_failure_is_shrunk_and_its_script_fails_until_the_fault_is_gone(fault, group, tmp_path, monkeypatch, capsys):
    checked = check_group(faulty(fault), group, Effort(0, shrinks=20), tmp_path)
    script = Path(checked.findings[0].reproducer)
    case = read_reproducer(script)["case"]
    size = len(case["actions"]) if "actions" in case else sum(ask["length"] + ask["output"] for ask in case["asks"])
    assert size < checked.records[-1].size

    monkeypatch.setattr(reproducing, "prepare_process", str)  # it would switch on Triton's interpreter for good
    for engine, status, verdict in ((faulty(fault).engine, 1, "FAIL"), (Setup.engine, 0, "PASS")):
        with pytest.raises(SystemExit) as ended:
            exec(script.read_text().replace(faulty(fault).engine, engine), {"__name__": "__main__"})
        assert (ended.value.code, capsys.readouterr().out[:4]) == (status, verdict)


def test_a_finding_names_the_variation_the_request_and_the_position():
    (finding,) = check_group(faulty("PositionsOmitCachedPrefix"), "prefix-hits", Effort(0)).findings
    assert finding.summary.startswith(
        "Reusing a cached prefix changed position 16 (in the prompt) of request 1 (12 tokens from the cache)"
    )


def test_a_kernel_that_is_always_wrong_is_not_blamed_on_the_variation(subjects):
    assert not check_group(Setup(f"{subjects}:honest"), "chunking", Effort(0)).findings
    (finding,) = check_group(Setup(f"{subjects}:wrong_scale"), "chunking", Effort(0)).findings
    assert "also wrong when the request runs alone" in finding.summary


def test_an_exception_is_a_failure_with_its_traceback(subjects):
    (finding,) = check_group(Setup(f"{subjects}:raising"), "chunking", Effort(0)).findings
    assert finding.kind == "exception" and "illegal address" in finding.summary and "in raising" in finding.detail


@pytest.mark.parametrize(("name", "reason"), [("windowless", "no parameter 'window'"), ("declining", "not today")])
def test_a_backend_that_declines_is_not_run(subjects, name, reason):
    with pytest.raises(Unavailable, match=reason):
        check_group(Setup(f"{subjects}:{name}"), "chunking", Effort(0))


@pytest.mark.parametrize("group", ["prefix-hits", "window-pool", "eviction", STATE_MACHINE])
def test_an_engine_that_never_hits_its_cache_does_not_pass(subjects, group):
    with pytest.raises(CannotRun, match=r"test nothing|too little"):
        check_group(Setup(engine=f"{subjects}:without_prefix_cache"), group, Effort(0))


def test_free_recurrent_slots_are_poisoned(subjects, tmp_path):
    setup = Setup(engine=f"{subjects}:with_uncleared_states", family="falcon_h1")
    (finding,) = check_family(setup, ["window-pool", "chunking", "eviction"], Effort(0), tmp_path).findings
    assert finding.case == "chunking: example 1" and "not finite" in finding.summary
    assert read_reproducer(Path(finding.reproducer))["setup"]["family"] == "falcon_h1"


def test_a_reproducer_from_before_families_replays(monkeypatch):
    monkeypatch.setattr(reproducing, "prepare_process", str)
    setup = {
        "backend": "torch",
        "dtype": "fp32",
        "device": "cpu",
        "engine": faulty("PositionsRestartInEachChunk").engine,
    }
    assert reproducing.replay_example(setup, "chunking", {"asks": [{"length": 9}], "step_tokens": 4}, False) == 1


def test_no_variation_is_seen_in_a_plain_run(tmp_path):
    workload = Workload((Ask(20, 3), Ask(20, 3, shared=20)))
    served = serve(Rig(Setup(), tmp_path), workload)
    assert [name for name, checked in PROPERTIES.items() if checked.happened(workload, served)] == []


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_the_exact_model_has_logits_on_a_grid(dtype, tmp_path):
    served = serve(Rig(Setup(dtype=dtype), tmp_path), Workload((Ask(40, 3, scored=True),)), exact=True)
    eighths = 8 * served.completions[0].logits
    assert (eighths == eighths.round()).all() and eighths.std() > 8


def test_seeds_change_the_workloads_but_not_the_names():
    def run(seed):
        records = check_group(Setup(), "sampling", Effort(3, seed=seed)).records
        return [record.case for record in records], [record.size for record in records]

    first, again, other = run(1), run(1), run(2)
    assert first == again and first[0] == other[0] and first[1] != other[1]
