"""A measurement in words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trueup.budgets.foreign import false_alarms
from trueup.budgets.model import Formats, margin, rms
from trueup.endpoints.measuring import Measurement, log_probabilities, measure, signed_errors
from trueup.endpoints.probes import PREFILL, PROBES, Reading
from trueup.results import Finding, Record
from trueup.verifying.foreign import Alteration, likely_mistake
from trueup_reference import Call, Model

_LONGEST_SAMPLE = 256  # tokens; each mistake costs a run of the reference on them
_FAR_BELOW = 50


@dataclass(frozen=True)
class Verdict:
    measured: Measurement
    formats: Formats

    def used(self, probe: str) -> float:
        """By its worst position, its worst request, or all of it together."""
        measured, chosen = self.measured, self.measured.of(probe)
        requests = (
            measured.used(measured.sure & (measured.reading == index)) for index in np.unique(measured.reading[chosen])
        )
        return max(measured.used(chosen), *requests, 0.0)

    def records(self) -> list[Record]:
        return list(map(self._record, PROBES))

    def _record(self, probe: str) -> Record:
        """A probe that could not have failed does not pass."""
        measured, chosen = self.measured, self.measured.of(probe)
        if not chosen.any():
            return Record(probe, "declined", note=f"the server gave nothing to judge in the {probe} probe")
        used, size = self.used(probe), int(measured.position[chosen].max()) + 1
        larger = max(chosen & measured.sure, chosen & ~measured.sure, key=np.count_nonzero)
        if used <= 1 and self._visible(larger) > measured.unrelated:
            return Record(probe, "declined", note=f"{probe}: rounding here explains even unrelated answers")
        return Record(probe, "pass" if used <= 1 else "fail", used, size=size)

    def sensitivity(self) -> list[str]:
        measured, notes = self.measured, []
        sure, errors, envelopes = measured.sure, measured.errors, measured.envelopes
        if sure.any():
            parts = {probe: sure & measured.of(probe) for probe in PROBES}
            each = ", ".join(f"{probe} {self._visible(part):.2g}" for probe, part in parts.items() if part.any())
            notes.append(
                f"in {self.formats}, {sure.sum():,} positions are off by {rms(errors[sure]):.2g} rms in their"
                " log-probabilities. It would see a fault that moves one typical position by"
                f" {margin(1) * np.median(envelopes[sure]):.2g}, or a whole probe by: {each}"
            )
            if self.formats.dtype != "fp32" and rms(errors[sure]) < rms(envelopes[sure]) / _FAR_BELOW:
                notes.append(
                    "that is far less than such rounding gives; if it computes in fp32, --dtype fp32 is sharper"
                )
        if not sure.all():
            tied = [self._visible(part) for probe in PROBES if (part := ~sure & measured.of(probe)).any()]
            notes.append(
                f"{np.sum(~sure):,} of {len(sure):,} positions are at or after a near-tie among experts or keys, whose"
                f" outcome a server does not show. There it would see only a fault that moves most of a probe's"
                f" positions, by {min(tied):.2g} to {max(tied):.2g}"
            )
        chance = false_alarms(len(errors), len(measured.readings) + 2 * len(PROBES))
        return [
            *notes,
            f"with Gaussian rounding errors, an honest server fails less than once in {_round_down(1 / chance):,} runs",
        ]

    def finding(self, diagnose: Callable[[Reading], str | None]) -> Finding | None:
        """Of the first probe that fails."""
        measured, failed = self.measured, [probe for probe in PROBES if self.used(probe) > 1]
        if not failed:
            return None
        probe, chosen = failed[0], measured.of(failed[0])
        wrong = np.flatnonzero(
            chosen & (measured.ratios > margin(1)) & (measured.errors > margin(1) * measured.envelopes)
        )
        if wrong.size:
            entry = int(wrong[measured.position[wrong].argmin()])
            token, reported, right = measured.worst[entry]
            size = f"off by {measured.errors[entry]:.2g} rms" if np.isfinite(measured.errors[entry]) else "not finite"
            symptom = (
                f"the error starts at {self._place(entry)}. The log-probabilities are {size}, where rounding explains"
                f" {margin(1) * measured.envelopes[entry]:.2g}: token {token} gets {reported:.6g}, not {right:.6g}."
                f" {wrong.size:,} of the probe's {chosen.sum():,} positions are wrong"
            )
        else:
            chosen = self._worst_part(chosen)
            entry = self._onset(chosen)
            symptom = (
                f"no single position stands out, but from about {self._place(entry)} the log-probabilities are off by"
                f" {rms(measured.counted[chosen]):.2g} rms, where honest rounding gives"
                f" {rms(measured.envelopes[chosen]):.2g}"
            )
        cause = diagnose(self._sample(entry)) if probe == PREFILL else None
        summary = f"{probe}: {symptom}. {self._meaning(probe)}." + f" Likely cause: {cause}." * bool(cause)
        return Finding(summary, case=probe, detail=f"Also wrong: {', '.join(failed[1:])}" if failed[1:] else "")

    def wrong_choice(self, ordinary: np.ndarray) -> Finding | None:
        """Right log-probabilities say nothing of the sampler. A special token may be banned, for `ignore_eos`."""
        measured = self.measured
        for entry, (index, position) in enumerate(zip(measured.reading, measured.position, strict=True)):
            reading = measured.readings[index]
            scores, chosen = reading.scores[position], reading.tokens[position + 1]
            best = max(scores, key=scores.__getitem__)
            beyond_rounding = scores[best] - scores[chosen] > margin(1) * measured.envelopes[entry]
            if position + 1 >= reading.prompt_length and beyond_rounding and best in ordinary:
                return Finding(
                    f"greedy choice: at temperature 0 the server chose token {chosen} ({scores[chosen]:.6g}) over its"
                    f" own likeliest, {best} ({scores[best]:.6g}), after {self._place(entry)}, in the {reading.probe}"
                    " probe. Look at the sampler, and at any penalty or bias that the server applies by default.",
                    case="greedy choice",
                )
        return None

    def _meaning(self, probe: str) -> str:
        """A small fault everywhere may fail only the sharpest probe."""
        earlier = list(PROBES)[: list(PROBES).index(probe)]
        if near := [each for each in earlier if self.used(each) > self.used(probe) / 2]:
            return f"The {near[0]} probe comes near its budget too, so the fault may be in every path"
        return PROBES[probe]

    def _visible(self, chosen: np.ndarray) -> float:
        return margin(self.measured.distinct(chosen)) * float(np.mean(self.measured.envelopes[chosen] ** -2.0) ** -0.5)

    def _place(self, entry: int) -> str:
        reading = self.measured.readings[self.measured.reading[entry]]
        cached = f", of which {reading.cached} came from the cache" if reading.cached else ""
        return reading.place(int(self.measured.position[entry])) + cached

    def _worst_part(self, chosen: np.ndarray) -> np.ndarray:
        measured = self.measured
        requests = [measured.sure & (measured.reading == index) for index in np.unique(measured.reading[chosen])]
        return max([chosen & measured.sure, chosen & ~measured.sure, *requests], key=measured.used)

    def _onset(self, chosen: np.ndarray) -> int:
        """Where the running excess of the errors over their envelopes is lowest."""
        entries = np.flatnonzero(chosen)[np.argsort(self.measured.position[chosen], kind="stable")]
        excess = np.cumsum(self.measured.ratios[entries] ** 2 - 1)
        return int(entries[np.argmin([0, *excess[:-1]])])

    def _sample(self, entry: int) -> Reading:
        """The probe's answers on that entry's sequence, up to a little after it."""
        measured = self.measured
        own = measured.readings[measured.reading[entry]]
        alike = [each for each in measured.readings if each.probe == own.probe and _agree(each, own)]
        longest, end = max(alike, key=lambda each: each.prompt_length), int(measured.position[entry]) + 32
        alike = [each for each in alike if _agree(each, longest)]
        return replace(longest, scores={at: scores for each in alike for at, scores in each.scores.items() if at < end})


def _agree(first: Reading, second: Reading) -> bool:
    shared = min(first.prompt_length, second.prompt_length)
    return first.tokens[:shared] == second.tokens[:shared]


def _round_down(number: float) -> int:
    unit = 10 ** int(np.log10(number))
    return int(number // unit * unit)


@dataclass(frozen=True)
class Diagnosis:
    """Why a server is wrong on a cold prompt. A named cause makes the reference give nearly the server's answers."""

    model_in: Callable[[str], Model]  # with its weights rounded to a dtype
    formats: Formats
    bos: int | None
    served: str  # the server's name for its model

    def __call__(self, sample: Reading) -> str | None:
        positions = sorted(sample.scores)
        tokens, model = sample.tokens[: positions[-1] + 1], self.model_in(self.formats.dtype)
        if len(tokens) > _LONGEST_SAMPLE:
            return None

        def errors(right: np.ndarray) -> np.ndarray:
            return np.concatenate(
                [signed_errors(sample.scores[at], row) for at, row in zip(positions, right, strict=True)]
            )

        def errors_under(alterations: Sequence[Alteration]) -> list[np.ndarray]:
            observers = [_computing(each) for each in alterations]
            return list(
                map(
                    errors, log_probabilities(model, [tokens] * len(observers), [positions] * len(observers), observers)
                )
            )

        sequences, shifted = [tokens, (self.bos or 0, *tokens)], [at + 1 for at in positions]
        right, after_bos = log_probabilities(model, sequences, [positions, shifted], [Call.compute] * 2)
        size = rms(errors(right))
        if not np.isfinite(size):
            return None
        if self.bos is not None and rms(errors(after_bos)) < size / 4:
            return f"it puts a BOS (token {self.bos}) before prompts that are given as token ids"
        if mistake := likely_mistake(errors_under):
            return mistake
        if size > right.std(axis=1).mean():  # its likeliest tokens are no better than any
            return f"other weights or a gross fault, as its answers are unrelated; it calls its model {self.served}"
        for coarser in self._coarser():
            if Verdict(measure(self.model_in(coarser.dtype), [sample], coarser, 0), coarser).used(sample.probe) <= 1:
                return f"the error fits {coarser}; if the server rounds anything to that, say --dtype {coarser.dtype}"
        return None

    def _coarser(self) -> list[Formats]:
        ladder = ["fp32", "fp16", "bf16"]
        return [
            replace(self.formats, dtype=each, kv_dtype=each) for each in ladder[ladder.index(self.formats.dtype) + 1 :]
        ]


def _computing(alteration: Alteration) -> Callable[[Call], Any]:
    return lambda call: alteration(call).compute()
