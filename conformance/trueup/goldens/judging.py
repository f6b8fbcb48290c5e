"""Holds one target to one stored set. This runs in an isolated process, or for the reference in any."""

import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trueup.budgets.golden import REFERENCE_SHARE
from trueup.contract import Outputs
from trueup.errors import CannotRun
from trueup.goldens import REFERENCE, SUITE
from trueup.goldens.manifest import COUNTS, MODEL, read_goldens
from trueup.goldens.models import fed_tokens, model_budgets, rms, with_other_choices
from trueup.goldens.operations import StoredProblem, recomputed, shares
from trueup.goldens.request import Request
from trueup.goldens.tensors import Golden, load
from trueup.harness.judge import LARGEST_SHARE
from trueup.harness.kernel import Breach, Declined, Kernel, contract_errors
from trueup.harness.subject import Subject
from trueup.results import Finding, Record, Result
from trueup.stand_in import stands_in
from trueup.verifying.driving import Driver
from trueup.verifying.plan import Plan
from trueup_engine import Engine, EngineError
from trueup_engine.kernels import interpreter
from trueup_reference import ModelError, load_model


@dataclass(frozen=True)
class Verdict:
    case: str
    used: float | None = None  # None if there was nothing to measure
    message: str = ""  # of its worst element, or why there was nothing to measure
    kind: str = "value"  # "declined", or a kind of finding
    detail: str = ""
    size: int = 0


def judge_set(request: Request) -> Result:
    stored = read_goldens(request.folder)
    goldens = [each for each in load(stored, request.name) if request.takes(each.case.dtypes)]
    entry = stored.sets[request.name]
    if entry.kind == MODEL:
        verdicts = _model(request, goldens, request.folder / entry.checkpoint)
    elif request.target == REFERENCE:
        verdicts = (_reference(golden) for golden in goldens)
    else:
        verdicts = _kernel(request, goldens)
    result = Result(request.target, suite=SUITE, group=request.name)
    for verdict in verdicts:
        _record(result, request, verdict)
        if verdict.kind == "exception" and request.device != "cpu":
            break  # a device error sticks to its process
    result.ran = "emulated" if interpreter.has_run() or stands_in(request.target, request.device) else "device"
    return result


def _record(result: Result, request: Request, verdict: Verdict) -> None:
    used = None if verdict.used is None else float(f"{min(verdict.used, LARGEST_SHARE):.4g}")
    passed = verdict.used is not None and verdict.used <= 1
    word = "pass" if passed else "declined" if verdict.kind == "declined" else "fail"
    result.records.append(Record(verdict.case, word, used, size=verdict.size, note="" if passed else verdict.message))
    if word == "fail":
        summary = f"Golden {verdict.case}: {verdict.message}."
        replay = shlex.join(request.command())
        result.findings.append(Finding(summary, verdict.kind, verdict.case, replay=replay, detail=verdict.detail))


def _unanswered(case: str, error: Declined | Breach, subject: str) -> Verdict:
    if isinstance(error, Declined):
        return Verdict(case, message=str(error), kind="declined")
    return Verdict(case, message=f"the {subject} {error}", kind=error.kind, detail=error.detail)


def _worst(golden: Golden, outputs: Outputs, allowed: float = 1.0) -> Verdict:
    """`allowed` is the part of the stored budget that may be used."""
    used = {name: shares(outputs[name], answer, golden.budgets[name]) for name, answer in golden.answers.items()}
    name = max(used, key=lambda output: used[output].max(initial=0))
    if (share := float(used[name].max(initial=0)) / allowed) <= 1:
        return Verdict(golden.case.id, share)
    if outputs[name].shape != used[name].shape:
        return Verdict(golden.case.id, share, f"{name} has the shape {list(outputs[name].shape)}, not the stored one")
    index = tuple(map(int, np.unravel_index(used[name].argmax(), used[name].shape)))
    place = f"{name}{list(index)}"
    if golden.case.rule == COUNTS:
        place = f"the count of token {index[1]} from distribution {index[0]}"
    actual, answer, budget = outputs[name][index], golden.answers[name][index], golden.budgets[name][index] * allowed
    count = f"{np.count_nonzero(used[name] > allowed):,} of {used[name].size:,} elements are wrong"
    return Verdict(golden.case.id, share, f"{place} is {actual:.10g}, not {answer:.10g} ± {budget:.2g}; {count}")


def _reference(golden: Golden) -> Verdict:
    return _worst(golden, recomputed(golden).answers, REFERENCE_SHARE)


