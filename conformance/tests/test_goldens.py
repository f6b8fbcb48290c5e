import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from trueup.budgets import rmsnorm as rmsnorm_budget
from trueup.bundled import bundled
from trueup.cli import build_app
from trueup.contract import Scope
from trueup.dtypes import ARITHMETIC
from trueup.errors import CannotRun, Unavailable
from trueup.goldens import REFERENCE, choosing, judging, manifest, operations
from trueup.goldens.checking import check_goldens, check_status
from trueup.goldens.manifest import MOST_BYTES, read_goldens
from trueup.goldens.request import Request
from trueup.goldens.tensors import load
from trueup.goldens.updating import plan_update
from trueup.ops import load_operation, operation_names
from trueup.ops.rmsnorm import NormProblem
from trueup.tiny import FAMILIES
from trueup_reference import Model

GOLDEN = bundled("golden")
NAMES = [*operation_names(), *FAMILIES]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "golden")


def snapshot(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def reference_verdicts(name):
    return {record.verdict for record in judging.judge_set(Request(name, REFERENCE)).records}


def change_rmsnorm(monkeypatch, value=1.0, spread=1.0):
    right = rmsnorm_budget.expected_rmsnorm

    def changed(*arguments, **options):
        expected = right(*arguments, **options)
        return replace(expected, value=expected.value * value, spread=expected.spread * spread)

    monkeypatch.setattr("trueup.ops.rmsnorm.expected_rmsnorm", changed)


def change_rmsnorm_inputs(monkeypatch):
    make = NormProblem.make
    monkeypatch.setattr(NormProblem, "make", lambda *given: make(*given) | {"eps": 0.5})


def test_the_goldens_are_complete_current_and_small():
    assert plan_update(GOLDEN).changes == [], "run trueup golden update"
    files = snapshot(GOLDEN)
    listed = {path for each in read_goldens(GOLDEN).sets.values() for path in each.files}
    assert files.keys() - listed == {"manifest.json", ".gitattributes"}
    assert sum(map(len, files.values())) <= MOST_BYTES


@pytest.mark.parametrize("op", operation_names())
def test_every_dtype_and_option_is_stored(op):
    operation, cases = load_operation(op), read_goldens(GOLDEN).sets[op].cases
    assert {case.dtypes[0] for case in cases} == {*ARITHMETIC, *["fp8"] * bool(operation.fp8_parameters)}
    edges = operation.edge_cases(Scope(frozenset(operation.optional), ("bf16", "e4m3")))
    assert {name for case in cases for name in case.needs} == {name for _, case in edges for name in case.parameters()}


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_gives_the_stored_answers(name):
    assert reference_verdicts(name) == {"pass"}


def test_a_perturbed_reference_fails(monkeypatch):
    change_rmsnorm(monkeypatch, value=1 + 1e-7)
    assert "fail" in reference_verdicts("rmsnorm")
    logits = Model.logits
    monkeypatch.setattr(Model, "logits", lambda *given: logits(*given) * (1 + 1e-9))
    assert reference_verdicts("llama") == {"fail"}


def test_a_check_uses_the_stored_inputs(monkeypatch):
    change_rmsnorm_inputs(monkeypatch)
    assert reference_verdicts("rmsnorm") == {"pass"}


@pytest.mark.parametrize("op", operation_names())
def test_planted_kernels_fail_and_honest_ones_pass(op):
    from trueup.faults import HONEST, catalogue

    entries = catalogue(op)
    honest, planted = (next(each for each in entries if (each.kind == HONEST) == want) for want in (True, False))
    targets = [honest.target, "trueup.faults.attention:WindowTooLong" if op == "attention" else planted.target]
    right, wrong = check_goldens(GOLDEN, targets=targets, only=[op])
    assert (right.verdict, wrong.verdict) == ("pass", "fail")
    assert {finding.kind for finding in wrong.findings} == {"value"}
    assert check_status([right, wrong], named=True) == 1


def test_a_faulty_kernel_fails_a_model():
    targets = ["trueup.faults.attention:SplitKV", "trueup.faults.attention:WindowShortInDecode"]
    right, wrong = check_goldens(GOLDEN, targets=targets, only=["qwen2"])
    assert (right.verdict, wrong.verdict) == ("pass", "fail")
    assert "qwen2 in fp32: at position 30 the logits are off" in " ".join(each.summary for each in wrong.findings)


def test_another_greedy_token_passes_only_in_a_near_tie():
    (golden,) = load(read_goldens(GOLDEN), "llama")
    logits, first = golden.answers["logits"], len(golden.inputs["prompt"]) - 1
    second, best = logits[first].argsort()[-2:]
    gap = logits[first, best] - logits[first, second]
    for budget, passes in ((0.51 * gap, True), (0.49 * gap, False)):
        verdict = judging._logits("", golden, logits, [second] * 6, np.full(len(logits), budget))
        assert (verdict.used <= 1) == passes


def test_free_elements_and_stray_tokens():
    actual, answer = np.array([7, np.inf, np.nan, np.inf, 7]), np.array([0, 0, 0, -np.inf, -np.inf])
    assert (operations.shares(actual, answer, np.full(5, np.inf)) <= 1).tolist() == [True, False, False, True, False]
    counts = operations.counted(np.array([0, 1, 0, 2]), 2, 2)
    assert counts[0].tolist() == [2, 0] and np.isnan(counts[1]).all()


def test_a_crash_fails_one_target_and_the_next_still_runs(tmp_path):
    (tmp_path / "k.py").write_text("import os\ndef norm(x, weight, eps):\n    os.abort()\n")
    crashed, after = check_goldens(GOLDEN, targets=[f"{tmp_path}/k.py:norm", "torch"], only=["rmsnorm"])
    assert "crashes with SIGABRT" in crashed.findings[0].summary
    assert (crashed.verdict, after.verdict, after.ran) == ("fail", "pass", "device")


def test_beside_an_npu_the_ascend_backends_are_left_out_on_the_cpu(monkeypatch):
    monkeypatch.setattr("trueup.stand_in.device_count", lambda _: 1)
    monkeypatch.setattr("trueup.harness.kernel.prepare_process", str)  # it would switch on Triton's interpreter
    with pytest.raises(Unavailable, match="--device npu"):
        judging.judge_set(Request("rmsnorm", "ascend"))


def test_the_command_labels_emulation_and_exits_2_on_an_unknown_backend():
    arguments = ["golden", "check", "--only", "Merge-States", "--backend"]
    run = CliRunner().invoke(build_app(), [*arguments, "triton"])
    assert run.exit_code == 0 and "emulated on cpu" in run.output
    assert CliRunner().invoke(build_app(), [*arguments, "nonesuch"]).exit_code == 2


def test_the_format_page_is_enough():
    page = (GOLDEN.parent / "docs" / "reference" / "goldens.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert set(re.findall(r"\w+", " ".join(re.findall(r"import (.*)", program)))) == {
        *("json", "struct", "numpy", "as", "np")
    }
    for source, verdict in ((program, "pass"), (program.replace("* weight\n", "* weight * 1.1\n"), "fail")):
        run = subprocess.run([sys.executable, "-c", source], cwd=GOLDEN.parent, capture_output=True, text=True)
        assert run.stdout.strip() == verdict, run.stderr


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text[:500], "not JSON"),
        (lambda text: "", "not JSON"),
        (lambda text: "[1]", "not a manifest"),
        (lambda text: text.replace("trueup-golden", "other"), "not a manifest"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer format version 2"),
        (lambda text: text.replace('"rule"', '"ruler"'), "'rule' is missing"),
        (lambda text: text.replace('"checkpoint": ""', '"checkpoint": 3'), "must be a str"),
        (lambda text: text.replace('"rope-', '"../rope-'), "outside the folder"),
    ],
)
def test_a_bad_manifest_is_refused_by_name(folder, edit, words):
    path = folder / "manifest.json"
    path.write_text(edit(path.read_text()))
    for work in (lambda: list(check_goldens(folder)), lambda: plan_update(folder)):
        with pytest.raises(CannotRun, match=f"{re.escape(str(path))}.*{words}"):
            work()


