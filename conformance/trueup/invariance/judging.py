"""Whether each request of a workload got the result that it would have had alone."""

from dataclasses import replace
from typing import Any

import numpy as np

from trueup.budgets.model import margin
from trueup.invariance.driving import Served
from trueup.invariance.properties import Property
from trueup.invariance.rig import Rig
from trueup.invariance.workloads import Workload
from trueup.verifying.choice_log import ChoiceLog
from trueup.verifying.end_to_end import compare
from trueup.verifying.images import engine_prompt
from trueup.verifying.places import Places
from trueup.verifying.rounded import rounded_model
from trueup.verifying.workload import Transcript, identical
from trueup.violations import Violation, engine_errors
from trueup.words import counted
from trueup_engine import Completion, Trace
from trueup_engine.intake import Prompt

_POISONED = "not finite, as after reading a free slot or a padding row"


def judge(rig: Rig, checked: Property, workload: Workload) -> tuple[bool, float]:
    """Whether the variation happened, and the largest share of the budget. Raises `Violation`."""
    log = ChoiceLog()
    with engine_errors():  # a trace would keep graphs from being replayed
        traced = rig.chooses and not workload.graphs
        served = checked.serve(rig, workload, exact=checked.exact, log=log if traced else None)
    for index in range(len(workload.asks)):
        if problem := _misdelivery(workload, served, index):
            raise Violation(f"{checked.variation} changed request {index}: {problem}")
    if checked.exact:
        used = _compare_tokens(rig, checked, workload, served)
    else:
        used = _compare_logits(rig, checked, workload, served, log)
    return checked.happened(workload, served), used


def _misdelivery(workload: Workload, served: Served, index: int) -> str | None:
    ask, completion = workload.asks[index], served.completions.get(index)
    if completion is None:
        return "it has vanished without a completion"
    output = completion.token_ids
    if completion.prompt_token_ids != served.prompts[index]:
        return "its completion has another prompt than it was given"
    if output != served.streamed[index]:
        return f"it streamed the tokens {served.streamed[index]}, but its completion has {output}"
    # An error shows in the comparison that follows.
    if completion.finish_reason == "error" or (completion.finish_reason == "abort" and ask.abort_after is not None):
        return None
    if ask.scored and [each.token_id for each in completion.prompt_logprobs or ()] != served.prompts[index][1:]:
        return "its prompt log-probabilities are not one for each token but the first"
    rows = 0 if completion.logits is None else len(completion.logits)
    if (len(output), rows) != (due := (ask.output, ask.length - ask.first_logit + ask.output - 1)):
        found = f"{counted(len(output), 'token')} and logits for {counted(rows, 'position')}"
        return f"it has {found}, where {due[0]} and {due[1]} are due"
    return None


def _transcripts(workload: Workload, served: Served) -> dict[int, Transcript]:
    transcripts = {}
    for index, completion in sorted(served.completions.items()):
        if completion.logits is not None:
            ask, tokens = workload.asks[index], completion.prompt_token_ids + completion.token_ids
            fed = tokens[: ask.first_logit + len(completion.logits)]
            facts = completion.logits.numpy(), ask.length, completion.cached_tokens
            transcripts[index] = Transcript(f"request {index}", fed, *facts, images=served.images[index])
    return transcripts


def _with_choices(
    transcripts: dict[int, Transcript], traced: Served, log: ChoiceLog, places: Places
) -> list[Transcript]:
    ids = traced.request_ids
    tokens = {ids[index]: prompt + traced.streamed[index] for index, prompt in enumerate(traced.prompts)}
    preempted = [ids[index] for index, completion in traced.completions.items() if completion.preemptions]
    return [log.attached(each, ids[index], tokens, places, preempted) for index, each in transcripts.items()]


