"""What the author of a new Triton kernel is told."""

from pathlib import Path

import pytest

from trueup.case_ids import parse_case
from trueup.errors import CannotRun
from trueup.harness.session import Session
from trueup.harness.subject import Subject
from trueup.harness.worker import Worker
from trueup.results import Result

KERNEL = Path(__file__).parent / "programs" / "first_kernel.py"


@pytest.fixture
def judged(tmp_path):
    def judge(slip, case=""):
        result = Result(slip)
        with Worker(Subject(f"{KERNEL}:{slip}")) as worker:
            Session(worker, result, ["bf16"], tmp_path).attempt(parse_case(f"attention:{case}"))
        result.conclude()
        return result

    return judge


@pytest.mark.parametrize("slip", ["none", "through_an_integer", "described"])
def test_a_right_kernel_passes_without_remark(judged, slip):
    result = judged(slip, "requests=20/70+1/3,window=9,q_layout=fused,pages=shuffled")
    assert (result.verdict, result.notes) == ("pass", [])


@pytest.mark.parametrize(
    ("slip", "words", "line"),
    [
        ("unmasked_store", "writes past the end of Out at first_kernel.py:", "tl.store(out"),
        ("row_before", "offset -64 in a tensor of shape [1, 1, 64], by program (0, 0, 0)", "tl.store(out"),
        ("unmasked_load", "reads past the end of Q at first_kernel.py:", "q = tl.load("),
        ("empty_table", "reads past the end of Table at first_kernel.py:", "pages = tl.load("),
    ],
)
def test_a_stray_access_is_named_with_its_line(judged, slip, words, line):
    [finding] = judged(slip).findings
    assert finding.kind == "memory"
    assert words in finding.summary
    assert line in finding.detail


def test_a_short_read_past_the_page_table_is_a_note(judged):
    result = judged("unmasked_table", "requests=1/33,page_size=1")
    assert result.verdict == "pass"
    assert "reads past the end of Table at first_kernel.py:" in result.notes[0]


@pytest.mark.parametrize(
    ("slip", "case", "words"),
    [
        ("stale_sums", "requests=8/70", "does not rescale its accumulator when a later tile of 32 keys"),
        ("stale_total", "requests=8/70", "does not rescale its sum of weights when a later tile of 32 keys"),
        ("infinite_start", "requests=1/40,window=2", "NaN only for queries that see none of the first 32 keys"),
        ("none", "dk=128", "decline it by raising NotImplementedError"),
    ],
)
def test_a_mistake_is_named(judged, slip, case, words):
    assert words in judged(slip, case).findings[0].summary


def test_an_error_inside_a_kernel_shows_its_line_and_not_the_interpreter(judged):
    [finding] = judged("misspelled").findings
    assert finding.summary.startswith("The kernel raises AttributeError: module 'triton.language' has no attribute")
    assert "tl.amax(peak)" in finding.detail
    assert "interpreter" not in finding.detail.lower()
    assert "NotImplementedError" not in finding.summary


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (":forward", "is a Triton kernel, which needs a grid"),
        ("", "first_kernel.py:attention"),
        (":attention", "it needs slip, which the contract does not give"),
    ],
)
def test_a_wrong_target_is_refused_with_advice(name, words):
    with pytest.raises(CannotRun, match=words):
        Worker(Subject(f"{KERNEL}{name}"))