@pytest.mark.parametrize("pattern", ["rope-*.safetensors", "qwen3_next-*/model.safetensors", "llama4-*/config.json"])
def test_a_corrupt_or_missing_file_is_refused_by_name(folder, pattern):
    (path,) = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:-2] + b"\xff\xff")
    with pytest.raises(CannotRun, match=f"{re.escape(str(path))} is corrupt or foreign"):
        list(check_goldens(folder))
    path.unlink()
    with pytest.raises(CannotRun, match=f"cannot read {re.escape(str(path))}"):
        list(check_goldens(folder))


def test_a_manifest_may_have_a_bom_crlf_and_new_keys(folder):
    path = folder / "manifest.json"
    text = path.read_text().replace('"rule"', '"later": 1, "rule"')
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_goldens(folder).sets == read_goldens(GOLDEN).sets


@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (lambda patch: change_rmsnorm(patch, value=1 + 4e-16, spread=1 + 1e-6), set()),
        (lambda patch: change_rmsnorm(patch, value=1.001), {"answer"}),
        (lambda patch: change_rmsnorm(patch, spread=1.01), {"budget"}),
        (change_rmsnorm_inputs, {"inputs"}),
        (lambda patch: patch.setattr(choosing, "MOST_ELEMENTS", 1000), {"new", "removed"}),
    ],
)
def test_an_update_says_what_changed(monkeypatch, plant, expected):
    plant(monkeypatch)
    assert {change.what for change in plan_update(GOLDEN, ["rmsnorm"]).changes} == expected


def test_an_update_asks_and_then_replaces_only_what_changed(folder, monkeypatch):
    before, arguments = snapshot(folder), ["golden", "update", "--only", "rmsnorm", "--folder", str(folder)]
    change_rmsnorm(monkeypatch, spread=2.0)
    for reply in ("n\n", ""):
        run = CliRunner().invoke(build_app(), arguments, input=reply)
        assert "out is wider: 2 to 2 times" in run.output and "nothing was written" in str(run.exception)
        assert snapshot(folder) == before
    assert CliRunner().invoke(build_app(), arguments, input="y\n").exit_code == 0
    changed = {path.partition("-")[0] for path, _ in snapshot(folder).items() ^ before.items()}
    assert changed == {"manifest.json", "rmsnorm"} and len(snapshot(folder)) == len(before)
    assert "up to date" in CliRunner().invoke(build_app(), arguments).output


def test_an_interrupted_update_leaves_the_old_goldens(folder, monkeypatch):
    before, write = json.loads((folder / "manifest.json").read_text()), manifest.write_atomically

    def full_disk(path, content):
        if path.name == "manifest.json":
            raise OSError("No space left on device")
        write(path, content)

    change_rmsnorm(monkeypatch, value=1.001)
    monkeypatch.setattr(manifest, "write_atomically", full_disk)
    with pytest.raises(OSError, match="No space"):
        plan_update(folder, ["rmsnorm"]).write()
    assert len(load(read_goldens(folder), "rmsnorm")) == len(before["sets"]["rmsnorm"]["cases"])
