"""Plays a suite's history, and holds every logit to the reference's, inside the envelope of honest rounding."""

import pkgutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from trueup.budgets.model import Formats
from trueup.changes import Trial
from trueup.changes.histories import HISTORIES
from trueup.changes.scene import Scene, Version
from trueup.errors import Unavailable
from trueup.invariance import Setup
from trueup.invariance.rig import Rig
from trueup.layouts.strategy import why_not
from trueup.leftovers import scratch_folder
from trueup.replaying import trial_replayer
from trueup.reproducers import with_reproducer
from trueup.results import Record, Result
from trueup.tiny import write_tiny
from trueup.verifying.end_to_end import compare
from trueup.verifying.kept_ranks import KeptRanks
from trueup.verifying.rounded import rounded_model
from trueup.verifying.workload import Transcript
from trueup.violations import Violation, engine_errors
from trueup.words import sentence
from trueup_engine import Engine, Unsupported
from trueup_reference.adapter import Merged


def check(trial: Trial, failures: Path | None = None, ranks: KeptRanks | None = None) -> Result:
    """A reproducer goes into `failures`."""
    result = Result(trial.backend, suite=trial.suite, group=trial.family, dtype=trial.dtype, ran="device")
    if trial.layout and (rule := why_not(trial.family, trial.layout)):
        raise Unavailable(rule)
    with scratch_folder() as folder:
        rig = Rig(Setup(trial.backend, trial.dtype, trial.device, trial.engine, trial.family), folder)
        weights, others = (write_tiny(trial.family, folder / str(turn), trial.seed + turn) for turn in range(2))
        try:
            with engine_errors(), _start(trial, rig, weights, ranks) as engine:
                HISTORIES[trial.suite](scene := Scene(engine, weights, trial.seed), others)
                engine.check_integrity()
            _judge(scene.transcripts, rig.formats, result)
        except Violation as violation:
            result.records = [Record("history", "fail", note=str(violation))]
            result.findings = [violation.finding("history")]
    result.findings = with_reproducer(result.findings, failures, "changes", {"trial": asdict(trial)})
    result.conclude()
    return result


replay_trial = trial_replayer(check, Trial)


def _start(trial: Trial, rig: Rig, weights: Path, ranks: KeptRanks | None) -> Engine:
    options: dict[str, Any] = {"page_size": 4, "pool_tokens": 256, "state_slots": 32, "step_tokens": 20}
    options["graphs"] = rig.can_replay
    if not trial.layout:
        return rig.engine(weights, rig.backend, **options)
    kind = pkgutil.resolve_name(trial.engine)
    start = partial(ranks.engine, kind=kind) if ranks else kind
    try:
        formats = rig.formats.dtype, rig.formats.kv_dtype
        return start(weights, trial.device, *formats, trial.backend, trial.layout, **options)
    except Unsupported as error:
        raise Unavailable(str(error)) from None


def _judge(served: Sequence[tuple[Version, Transcript]], formats: Formats, result: Result) -> None:
    """The finding is about the earliest request that is wrong, since it may have spoiled the later ones."""
    found = []
    for version in dict.fromkeys(version for version, _ in served):
        places = [place for place, (own, _) in enumerate(served) if own == version]
        model = rounded_model(version.weights, formats.dtype)
        if version.adapter:
            model = replace(model, tensors=Merged(model.tensors, version.adapter, model.decoder.layer_prefix))
        label = f"{version.adapter.name} adapter" if version.adapter else f"weights {version.weights.name}"
        comparison = compare(label, model, [served[place][1] for place in places], formats, 0)
        result.records += (records := comparison.records())
        result.notes.append(comparison.sensitivity())
        wrong = [place for place, record in zip(places, records, strict=False) if record.verdict == "fail"]
        found += [(min(wrong, default=len(served)), finding) for finding in comparison.findings()]
    result.findings = [
        replace(each, summary=sentence(each.summary)) for _, each in sorted(found, key=itemgetter(0))[:1]
    ]