def _kernel(request: Request, goldens: Collection[Golden]) -> Iterator[Verdict]:
    kernel = Kernel(Subject(request.target, request.name, request.device, directory=request.directory))
    for golden in goldens:
        if kernel.precision:  # the stored budgets know nothing of roundings that a kernel declares
            golden = replace(golden, budgets=recomputed(golden, kernel.precision).budgets)
        problem = StoredProblem(golden)
        try:
            if unnamed := set(golden.case.needs) - kernel.named:
                raise Declined(f"the kernel does not name {', '.join(sorted(unnamed))}")
            yield _worst(golden, problem.comparable(kernel.outputs(problem, kernel.precision)))
        except (Declined, Breach) as error:
            yield _unanswered(golden.case.id, error, "kernel")


def _model(request: Request, goldens: Collection[Golden], checkpoint: Path) -> Iterator[Verdict]:
    for golden in goldens:
        if request.target == REFERENCE:
            yield _reference_model(golden, checkpoint)
            continue
        for dtype in (dtype for dtype in golden.case.dtypes if request.takes([dtype])):
            case = f"{golden.case.id} in {dtype}"
            try:
                yield _engine_model(request, golden, checkpoint, dtype, case)
            except (Declined, Breach) as error:
                yield _unanswered(case, error, "engine")
            except EngineError as error:
                raise CannotRun(f"{checkpoint}: {error}") from None


def _reference_model(golden: Golden, checkpoint: Path) -> Verdict:
    try:
        logits = load_model(checkpoint).logits(fed_tokens(golden))
    except ModelError as error:
        return Verdict(golden.case.id, message=f"the reference refuses the checkpoint: {error}", kind="exception")
    greedy = logits[len(golden.inputs["prompt"]) - 1 :].argmax(axis=1).tolist()
    return _logits(golden.case.id, golden, logits, greedy, golden.budgets["fp32"] * REFERENCE_SHARE)


def _engine_model(request: Request, golden: Golden, checkpoint: Path, dtype: str, case: str) -> Verdict:
    tokens, prompt = fed_tokens(golden), golden.inputs["prompt"].tolist()
    plan = Plan(str(checkpoint), request.device, backend=request.target, layout=request.layout, tokens=len(tokens))
    driver = Driver.of(replace(plan, directory=request.directory), checkpoint, Engine)
    with driver.open(dtype, None) as engine, contract_errors():
        (completion,) = engine.generate(
            [prompt], max_tokens=len(golden.answers["greedy"]), temperature=0.0, ignore_eos=True, logits_from=0
        )
    assert completion.logits is not None
    budgets = golden.budgets
    if driver.precision:
        budgets = model_budgets(load_model(checkpoint), tokens, [dtype], driver.precision)
    verdict = _logits(case, golden, completion.logits.numpy(), completion.token_ids, budgets[dtype])
    if replayed := with_other_choices(driver, dtype, completion):
        return Verdict(case, *replayed, size=len(tokens))
    return verdict


def _logits(case: str, golden: Golden, logits: np.ndarray, drawn: list[int], budget: np.ndarray) -> Verdict:
    """The rule `logits`. Once a near tie has gone the other way, later positions have no stored answer."""
    answer, greedy, first = golden.answers["logits"], golden.answers["greedy"], len(golden.inputs["prompt"]) - 1
    parted = next((step for step, token in enumerate(drawn) if token != greedy[step]), None)
    count = len(answer) if parted is None else first + parted + 1
    if len(logits) < count or (parted is None and len(drawn) < len(greedy)):
        return Verdict(case, np.inf, f"generation stopped after {len(drawn)} of {len(greedy)} tokens")
    errors = rms(logits[:count] - answer[:count])
    used = errors / budget[:count]
    if used.max() > 1:
        at = int((used > 1).argmax())
        message = (
            f"at position {at} the logits are off by {errors[at]:.2g} rms, where the budget is {budget[at]:.2g};"
            f" {np.count_nonzero(used > 1)} of {count} positions are wrong"
        )
        return Verdict(case, float(used.max()), message, size=count)
    together = float(rms(used) / golden.budgets["together"][count - 1])
    measures = {f"no position stands out, but together the logits are off by {rms(errors):.2g} rms": together}
    if parted is not None:
        gap = float(answer[count - 1, greedy[parted]] - answer[count - 1, drawn[parted]])
        message = f"greedy token {parted} is {drawn[parted]}, not {greedy[parted]}, whose logit is higher by {gap:.2g}"
        measures[message] = abs(gap) / (2 * float(budget[count - 1]))
    worst = max(measures, key=lambda message: measures[message])
    return Verdict(case, max(measures[worst], float(used.max())), worst, size=count)
