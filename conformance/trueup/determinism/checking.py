"""Serves a request in every way, compares the bits, and finds the first operation at which they part."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueup.budgets.model import Formats
from trueup.determinism import SUITE, Trial
from trueup.determinism.ways import WAYS, Scene, Way, alone
from trueup.errors import Unavailable
from trueup.leftovers import scratch_folder
from trueup.replaying import trial_replayer
from trueup.reproducers import with_reproducer
from trueup.results import Record, Result
from trueup.tiny import write_tiny
from trueup.violations import Violation, engine_errors
from trueup_engine import BadOption, Completion, Engine, Unsupported
from trueup_engine.backends import Backend, load_backend
from trueup_engine.trace import StepTrace

Start = Callable[..., Engine]


class _Place(NamedTuple):
    layer: int | None
    op: str
    nth: int  # call of that name in a step
    output: str


def check(trial: Trial, failures: Path | None = None, backend: Backend | None = None) -> Result:
    """Stops at the first way that differs. A reproducer goes into `failures`. `backend` replaces the trial's."""
    result = Result(trial.backend, suite=SUITE, group=trial.family, dtype=trial.dtype, ran="device")
    try:
        backend = (backend or load_backend(trial.backend)).deterministic()
    except (ImportError, BadOption, ValueError) as error:
        raise Unavailable(str(error)) from None
    with scratch_folder() as folder:
        write_tiny(trial.family, folder, trial.seed)
        start, yardstick = partial(_start, folder, trial, backend), None
        for name, way in WAYS.items():
            if way.needs_graphs and not backend.capturable and trial.device != "cpu":
                continue
            began, case, broken = time.monotonic(), f"{trial.prompt} tokens: {name}", None
            try:
                yardstick = yardstick or _serve(alone, Scene(trial, start))
                _compare(trial, start, way, yardstick)
            except Violation as violation:
                broken = violation
            seconds, verdict = round(time.monotonic() - began, 4), "fail" if broken else "pass"
            result.records.append(Record(case, verdict, None, seconds, trial.prompt, str(broken or "")))
            if broken:
                result.findings = with_reproducer([broken.finding(case)], failures, SUITE, {"trial": asdict(trial)})
                break
    result.conclude()
    return result


replay_trial = trial_replayer(check, Trial)


def _start(folder: Path, trial: Trial, backend: Backend, **options: Any) -> Engine:
    formats = Formats.named(trial.dtype)
    try:
        return Engine(folder, trial.device, formats.dtype, formats.kv_dtype, backend, deterministic=True, **options)
    except Unsupported as error:
        raise Unavailable(str(error)) from None


def _serve(way: Callable[[Scene], Completion], scene: Scene) -> Completion:
    with engine_errors(), closing(scene):
        completion = way(scene)
    if completion.finish_reason != "length":
        raise Violation(f"the request ends with the reason {completion.finish_reason!r}")
    return completion


def _compare(trial: Trial, start: Start, way: Way, yardstick: Completion) -> None:
    scene = Scene(trial, start, yardstick.token_ids)
    if difference := _difference(yardstick, _serve(way.serve, scene), scene.first_logit):
        where = _first_parting(trial, start, way, yardstick.token_ids)
        raise Violation(f"a request's {difference} when it is {way.words}, and not served alone. {where}")


def _difference(yardstick: Completion, other: Completion, first_logit: int) -> str | None:
    if other.logits is not None and yardstick.logits is not None:
        expected = yardstick.logits[first_logit:]
        if other.logits.shape != expected.shape:
            return f"logits have {len(other.logits)} rows in place of {len(expected)}"
        for position, (one, another) in enumerate(zip(expected, other.logits, strict=True), first_logit):
            if not _same_bits(one, another):
                return f"logits at position {position} differ by up to {_gap(one, another):.1e}"
    if other.token_ids and other.token_ids != yardstick.token_ids:
        return "tokens differ"
    return "log-probabilities differ" if other.token_ids and other.logprobs != yardstick.logprobs else None


def _first_parting(trial: Trial, start: Start, way: Way, output: list[int]) -> str:
    """The earliest position comes first, since all that follows it may differ because of it."""
    expected, actual = (_traced(trial, start, serve, output) for serve in (alone, way.serve))
    order = {place: index for index, place in enumerate(dict.fromkeys(place for _, place, _ in expected))}
    rows = {(position, place): row for position, place, row in expected}
    parted = [
        (position, order[place], place, _gap(right, row))
        for position, place, row in actual
        if (right := rows.get((position, place))) is not None and not _same_bits(right, row)
    ]
    if not parted:
        return "Under a trace every operation has the same bits, so suspect the sampler, graph replay or a race"
    position, _, place, gap = min(parted)
    layer = "" if place.layer is None else f"layer {place.layer}'s "
    return f"The first operation to differ is {layer}{place.op}, by {gap:.1e} at position {position}"


def _traced(
    trial: Trial, start: Start, serve: Callable[[Scene], Completion], output: list[int]
) -> list[tuple[int, _Place, Tensor]]:
    traces: list[StepTrace] = []
    scene = Scene(trial, partial(start, trace=traces.append), output)
    _serve(serve, scene)
    return [row for trace in traces for row in _rows(trace, scene.ids)]


def _rows(trace: StepTrace, ids: list[int]) -> Iterator[tuple[int, _Place, Tensor]]:
    """Each row of these requests in each output, with its position."""
    calls: Counter[tuple[int | None, str]] = Counter()
    for record in trace.records:
        calls[record.layer, record.op] += 1
        for name, tensor in record.outputs.items():
            place = _Place(record.layer, record.op, calls[record.layer, record.op], name)
            owned = zip(record.request_ids.tolist(), record.positions.tolist(), tensor, strict=False)
            yield from ((position, place, row) for owner, position, row in owned if owner in ids)


def _same_bits(one: Tensor, another: Tensor) -> bool:
    return torch.equal(one.flatten().view(torch.uint8), another.flatten().view(torch.uint8))


def _gap(one: Tensor, another: Tensor) -> float:
    return float((one.double() - another.double()).abs().max())
