"""A broken draft leaves the output right, and costs only speed. So its own logits are judged, as the target's are."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from trueup.budgets import model as budgets
from trueup.results import Finding, Record
from trueup.verifying.end_to_end import compare
from trueup.verifying.scripting import Guessed
from trueup.verifying.workload import Transcript
from trueup_engine import DraftLogits
from trueup_reference import Model, Observer
from trueup_reference.drafts import DraftModel, EagleTensors, load_draft

Judged = tuple[list[Record], list[Finding], str]


class Speculation(NamedTuple):
    source: str | Path | None  # of the draft model, as the reference takes it
    branches: int
    guessed: Guessed


@dataclass(frozen=True)
class Drafted(Transcript):
    speculation: Speculation | None = None


@dataclass(frozen=True)
class _DraftRows(Transcript):
    """Its tokens are those of the draft's rows: all but the request's first, and then guesses."""

    first_token: int = 0

    def place(self, position: int) -> str:
        level = position + 1 - self.prompt_length
        where = f"guess {level} after position {self.prompt_length}" if level > 0 else f"position {position + 1}"
        return f"{where} of {self.name}"


@dataclass(frozen=True)
class _AsModel:
    """What `compare` needs of a model, for given rows."""

    draft: DraftModel
    rows: Sequence[_DraftRows]

    def logits_of_each(self, _: Any, observers: Sequence[Observer], images: Any) -> list[np.ndarray]:
        def logits(each: _DraftRows, observer: Observer) -> np.ndarray:
            known, guessed = each.tokens[: each.prompt_length], each.tokens[each.prompt_length :]
            return self.draft.logits([each.first_token, *known], guessed, observer, each.images)[each.scored_from :]

        return list(map(logits, self.rows, observers))


class _RoundedTensors(EagleTensors):
    def __init__(self, path: str | Path, dtype: str) -> None:
        super().__init__(path)
        self._dtype = dtype

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        return budgets.cast(super().read(name, rows), self._dtype)


def judge_drafts(
    check: str, model: Model, transcripts: Sequence[Transcript], formats: budgets.Formats, seed: int
) -> Iterator[Judged]:
    """Nothing, unless the transcripts are of an engine that speculates."""
    drafted = [(each, each.speculation) for each in transcripts if isinstance(each, Drafted) and each.speculation]
    if not drafted:
        return
    yield _acceptance(check, Counter(count for _, each in drafted for count in each.guessed.accepted))
    if (source := drafted[0][1].source) is None:
        return
    draft, case = load_draft(model, source), f"{check} draft"
    if source != "nextn":
        draft = replace(draft, tensors=_RoundedTensors(source, formats.dtype))
    try:
        rows = [found for transcript, each in drafted if (found := _rows(transcript, each.guessed))]
    except KeyError as gap:
        yield (
            [],
            [Finding(f"The draft model skips a row: it gave no logits after {gap.args[0][0]} tokens.", case=case)],
            "",
        )
        return
    if not rows:
        yield [], [Finding("The draft model never ran.", case=case)], ""
        return
    comparison = compare(case, cast("Model", _AsModel(draft, rows)), rows, formats, seed)
    findings = [replace(each, summary=f"the draft model, {each.summary}") for each in comparison.findings()]
    strays = [words for transcript, each in drafted for words in _strays(transcript, each, draft.token_ids)]
    records = [*comparison.records(), Record(f"{case} guesses", "fail" if strays else "pass")]
    yield records, findings + [Finding(words, case=case) for words in strays[:1]], comparison.sensitivity()


def _acceptance(check: str, lengths: Counter[int]) -> Judged:
    case, held = f"{check} acceptance", any(length for length in lengths)
    findings = [] if held else [Finding("No guess was accepted, though most were what plain decoding drew.", case=case)]
    counts = ", ".join(f"{length} ({count}x)" for length, count in sorted(lengths.items()))
    return [Record(case, "pass" if held else "fail")], findings, f"{check} accepted lengths: {counts or 'none'}"


def _rows(transcript: Transcript, guessed: Guessed) -> _DraftRows | None:
    """Every scored position up to a late draft, and then a path of it: if possible a deep one, in a later branch."""
    logged = [each for each in guessed.logits if transcript.scored_from + 2 <= each.known <= len(transcript.tokens)]
    if not logged:
        return None
    firsts = {(each.known, len(each.guessed)): each.guessed for each in reversed(logged)}

    def merit(each: DraftLogits) -> tuple[int, ...]:
        depth = len(each.guessed)
        return each.guessed != firsts[each.known, depth], min(depth, 2), each.known, depth

    last = max(logged, key=merit)
    places = [(known, last.guessed[:0]) for known in range(transcript.scored_from + 2, last.known + 1)]
    places += [(last.known, last.guessed[:depth]) for depth in range(1, len(last.guessed) + 1)]
    by_place = {(each.known, each.guessed): each.logits.numpy() for each in logged}
    first, *known = transcript.tokens[: last.known]
    logits, tokens = np.stack([by_place[place] for place in places]), [*known, *last.guessed]
    return _DraftRows(transcript.name, tokens, logits, len(known), images=transcript.images, first_token=first)


def _strays(transcript: Transcript, speculation: Speculation, token_ids: np.ndarray) -> Iterator[str]:
    """Each guess must be among the likeliest under the draft's own logits, and there must be guesses."""
    likeliest: dict[tuple[int, tuple[int, ...]], set[int]] = defaultdict(set)  # a preempted request has a place twice
    for each in speculation.guessed.logits:
        row = each.logits.numpy()
        likeliest[each.known, each.guessed].update(token_ids[row >= np.sort(row)[-speculation.branches :][0]].tolist())
    for known, draft in speculation.guessed.own.items():
        where = f"After position {known - 1} of {transcript.name}, the draft model"
        if not draft and transcript.prompt_length < known < len(transcript.tokens):
            yield f"{where} guesses nothing."
        for path in draft.paths[1:]:
            *before, token = (draft.tokens[node - 1] for node in path[1:])
            if token not in (best := likeliest[known, tuple(before)]):
                yield f"{where} guesses {token}, which does not follow from its logits: they favour {sorted(best)[:8]}."
