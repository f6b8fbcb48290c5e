"""Whole-model verdicts where a model chooses experts or keys: no false alarm, and no loss of sharpness."""

import re
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from trueup.budgets.model import Formats
from trueup.goldens.judging import judge_set
from trueup.goldens.manifest import read_goldens
from trueup.goldens.models import with_other_choices
from trueup.goldens.request import Request
from trueup.goldens.tensors import load
from trueup.goldens.updating import plan_update
from trueup.invariance import Effort, Setup
from trueup.invariance.search import check_family, check_group
from trueup.tiny import write_tiny
from trueup.verifying.checks import verify_here
from trueup.verifying.choice_log import ChoiceLog
from trueup.verifying.driving import Driver
from trueup.verifying.end_to_end import compare
from trueup.verifying.kinds import kind_of
from trueup.verifying.plan import Plan
from trueup.verifying.workload import Transcript
from trueup_engine import Engine
from trueup_engine.backends import load_backend
from trueup_engine.overlap import HeadStart
from trueup_reference import load_model

BF16, FP32 = Formats("bf16", "bf16"), Formats("fp32", "fp32")
TOKENS = np.random.default_rng(0).integers(256, size=48).tolist()
PLAN = Plan("tiny:qwen3_moe", "cpu", "bf16", tokens=100)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(write_tiny("qwen3_moe", tmp_path_factory.mktemp("experts")))


def run_with(model, change):
    """The exact reference as an engine, but for its choices in layer 0, which `change` edits given the logits."""
    made = {}

    def observe(call):
        result = call.compute()
        if kind_of(call).discrete:
            made[call.layer] = result
            if call.layer == 0:
                change(result, call.inputs["logits"])
        return result

    logits = model.logits(TOKENS, observe)
    return Transcript("it", TOKENS, logits, 48, choices=lambda call, _: np.ma.array(made[call.layer], mask=False))


def runner_up(pick):
    """At the position that `pick` takes from the gaps, the fourth best expert replaces the third."""

    def change(ids, logits):
        row = pick(np.diff(np.sort(logits))[:, -3])
        ids[row, -1] = np.argsort(logits[row])[-4]

    return change


def test_a_near_tie_may_go_either_way_but_only_within_the_dtype(model):
    run = run_with(model, runner_up(np.argmin))
    for transcript in (run, replace(run, choices=None)):
        assert not compare("", model, [transcript], BF16, 0).findings()
        assert compare("", model, [transcript], FP32, 0).findings()


@pytest.mark.parametrize("change", [runner_up(np.argmax), lambda ids, _: ids[5].fill(ids[5, 0])])
def test_a_wrong_choice_is_not_excused_by_being_replayed(model, change):
    (finding,) = compare("", model, [run_with(model, change)], BF16, 0).findings()
    assert "expert_choice in layer 0 chooses" in finding.summary and "1 of 96 choices are wrong" in finding.summary


@pytest.mark.parametrize(("known", "words"), [(True, r"by (\S+) throughout"), (False, r"all positions, by (\S+) rms")])
def test_the_stated_sensitivity_is_real(model, known, words):
    run = run_with(model, runner_up(np.argmin))
    run = run if known else replace(run, choices=None)
    honest = compare("", model, [run], BF16, 0)
    visible, signs = (
        float(re.search(words, honest.sensitivity())[1]),
        np.random.default_rng(1).choice([-1, 1], (48, 259)),
    )
    assert (visible < 0.1) == known  # a dense model has 0.05
    for share, seen in ((1.2, True), (0.6, False)):
        moved = run.logits + share * visible * signs * (np.arange(48) >= (0 if known else honest.sure[0]))[:, None]
        assert bool(compare("", model, [replace(run, logits=moved)], BF16, 0).findings()) == seen


def test_unknown_choices_excuse_no_nan(model):
    run = replace(run_with(model, runner_up(np.argmin)), choices=None)
    run.logits[-1] = np.nan
    assert "not finite" in compare("", model, [run], BF16, 0).findings()[0].summary


def with_experts(edit):
    """An engine whose first layer's experts give `edit(result, run)`."""

    def make(*arguments, **options):
        engine = Engine(*arguments, **options)
        mixture = engine.runner.model.blocks[0].mlp
        engine.runner.model.blocks[0].mlp = lambda hidden, run: edit(mixture(hidden, run), run)
        return engine

    return make


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v32"])
def test_verify_replays_every_choice(family):
    result = verify_here(replace(PLAN, model=f"tiny:{family}"))
    known, made, other = re.search(r"\(c\).* (\S+) of the engine's (\S+) .*; (\d+)", "\n".join(result.notes)).groups()
    assert (result.verdict, known) == ("pass", made) and int(other) > 0


