"""From a checkpoint and a dump to a result."""

import re
import shlex
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trueup.budgets.model import margin, rms
from trueup.dumps.causes import likely_cause
from trueup.dumps.following import Checked, Follower, WrongChoice
from trueup.dumps.passes import LAYER, Dump
from trueup.dumps.reading import read_dump
from trueup.errors import CannotRun
from trueup.files import at_home
from trueup.reproducers import with_reproducer
from trueup.results import Finding, Record, Result
from trueup.typed import require_arguments
from trueup.verifying.foreign import formats_of, label_of, replayed, stored_path
from trueup.verifying.rounded import rounded_model
from trueup.verifying.w8a8 import undeclared
from trueup.words import counted, one_line, some
from trueup_reference import ModelError

_NUMBERED = re.compile(r"\.\d+\b")
MOST_TOKENS = 131_072


def compare(
    model: str | Path,
    dump: str | Path,
    *,
    dtype: str | None = None,
    kv_dtype: str | None = None,
    precision: str = "",
    seed: int = 0,
    failures: Path | None = None,
    on_stage: Callable[[str], None] = lambda _: None,
) -> Result:
    """Judges each dumped tensor on the dump's own inputs. `dtype` defaults to that of most of them.

    A failure leaves a reproducer in `failures`, if that is given.
    """
    result, start = Result(str(dump), suite="dump", hardware="dump"), time.monotonic()
    dtype, kv_dtype = (each and str(each) for each in (dtype, kv_dtype))  # a reproducer cannot hold torch's own
    given = {"--dtype": dtype, "--kv-dtype": kv_dtype, "--precision": precision, "--seed": seed}
    options = [str(word) for pair in given.items() if pair[1] for word in pair]
    try:
        on_stage("reading the dump")
        dumped = read_dump(at_home(dump))
        if len(dumped.tokens) > MOST_TOKENS:
            raise CannotRun(f"the dump has {len(dumped.tokens):,} tokens, and the limit is {MOST_TOKENS:,}")
        formats = formats_of(dtype or _usual_dtype(dumped), kv_dtype, precision)
        result.dtype, result.precision = label_of(formats), tuple(sorted(formats.precision))
        on_stage(f"running the reference, exactly and with the rounding of {formats}")
        follower = Follower(rounded_model(Path(model), formats.dtype), dumped, formats, seed)
        steps = follower.run()
        _describe(result, follower, steps)
        if wrong := [step for step, record in zip(steps, result.records, strict=True) if record.verdict == "fail"]:
            on_stage("looking for a cause")
            result.notes += undeclared(follower.model, formats)
            later = (
                f"Also wrong on their own inputs: {some([each.name for each in wrong[1:]], 12)}" if wrong[1:] else ""
            )
            replay = shlex.join(["trueup", "compare", str(model), str(dump), *options])
            finding = Finding(_explain(follower, wrong[0]), case=wrong[0].name, detail=later)
            paths = {"model": stored_path(model), "dump": stored_path(dump)}
            plan = {**paths, "dtype": dtype, "kv_dtype": kv_dtype, "precision": precision, "seed": seed}
            result.findings = with_reproducer([finding], failures, "dump", {"plan": plan}, replay)
    except (CannotRun, ModelError) as error:
        result.verdict, result.reason, result.records = "error", str(error), []
    result.seconds = round(time.monotonic() - start, 2)
    result.conclude()
    return result


def replay_dump(plan: dict[str, Any], in_process: bool) -> int:
    require_arguments(compare, plan, "the reproducer's plan is damaged")
    return replayed(compare(**plan))


def _usual_dtype(dump: Dump) -> str:
    dtypes = Counter(str(each.dtype) for each in dump.tensors.values() if each.is_floating_point())
    if not dtypes:
        raise CannotRun("the dump holds no floating-point tensor, so nothing can be judged")
    [(usual, _)] = dtypes.most_common(1)
    if usual == "torch.float64":
        raise CannotRun("the dump is stored in float64, so --dtype must say what the engine computed in")
    return usual