def _compare_logits(rig: Rig, checked: Property, workload: Workload, served: Served, log: ChoiceLog) -> float:
    """Against the reference, which knows no chunks, pages or batches, inside the envelope of honest rounding."""
    if not (transcripts := _transcripts(workload, served)):
        return 0.0
    model, traced = rounded_model(rig.checkpoint(workload.window), rig.formats.dtype), served
    if rig.chooses and workload.graphs:
        with engine_errors():
            traced = checked.serve(rig, workload, log=log)
    places = Places(model, rig.spec)
    comparison = compare("", model, _with_choices(transcripts, traced, log, places), rig.formats, 0)
    if comparison.findings() and not identical(transcripts, _transcripts(workload, traced)):
        # A head start can change a batch, and with it the rounding, so the twin's choices may not be this run's.
        comparison = compare("", model, list(transcripts.values()), rig.formats, 0)
    used = max(record.used or 0.0 for record in comparison.records())
    if used <= 1:
        return used

    # The first position that is wrong by itself, or else the worst one.
    ratios = [errors / limits for errors, limits in zip(comparison.errors, comparison.envelopes, strict=True)]
    capped = [np.minimum(each, margin(1)) for each in ratios]
    which = int(np.argmax([each.max() for each in capped]))
    row, (index, transcript) = int(capped[which].argmax()), list(transcripts.items())[which]
    error, honest = comparison.errors[which][row], comparison.envelopes[which][row]
    size = f"off by {error:.2g} rms, where rounding gives {honest:.2g}" if np.isfinite(error) else _POISONED
    if comparison.choices.wrong and capped[which][row] < margin(1):
        raise Violation(f"with {checked.variation}, {comparison.choices.wrong[0]}")
    place = transcript.place(transcript.scored_from + row) + _history(served.completions[index])

    log = ChoiceLog()
    whole = engine_prompt(transcript.tokens, transcript.images)
    plain = _alone(rig, workload, whole, {"max_tokens": 0, "logits_from": transcript.scored_from}, log=log)
    assert plain.logits is not None
    alone = replace(transcript, logits=plain.logits.numpy(), cached=0)
    [request] = log.requests
    alone = log.attached(alone, request, {request: alone.tokens}, places)
    if compare("", model, [alone], rig.formats, 0).findings():
        raise Violation(
            f"at {place} the log-probabilities are {size}. They are also wrong when the request runs alone in one "
            "step, so the fault is in the model or a kernel: trueup verify names the operation"
        )
    raise Violation(
        f"{checked.variation} changed {place}: the log-probabilities are {size}. Alone and in one step it is right"
    )


def _compare_tokens(rig: Rig, checked: Property, workload: Workload, served: Served) -> float:
    for index, completion in sorted(served.completions.items()):
        ask = workload.asks[index]
        plain = _alone(rig, workload, served.prompts[index], ask.params(index), exact=True)
        if plain.finish_reason == "error":
            raise Violation(f"request {index} has logits that are not finite, even when it runs alone")
        drawn = completion.token_ids + [None] * (completion.finish_reason == "error")
        for offset, (token, alone) in enumerate(zip(drawn, plain.token_ids, strict=False)):
            if token != alone:
                found = f"its logits are {_POISONED}" if token is None else f"it drew token {token}"
                raise Violation(
                    f"{checked.variation} changed position {ask.length + offset} of request {index}"
                    f"{_history(completion)}: {found}. With the same seed alone it draws {alone}"
                )
    return 0.0


def _alone(
    rig: Rig,
    workload: Workload,
    prompt: Prompt,
    params: dict[str, Any],
    *,
    exact: bool = False,
    log: ChoiceLog | None = None,
) -> Completion:
    checkpoint, room = rig.checkpoint(workload.window, exact=exact), workload.size
    options: dict[str, Any] = {
        "pool_tokens": room,
        "state_slots": 4,
        "graphs": False,
        "prefix_cache": False,
        "trace": None if log is None else Trace(log),
    }
    with engine_errors(), rig.engine(checkpoint, rig.backend, **options) as engine:
        return engine.generate([prompt], **params)[0]


def _history(completion: Completion) -> str:
    facts = [f"{counted(completion.cached_tokens, 'token')} from the cache"] * bool(completion.cached_tokens)
    facts += [counted(completion.preemptions, "preemption")] * bool(completion.preemptions)
    return f" ({', '.join(facts)})" if facts else ""
