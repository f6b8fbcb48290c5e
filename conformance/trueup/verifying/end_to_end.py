"""Checks (a) and (c): log-probabilities inside the envelope of honest rounding. They need only transcripts."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trueup.budgets.model import RUNS, Formats, envelope, margin
from trueup.results import Finding, Record
from trueup.verifying.kinds import emulated_call
from trueup.verifying.workload import Transcript
from trueup_reference import Call, Model, Observer


@dataclass(frozen=True)
class Comparison:
    """Errors are root mean squares over the vocabulary. Each list has an array [positions] per transcript."""

    check: str
    formats: Formats
    transcripts: Sequence[Transcript]
    errors: list[np.ndarray]
    envelopes: list[np.ndarray]

    def records(self) -> list[Record]:
        shares = {each.name: _used(ratios) for each, ratios in zip(self.transcripts, self._ratios(), strict=True)}
        shares["all requests"] = _used(np.concatenate(self._ratios()))
        return [Record(f"{self.check} {name}", "pass" if used <= 1 else "fail", used) for name, used in shares.items()]

    def sensitivity(self) -> str:
        errors, envelopes = np.concatenate(self.errors), np.concatenate(self.envelopes)
        return (
            f"{self.check} in {self.formats}, log-probabilities are off by {_rms(errors):.2g} rms. It would see a fault"
            f" that moves them by {margin(len(errors)) * _rms(envelopes):.2g} throughout,"
            f" or by {margin(1) * np.median(envelopes):.2g} at one typical position"
        )

    def findings(self) -> list[Finding]:
        if all(record.verdict == "pass" for record in self.records()):
            return []
        ratios = self._ratios()
        outside = [np.flatnonzero(each > margin(1)) for each in ratios]
        errors, envelopes = np.concatenate(self.errors), np.concatenate(self.envelopes)
        summary = f"end to end in {self.formats}: "
        if count := sum(map(len, outside)):
            which = next(index for index, rows in enumerate(outside) if len(rows))
            row, transcript = outside[which][0], self.transcripts[which]
            error = self.errors[which][row]
            size = f"off by {error:.2g} rms" if np.isfinite(error) else "not finite"
            hit = [each.name for each, rows in zip(self.transcripts, outside, strict=True) if len(rows)]
            summary += (
                f"at {transcript.place(transcript.scored_from + row)} the log-probabilities are {size}, where rounding"
                f" explains {margin(1) * self.envelopes[which][row]:.2g}. {count} of {len(errors)} positions are wrong,"
                f" in {' and '.join(hit) if len(hit) <= 2 else f'{len(hit)} of {len(ratios)} requests'}."
            )
        else:
            summary += (
                f"no single position stands out, but the log-probabilities are off by {_rms(errors):.2g} rms,"
                f" where honest rounding gives {_rms(envelopes):.2g}."
            )
        return [Finding(summary, case=self.check)]

    def _ratios(self) -> list[np.ndarray]:
        return [error / limit for error, limit in zip(self.errors, self.envelopes, strict=True)]


def compare(check: str, model: Model, transcripts: Sequence[Transcript], formats: Formats, seed: int) -> Comparison:
    """The reference is fed the tokens that the engine chose."""

    @np.errstate(all="ignore")  # a dtype may overflow
    def logits(observer: Observer) -> list[np.ndarray]:
        observers = [partial(_scored_rows, observer, each.scored_from) for each in transcripts]
        return model.logits_of_each([each.tokens for each in transcripts], observers)

    def errors(of: Sequence[np.ndarray]) -> np.ndarray:
        rows = (pair for each in zip(of, exact, strict=True) for pair in zip(*each, strict=True))
        return np.array([_rms(_logprobs(actual) - _logprobs(right)) for actual, right in rows])

    noisy = [partial(emulated_call, formats=formats, random=each) for each in np.random.default_rng(seed).spawn(RUNS)]
    with ThreadPoolExecutor() as pool:
        exact, *others = pool.map(logits, [Call.compute, *noisy])
    emulated = list(map(errors, others))
    actual = np.nan_to_num(errors([each.logits for each in transcripts]), nan=np.inf, posinf=np.inf)
    ends = np.cumsum([len(each.logits) for each in transcripts])[:-1]
    return Comparison(check, formats, transcripts, np.split(actual, ends), np.split(envelope(np.array(emulated)), ends))


def _scored_rows(observer: Callable[[Call], Any], first: int, call: Call) -> Any:
    return observer(call)[first:] if call.feeds_head else observer(call)


@np.errstate(invalid="ignore")
def _logprobs(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _used(ratios: np.ndarray) -> float:
    """An envelope that is not finite, as when the dtype overflows, passes nothing."""
    used = max(ratios.max() / margin(1), _rms(ratios) / margin(len(ratios)))
    return float(used) if np.isfinite(used) else np.inf