@pytest.mark.parametrize("known", [True, False])
def test_near_ties_in_float32_raise_no_alarm(known, tmp_path, monkeypatch):
    """Two experts' router weights differ in their last bits, so that float32 often chooses the other."""
    file = write_tiny("qwen3_moe", tmp_path) / "model.safetensors"
    tensors = load_file(file)
    router = tensors["model.layers.0.mlp.gate.weight"]
    router[1] = np.nextafter(router[0], np.random.default_rng(0).choice([-1, 1], 128).astype(np.float32))
    save_file(tensors, file)
    if not known:
        monkeypatch.setattr(ChoiceLog, "__bool__", lambda _: False)
    result = verify_here(Plan(str(tmp_path), "cpu", "fp32", tokens=100))
    assert result.verdict == "pass"
    assert re.search(r"; [1-9]\d* differ" if known else "after a near-tie", result.notes[-1])


def test_a_small_fault_that_no_trace_sees_is_caught_in_bf16():
    def when_replayed(out, run):
        return out * 1.5 if run.record is None and out.dtype == torch.bfloat16 and run.single_tokens else out

    assert verify_here(PLAN, with_experts(when_replayed)).findings[0].case == "(c)"


def test_an_engine_that_is_not_repeatable_raises_no_alarm():
    def summed_in_any_order(out, run):
        return out * (
            1 + torch.finfo(out.dtype).eps * (next(calls) % 5 == 0) * (run.record is None or next(calls) > 60)
        )

    calls = count()
    result = verify_here(PLAN, with_experts(summed_in_any_order))
    assert result.verdict == "pass" and any("is not repeatable" in note for note in result.notes)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v32"])
def test_invariance_holds_in_low_precision(family):
    checked = check_family(Setup(dtype="fp8", family=family), ["preemption", "combined", "sampling"], Effort(1))
    assert not checked.findings and len(checked.records) == 4


def test_invariance_stays_sharp_in_low_precision():
    setup = Setup(dtype="bf16", engine="trueup.engine_faults.serving:PositionsOmitCachedPrefix", family="qwen3_moe")
    assert "Alone and in one step it is right" in check_group(setup, "prefix-hits", Effort(0)).findings[0].summary


def test_a_golden_run_with_other_choices_is_judged_by_them(tmp_path):
    update = plan_update(tmp_path, ["qwen3_moe"])
    update.write()
    request = Request("qwen3_moe", "torch", "cpu", "fp8", folder=tmp_path)
    assert not judge_set(request).findings

    folder, golden = tmp_path / update.sets["qwen3_moe"].checkpoint, load(read_goldens(tmp_path), "qwen3_moe")[0]
    assert golden.budgets["fp8"].max() < 3 * np.median(golden.budgets["fp8"])  # they hold no changed choice
    for factor, passes in ((1, True), (2, False)):
        driver = Driver.of(Plan("", "cpu", backend="torch"), folder, with_experts(lambda out, _, by=factor: by * out))
        with driver.open("fp8", None) as engine:
            (run,) = engine.generate([golden.inputs["prompt"].tolist()], max_tokens=6, temperature=0.0, logits_from=0)
        assert (with_other_choices(driver, "fp8", run)[0] <= 1) == passes


@pytest.mark.parametrize(("family", "seed"), [("gpt_oss-mxfp4", 7), ("qwen3_moe-int8-block", 9)])
def test_head_starts_raise_no_false_alarm_where_rounding_follows_the_batch(family, seed, monkeypatch):
    """Hopper's kernels for few tokens do not round their weights. At these seeds that decides a near-tie."""
    backend, launches, launch = load_backend("torch"), [], HeadStart.launch

    def unrounded(product, most_tokens):
        def call(x, **rest):
            wide = {name: each.float() for name, each in rest.items() if name.endswith("bias") and each is not None}
            return product(x=x.float(), **rest | wide).to(x.dtype) if len(x) <= most_tokens else product(x=x, **rest)

        return call

    ops, backend.plans_ahead = backend.ops, True
    backend.ops = replace(
        ops, quantised_linear=unrounded(ops.quantised_linear, 8), moe_experts=unrounded(ops.moe_experts, 1)
    )
    monkeypatch.setattr(HeadStart, "launch", lambda *arguments: launches.append(launch(*arguments)))
    plan = Plan(f"tiny:{family}", "cpu", "bf16", tokens=48, seed=seed)
    result = verify_here(plan, lambda model, **options: Engine(model, **options | {"backend": backend}))
    assert result.verdict == "pass" and launches
