"""Checks (a) and (c): log-probabilities inside the envelope of honest rounding. They need only transcripts."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trueup.budgets.choices import after_a_tie
from trueup.budgets.model import RUNS, Formats, envelope, margin, rms, share_used
from trueup.results import Finding, Record
from trueup.verifying.choosing import Chooser
from trueup.verifying.kinds import emulated_call
from trueup.verifying.workload import Transcript
from trueup_reference import Call, Model


class Choices(NamedTuple):
    """A model's discrete choices, counted by token and layer."""

    made: int
    known: int  # from the engine, and replayed in the reference
    replaced: int  # of those, the ones that differ from the reference's own
    wrong: list[str]  # in words


@dataclass(frozen=True)
class Comparison:
    """Errors are root mean squares over the vocabulary. Each list has an array [positions] per transcript."""

    check: str
    formats: Formats
    transcripts: Sequence[Transcript]
    errors: list[np.ndarray]
    envelopes: list[np.ndarray]
    sure: list[int]  # the positions before a near-tie of unknown outcome; later ones have their request's typical error
    choices: Choices

    def records(self) -> list[Record]:
        shares = {each.name: share_used(ratios) for each, ratios in zip(self.transcripts, self._ratios(), strict=True)}
        shares["all requests"] = self._used_together()
        if self.choices.known:
            shares["choices"] = np.inf if self.choices.wrong else 0.0
        return [Record(f"{self.check} {name}", "pass" if used <= 1 else "fail", used) for name, used in shares.items()]

    def sensitivity(self) -> str:
        errors, envelopes = np.concatenate(self.errors), np.concatenate(self.envelopes)
        sure, (made, known, replaced, _) = self._sure(), self.choices
        sentences = []
        if sure.any():
            sentences.append(
                f"log-probabilities are off by {rms(errors[sure]):.2g} rms. It would see a fault that moves them by"
                f" {margin(sure.sum()) * rms(envelopes[sure]):.2g} throughout,"
                f" or by {margin(1) * np.median(envelopes[sure]):.2g} at one typical position"
            )
        if not sure.all():
            visible = margin(np.sum(~sure)) * np.mean(envelopes[~sure] ** -2.0) ** -0.5
            sentences.append(
                f"{np.sum(~sure)} of {len(sure)} positions are at or after a near-tie whose outcome is unknown. There"
                f" it would see only a fault that moves nearly all positions, by {visible:.2g} rms"
            )
        if known:
            sentences.append(
                f"{known:,} of the engine's {made:,} discrete choices were checked and replayed in the reference;"
                f" {replaced:,} differ from its own"
            )
        return f"{self.check} in {self.formats}, {'. '.join(sentences)}"

    def findings(self) -> list[Finding]:
        ratios, wrong = self._ratios(), self.choices.wrong
        if max(*map(share_used, ratios), self._used_together()) <= 1:
            extent = f"{len(wrong):,} of {self.choices.known:,} choices are wrong"
            return [Finding(f"end to end in {self.formats}: {each}. {extent}.", case=self.check) for each in wrong[:1]]
        outside = [np.flatnonzero(each > margin(1)) for each in ratios]
        errors, envelopes = np.concatenate(self.errors), np.concatenate(self.envelopes)
        summary = f"end to end in {self.formats}: "
        if count := sum(map(len, outside)):
            which = next(index for index, rows in enumerate(outside) if len(rows))
            row, transcript = outside[which][0], self.transcripts[which]
            error = self.errors[which][row]
            size = f"off by {error:.2g} rms" if np.isfinite(error) else "not finite"
            size += " typically from there on" * bool(row >= self.sure[which] and np.isfinite(error))
            hit = [each.name for each, rows in zip(self.transcripts, outside, strict=True) if len(rows)]
            summary += (
                f"at {transcript.place(transcript.scored_from + row)} the log-probabilities are {size}, where rounding"
                f" explains {margin(1) * self.envelopes[which][row]:.2g}. {count} of {len(errors)} positions are wrong,"
                f" in {' and '.join(hit) if len(hit) <= 2 else f'{len(hit)} of {len(ratios)} requests'}."
            )
        else:
            summary += (
                f"no single position stands out, but the log-probabilities are off by {rms(errors):.2g} rms,"
                f" where honest rounding gives {rms(envelopes):.2g}."
            )
        return [Finding(summary, case=self.check)]

    def _sure(self) -> np.ndarray:
        return np.concatenate([np.arange(len(each)) < end for each, end in zip(self.errors, self.sure, strict=True)])

    def _used_together(self) -> float:
        ratios, sure = np.concatenate(self._ratios()), self._sure()
        return max(share_used(each) for each in (ratios[sure], ratios[~sure]) if len(each))

    def _ratios(self) -> list[np.ndarray]:
        return [error / limit for error, limit in zip(self.errors, self.envelopes, strict=True)]


def compare(check: str, model: Model, transcripts: Sequence[Transcript], formats: Formats, seed: int) -> Comparison:
    """The reference is fed the tokens that the engine chose, and its discrete choices where a transcript has them."""
    choosers, random = [Chooser(each) for each in transcripts], np.random.default_rng(seed)
    images = [each.images for each in transcripts]
    ends = np.cumsum([len(each.logits) for each in transcripts])[:-1]

    @np.errstate(all="ignore")  # a dtype may overflow
    def logits(method: Callable[..., Any], *arguments: Any) -> list[np.ndarray]:
        observers = [
            partial(_scored_rows, partial(method, chooser, *arguments), each.scored_from)
            for chooser, each in zip(choosers, transcripts, strict=True)
        ]
        return model.logits_of_each([each.tokens for each in transcripts], observers, images)

    def errors(of: Sequence[np.ndarray]) -> np.ndarray:
        rows = (pair for each in zip(of, exact, strict=True) for pair in zip(*each, strict=True))
        return np.array([rms(_logprobs(actual) - _logprobs(right)) for actual, right in rows])

    def rounded_runs(method: Callable[..., Any]) -> np.ndarray:
        noisy = [partial(emulated_call, formats=formats, random=each) for each in random.spawn(RUNS)]
        with ThreadPoolExecutor() as pool:
            return np.array(list(map(errors, pool.map(partial(logits, method), range(RUNS), noisy))))

    exact = logits(Chooser.exact)
    envelopes = np.split(envelope(rounded_runs(Chooser.emulated)), ends)
    actual = np.split(np.nan_to_num(errors([each.logits for each in transcripts]), nan=np.inf, posinf=np.inf), ends)
    with np.errstate(all="ignore"):
        for chooser in choosers:
            chooser.settle(formats, random)
    sure = [max(0, chooser.sure - each.scored_from) for chooser, each in zip(choosers, transcripts, strict=True)]
    if any(first < len(each) for first, each in zip(sure, actual, strict=True)):
        changed = np.split(rounded_runs(Chooser.changed), ends, axis=1)
        for first, error, limit, runs in zip(sure, actual, envelopes, changed, strict=True):
            if first < len(error):
                error[first:], wider = after_a_tie(error[first:], runs[:, first:])
                limit[first:] = np.maximum(limit[first:], wider)
    made, known, replaced = np.sum([chooser.counts for chooser in choosers], axis=0).tolist()
    wrong = [words for chooser in choosers for words in chooser.wrong]
    return Comparison(check, formats, transcripts, actual, envelopes, sure, Choices(made, known, replaced, wrong))


def _scored_rows(observer: Callable[[Call], Any], first: int, call: Call) -> Any:
    return observer(call)[first:] if call.feeds_head else observer(call)


@np.errstate(invalid="ignore")
def _logprobs(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