def _describe(result: Result, follower: Follower, steps: list[Checked | WrongChoice]) -> None:
    dump, tensors = follower.dump, [each for each in steps if isinstance(each, Checked)]
    depth = len(follower.model.decoder.layers)
    named = (int(found[1]) for name in dump.tensors if (found := LAYER.search(name)) and "vis" not in name)
    if (last := max(named, default=0)) >= depth:
        raise CannotRun(f"the dump has a layer {last}, and the checkpoint only {depth}; is it of another model?")
    if follower.misshapen:
        name = min(follower.misshapen)
        raise CannotRun(
            f"{one_line(name)} is {dump.tensors[name].dtype} with {dump.tensors[name].shape[1]:,} values for each"
            " token, which this checkpoint does not give there; is the dump of another model, or of one rank's shard?"
        )
    if not (past_embedding := [each for each in tensors if each.operations != [follower.model.decoder.embedding]]):
        names = one_line(some(list(dump.tensors))) or "none"
        raise CannotRun(f"no tensor after the embedding is named like a module of the checkpoint; the dump has {names}")
    layers: dict[int, float] = {}
    for step in steps:
        used = step.used if isinstance(step, Checked) else np.inf
        if used is None:
            result.records.append(Record(step.name, "declined", note="near-ties of unknown outcome reach every token"))
            continue
        result.records.append(Record(step.name, "pass" if used <= 1 else "fail", used, size=len(dump.tokens)))
        if step.layer is not None:
            layers[step.layer] = max(layers.get(step.layer, 0.0), used)
    if all(each.used is None for each in past_embedding):
        alone = partial(Record, verdict="declined", note="a right embedding alone makes no pass")
        result.records = [alone(each.case) if each.verdict == "pass" else each for each in result.records]
    result.ran, result.by_layer = "device", [layers.get(layer, 0.0) for layer in range(depth)]
    result.notes += dump.notes
    visible = {each.name: margin(len(each.errors)) * rms(each.envelopes) for each in tensors}
    bluntest = max(visible, key=visible.__getitem__)
    result.notes.append(
        f"{counted(len(dump.tokens), 'token')}, with tensors in {len(layers)} of {counted(depth, 'layer')}. It would"
        f" see a fault that moves a typical tensor by {np.median(list(visible.values())):.1e} of its size throughout,"
        f" and {bluntest} by {visible[bluntest]:.1e}"
    )
    judged = follower.followed | {each.name.rpartition(" in ")[2] for each in tensors}
    if unused := [name for name in dump.tensors if name not in judged]:
        result.notes.append(f"not judged, as they repeat another or match no operation: {one_line(some(unused))}")
    if foreign := [name for name in unused if _NUMBERED.search(name) and not LAYER.search(name) and "vis" not in name]:
        result.notes.append(
            f"names such as {one_line(foreign[0])} are not read as a layer's, which begin with layers.N; give"
            " record_dump a `rename` to locate a fault more closely"
        )
    if tensors[-1].layer is not None:
        result.notes.append(f"nothing after {tensors[-1].name} was dumped, so that is not judged")
    if excused := max(int(each.excused.sum()) for each in tensors):
        result.notes.append(
            f"up to {counted(excused, 'token')} of a tensor were not judged: they follow a near-tie among experts or"
            " keys, and the dump does not hold the choice"
        )


def _explain(follower: Follower, step: Checked | WrongChoice) -> str:
    if isinstance(step, WrongChoice):
        return f"{step.name}: {step.words[0]}. The choice is wrong for {counted(len(step.words), 'token')}."
    errors, envelopes, first = step.errors, step.envelopes, len(follower.dump.tokens) - len(step.errors)
    wrong = np.flatnonzero(~(errors <= margin(1) * envelopes) & (~step.excused | np.isinf(errors)))
    if wrong.size:
        row = int(wrong[0])
        _, channel, dumped, right = step.worst[row]
        size = f"off by {errors[row]:.2g} of its size" if np.isfinite(errors[row]) else "not finite"
        symptom = (
            f"From position {first + row}, where it is {size} and rounding explains {margin(1) * envelopes[row]:.2g}:"
            f" channel {channel} is {dumped:.5g}, not {right:.5g}. {wrong.size:,} of {len(errors):,} tokens are wrong"
        )
    else:
        judged = ~step.excused
        symptom = (
            f"No token stands out, but it is off by {rms(errors[judged]):.2g} of its size throughout, where honest"
            f" rounding gives {rms(envelopes[judged]):.2g}"
        )
    operations = [name.rpartition(".")[2] for name in step.operations]
    source = f"comes from {some(operations, 8)}" if operations else "should equal the one before it"
    cause = likely_cause(follower, step)
    match step.layers:
        case []:
            where = "outside the layers"
        case [layer]:
            where = f"layer {layer}" + " or outside the layers" * (step.layer is None)
        case layers:
            where = f"somewhere in layers {layers[0]}-{layers[-1]}" + " or outside them" * (step.layer is None)
    summary = f"{where}: {step.name} is the first wrong tensor, and {source}. {symptom}."
    return summary + f" Likely cause: {cause}." * bool(cause)
