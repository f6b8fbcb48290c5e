"""Greedy output equals plain decoding, in a pool so small that requests are preempted.

A verify step rounds otherwise than a decode step, so a near-tie may go either way. The outputs may part only where
each engine takes the largest of its own logits, and both engines' logits are inside the reference's envelope.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from trueup.budgets.model import Formats
from trueup.draws import Draws
from trueup.results import Finding, Record
from trueup.speculating import Trial
from trueup.stand_in import BACKENDS as ASCEND
from trueup.tiny import write_tiny
from trueup.verifying.drafts import Judged, judge_drafts
from trueup.verifying.driving import Driver, transcript_of
from trueup.verifying.end_to_end import compare
from trueup.verifying.plan import TINY, Plan
from trueup.verifying.rounded import rounded_model
from trueup.verifying.scripting import Script
from trueup.verifying.workload import Request, Transcript
from trueup_engine import Completion, Engine

_CASE = "greedy"


def check(trial: Trial, folder: Path, make_engine: Callable[..., Engine]) -> Iterator[Judged]:
    # Ascend replays several tokens per request only with the heads of real models.
    write_tiny(trial.family, folder, trial.seed, **({"head_dim": 128} if trial.backend in ASCEND else {}))
    plan = Plan(TINY + trial.family, trial.device, backend=trial.backend, seed=trial.seed)
    driver = Driver.of(replace(plan, speculate=trial.speculate, draft_branches=trial.branches), folder, make_engine)
    page = driver.page_size
    with replace(driver, speculate=None, make_engine=Engine).open(trial.dtype, None) as engine:
        rounds = _rounds(engine.spec.vocab_size, page, trial)
        plain = [done for requests in rounds for done in _serve(engine, requests).values()]
    requests = [request for each in rounds for request in each]
    with driver.open(trial.dtype, None, pool_tokens=3 * page + 2 * trial.size) as engine:
        outputs = {tuple(each.prompt_token_ids): each.token_ids for each in plain}
        script, formats = Script(engine, trial.branches, outputs), driver.formats(engine)
        done = {key: each for own in rounds for key, each in _serve(engine, own).items()}
        engine.check_integrity()
        preemptions = engine.stats().preemptions
    pairs = zip(requests, done.items(), strict=True)
    transcripts = [driver.drafted(transcript_of(request, each), script.guessed[key]) for request, (key, each) in pairs]
    parted = [
        replace(transcript_of(request, before), name=f"{request.name}, without drafts")
        for request, before, after in zip(requests, plain, done.values(), strict=True)
        if before.token_ids != after.token_ids
    ]
    note = f"{len(plain) - len(parted)} of {len(plain)} outputs equal plain decoding, after {preemptions} preemptions"
    findings = [each for pair in zip(requests * 2, [*done.values(), *plain], strict=True) for each in _ungreedy(*pair)]
    yield [Record(f"{_CASE} tokens", "fail" if findings else "pass")], findings[:1], note
    yield from _against_reference(folder, [*transcripts, *parted], formats, trial.seed)


def _rounds(vocabulary: int, page: int, trial: Trial) -> list[list[Request]]:
    """The last prompt parts from a cached one just after a page's end, where only a draft's keys differ."""
    draws = Draws(trial.seed, _CASE)
    long, short, single = (draws.integers(vocabulary, count).tolist() for count in (2 * page + 3, 5, 1))
    forked = [*long[: 2 * page], (long[2 * page] + 1) % vocabulary, *short]
    named = {"the long request": long, "the short request": short, "the request of one token": single}
    first = [Request(name, prompt, 0, trial.size, len(prompt) - 1) for name, prompt in named.items()]
    return [first, [Request("the request that parts at a page's end", forked, 0, 6, 2 * page)]]


def _serve(engine: Engine, requests: list[Request]) -> dict[int, Completion]:
    settings: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
    ids = [engine.submit(r.prompt, max_tokens=r.new_tokens, logits_from=r.scored_from, **settings) for r in requests]
    done: dict[int, Completion] = {}
    while engine.busy:
        done |= {update.request_id: update.completion for update in engine.step() if update.completion}
    return {key: done[key] for key in ids}


def _ungreedy(request: Request, completion: Completion) -> Iterator[Finding]:
    assert completion.logits is not None
    rows = completion.logits[len(request.prompt) - 1 - request.scored_from :]
    if not len(rows) == len(completion.token_ids) == request.new_tokens:
        why = "logits that are not finite" if completion.finish_reason == "error" else f"{len(rows)} rows of logits"
        count = f"{len(completion.token_ids)} of {request.new_tokens} tokens"
        yield Finding(f"After {count}, {request.name} ends with {why}.", case=_CASE)
    for index, (token, row) in enumerate(zip(completion.token_ids, rows, strict=False)):
        if row[token] != row.max():
            words = f"Token {index} of {request.name} is {token}, but its logits favour {int(row.argmax())}."
            yield Finding(words, case=_CASE)


def _against_reference(folder: Path, transcripts: list[Transcript], formats: Formats, seed: int) -> Iterator[Judged]:
    model = rounded_model(folder, formats.dtype)
    comparison = compare(_CASE, model, transcripts, formats, seed)
    yield comparison.records(), comparison.findings(), comparison.sensitivity()
    yield from judge_drafts(_CASE, model, transcripts, formats, seed)
