"""A server's errors against the reference, and the envelope of each. budgets/foreign.py has the rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trueup.budgets.choices import after_a_tie
from trueup.budgets.foreign import emulated_error, reported_errors
from trueup.budgets.model import RUNS, Formats, envelope, rms, share_used
from trueup.endpoints.dialects import Scores
from trueup.endpoints.probes import PROBES, Reading
from trueup.verifying.choosing import Chooser
from trueup.verifying.foreign import foreign_call
from trueup.verifying.workload import Transcript
from trueup_reference import Call, Model, Observer


@dataclass(frozen=True)
class Measurement:
    """Each array has an entry for each position of each reading."""

    readings: Sequence[Reading]
    reading: np.ndarray  # its index
    position: np.ndarray
    row: np.ndarray  # equal where the model has read the same tokens
    errors: np.ndarray
    counted: np.ndarray  # the error, or after a near-tie the typical error of its probe
    envelopes: np.ndarray
    sure: np.ndarray  # before any near-tie
    worst: list[tuple[int, float, float]]  # a token, and its reported and right log-probabilities
    unrelated: float  # a typical position's deviation over the vocabulary; unrelated answers are off by more

    def of(self, probe: str) -> np.ndarray:
        return np.array([each.probe == probe for each in self.readings])[self.reading]

    @property
    def ratios(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.where(np.isfinite(self.envelopes), self.counted / self.envelopes, np.inf)

    def distinct(self, chosen: np.ndarray) -> int:
        return len(np.unique(self.row[chosen]))

    def used(self, chosen: np.ndarray) -> float:
        parts = (part for part in (chosen & self.sure, chosen & ~self.sure) if part.any())
        return max((share_used(self.ratios[part], self.distinct(part)) for part in parts), default=0.0)


def log_probabilities(
    model: Model, sequences: Sequence[Sequence[int]], positions: Sequence[Sequence[int]], observers: Sequence[Observer]
) -> list[np.ndarray]:
    """[positions, vocabulary] for each sequence."""

    def observe(observer: Observer, wanted: Sequence[int], call: Call) -> Any:
        return observer(call)[list(wanted)] if call.feeds_head else observer(call)

    with np.errstate(all="ignore"):  # a dtype may overflow
        each = model.logits_of_each(
            sequences, [partial(observe, *pair) for pair in zip(observers, positions, strict=True)]
        )
        for row in (row for logits in each for row in logits):
            row -= row.max()
            row -= np.log(np.exp(row).sum())
    return each


def signed_errors(scores: Scores, right: np.ndarray) -> np.ndarray:
    return reported_errors(np.array(list(scores.values())), right[list(scores)], len(right))


def measure(model: Model, readings: Sequence[Reading], formats: Formats, seed: int) -> Measurement:
    entries = [(index, position) for index, each in enumerate(readings) for position in each.scores]
    sequences, homes = _homes([readings[index].tokens[: position + 1] for index, position in entries])
    places = [(home, position) for home, (_, position) in zip(homes, entries, strict=True)]
    rows = {place: row for row, place in enumerate(sorted(set(places)))}
    row = np.array([rows[place] for place in places])
    following = {
        each: readings[index].tokens[position + 1] for each, (index, position) in zip(row, entries, strict=True)
    }
    positions = [[position for home, position in rows if home == index] for index in range(len(sequences))]
    choosers = [Chooser(Transcript("", list(each), np.empty(0), len(each))) for each in sequences]
    random = np.random.default_rng(seed)

    def run(method: Callable[..., Any], *arguments: Any) -> list[np.ndarray]:
        observers = [partial(method, chooser, *arguments) for chooser in choosers]
        return [each for block in log_probabilities(model, sequences, positions, observers) for each in block]

    def emulated_errors(method: Callable[..., Any]) -> np.ndarray:
        rounding = partial(foreign_call, formats=formats, random=random)
        runs = (enumerate(run(method, index, rounding)) for index in range(RUNS))
        return np.array([[emulated_error(values, exact[at], following[at]) for at, values in each] for each in runs])

    exact = run(Chooser.exact)
    envelopes = envelope(emulated_errors(Chooser.emulated))[row]
    errors, worst = np.empty(len(entries)), []
    for entry, (index, position) in enumerate(entries):
        scores, right = readings[index].scores[position], exact[row[entry]]
        signed = signed_errors(scores, right)
        token = list(scores)[int(np.abs(signed).argmax())]
        errors[entry] = rms(signed)
        worst.append((token, scores[token], float(right[token])))
    with np.errstate(all="ignore"):
        for chooser in choosers:
            chooser.settle(formats, random)
    sure = np.array([position < choosers[home].sure for home, position in places])
    reading, position = np.array(entries).T
    unrelated = float(np.median([each.std() for each in exact]))
    measured = Measurement(readings, reading, position, row, errors, errors.copy(), envelopes, sure, worst, unrelated)
    if not sure.all():
        changed = emulated_errors(Chooser.changed)
        for probe in PROBES:
            if (tied := measured.of(probe) & ~sure).any():
                measured.counted[tied], wider = after_a_tie(errors[tied], changed[:, row[tied]])
                envelopes[tied] = np.maximum(envelopes[tied], wider)
    return measured


def _homes(prefixes: list[tuple[int, ...]]) -> tuple[list[tuple[int, ...]], list[int]]:
    """The fewest sequences that start with every prefix, and for each prefix the index of one."""
    sequences: list[tuple[int, ...]] = []
    homes = {}
    for prefix in sorted(set(prefixes), key=lambda each: (-len(each), each)):
        found = next((index for index, each in enumerate(sequences) if each[: len(prefix)] == prefix), len(sequences))
        sequences[found:] = sequences[found:] or [prefix]
        homes[prefix] = found
    return sequences, [homes[prefix] for prefix in prefixes]
