import subprocess
import sys

import pytest

from trueup.engine_faults.speculation import FAULTS
from trueup.errors import CannotRun
from trueup.speculating import Trial
from trueup.speculating.checking import check
from trueup.verifying.checks import verify_here
from trueup.verifying.plan import Plan
from trueup_engine import Engine

# `trueup faults` runs them all.
SAMPLE = ("tree-mask-causal", "draft-tree-mask-causal", "rejected-guess-drawn-again")


@pytest.mark.parametrize("fault", [each for each in FAULTS if each.name in SAMPLE], ids=lambda f: f.name)
def test_a_fault_is_caught_and_named(fault):
    assert fault.found in fault.detect().findings[0].summary


def test_the_script_reaches_every_length_and_both_sides_of_a_tree():
    paths = set()

    def engine(*arguments, **options):
        made = Engine(*arguments, **options)
        keep = made.cache.keep
        made.cache.keep = lambda lease, path: (paths.add(tuple(path)), keep(lease, path))
        return made

    plan = Plan("tiny:qwen2", "cpu", "fp32", tokens=40, speculate="ngram", draft_tokens=6, draft_branches=3)
    assert verify_here(plan, engine).verdict == "pass"
    assert {len(path) - 1 for path in paths} >= {0, 1, 2, 3, 4}
    assert {path == tuple(range(len(path))) for path in paths if len(path) > 2} == {False, True}


def test_trees_are_declined_on_ascend():
    result = check(Trial("greedy", branches=2, backend="ascend", dtype="bf16", size=2))
    assert (result.verdict, "draft_branches=1" in result.reason) == ("unsupported", True)


def test_a_checkpoint_that_cannot_be_written_is_no_fault_of_the_engine(monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError("read-only")

    monkeypatch.setattr("trueup.tiny.save_file", refuse)
    with pytest.raises(CannotRun, match="cannot write a checkpoint"):
        check(Trial("greedy"))


def test_a_failure_leaves_a_reproducer(tmp_path):
    def engine(*arguments, **options):
        made = Engine(*arguments, **options)
        made.cache.keep = lambda lease, path: made.cache.advance(lease, len(path))
        return made

    finding = check(Trial("greedy", branches=2, size=12), tmp_path, engine).findings[0]
    [script] = tmp_path.iterdir()
    assert finding.reproducer == str(script)
    assert subprocess.run([sys.executable, script], check=False).returncode == 0  # the real engine has no such fault
