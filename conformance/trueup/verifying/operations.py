"""Check (b): each operation on the engine's own inputs, under its own budget.

The reference runs with its own wiring, weights and settings, but goes on from the engine's result after each
operation. Errors therefore do not compound, and an operation that was fed the wrong tensor is wrong too.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from trueup.budgets.core import LIMIT, Expected
from trueup.budgets.model import Formats
from trueup.results import Finding, Record
from trueup.verifying.causes import likely_cause
from trueup.verifying.kinds import Evidence, expected_call, kind_of
from trueup.verifying.places import Place, Places
from trueup.verifying.ranks import Partials, Servers, blamed_ranks, name_ranks
from trueup.verifying.recording import Found, Recording
from trueup.verifying.workload import Transcript
from trueup_engine.spec import ModelSpec
from trueup_reference import Call, Model

Conflict = tuple[int, int, int] | None


def _label(place: Place) -> str:
    return place[1] if place[0] is None else f"layer {place[0]}, {place[1]}"


@dataclass
class _Tally:
    order: int
    used: float = 0.0
    values: int = 0
    wrong: int = 0
    requests: set[str] = field(default_factory=set)  # with a wrong value
    ranks: set[int] = field(default_factory=set)  # likewise, if there are several
    differing_input: Conflict = None
    servers: Servers = field(default_factory=Servers)
    in_decode: set[bool] = field(default_factory=set)  # of the wrong rows


class Inspection:
    @np.errstate(all="ignore")  # the engine's values may be anything
    def __init__(
        self,
        model: Model,
        spec: ModelSpec,
        recording: Recording,
        transcripts: Mapping[int, Transcript],
        formats: Formats,
    ) -> None:
        self._model, self._recording, self._transcripts, self._formats = model, recording, transcripts, formats
        self._places = Places(model, spec)
        self._partials = Partials()
        self._tallies: dict[Place, _Tally] = {}  # in the order of execution
        self._columns: Counter[tuple[int, Place]] = Counter()  # of a fused result, those judged so far
        self._first: tuple[tuple[int, int], Place, Evidence, Conflict] | None = None  # its rank comes first
        observers = [partial(self._observe, request) for request in transcripts]
        sent = transcripts.values()
        model.logits_of_each([each.tokens for each in sent], observers, [each.images for each in sent])

    def records(self) -> list[Record]:
        return [
            Record(f"(b) {_label(place)}", "fail" if tally.wrong else "pass", tally.used)
            for place, tally in self._tallies.items()
        ]

    def by_layer(self) -> list[float]:
        shares = [0.0] * len(self._model.decoder.layers)
        for (layer, _), tally in self._tallies.items():
            if layer is not None:
                shares[layer] = max(shares[layer], tally.used)
        return shares

    def sensitivity(self) -> str:
        place, tally = max(self._tallies.items(), key=lambda item: item[1].used)
        return (
            f"(b) in {self._formats}, {len(self._tallies):,} operations were each held to their own error budget."
            f" The most used is {tally.used:,.0%}, at {_label(place)}"
        )

    @np.errstate(all="ignore")
    def findings(self) -> list[Finding]:
        if self._first is None:
            return []
        _, place, evidence, conflict = self._first
        tally = self._tallies[place]
        sentences = [likely_cause(evidence, self._model, self._formats) or "the result is outside its error budget"]
        ranks, reasons = tally.servers.blame(tally.ranks)
        if differing := tally.differing_input:
            sentences = [f"{name_ranks(differing[1:])} must be given the same input, and are not"]
        if evidence.actual is not None:
            sentences += [_worst_value(evidence, evidence.actual), self._extent(tally), *reasons]
        if conflict and evidence.actual is not None and evidence.expected.used(evidence.actual).max() <= 1:
            where = evidence.transcript.place(len(evidence.transcript.tokens) - len(evidence.actual) + conflict[0])
            sentences = [
                f"the ranks disagree: at {where}, {name_ranks(conflict[1:])} must hold the same bits, and do not"
            ]
        others = [_label(other) for other, each in self._tallies.items() if each.wrong and other != place]
        summary = f"{_label(place)}{f', on {name_ranks(ranks)}' if ranks else ''}: {'. '.join(sentences)}."
        detail = f"Also wrong on their own inputs: {'; '.join(others[:12])}" if others else ""
        detail += f"; and {len(others) - 12} more" if len(others) > 12 else ""
        return [Finding(summary, case=f"(b) {_label(place)}", detail=detail)]

    def _extent(self, tally: _Tally) -> str:
        extent = f"{tally.wrong:,} of its {tally.values:,} values are wrong"
        if len(tally.requests) <= 2:
            extent += f", only in {' and '.join(sorted(tally.requests))}"
        if len(tally.in_decode) == 1:
            extent += ", only in decoding steps" if True in tally.in_decode else ", only in steps with a prompt"
        return extent

    def _observe(self, request: int, call: Call) -> Any:
        if call.kind == "add" and self._recording.ranks > 1:
            call = replace(call, inputs={**call.inputs, "x": self._judge_reduction(request, call)})
        kind, place = kind_of(call), self._places.of(call)
        source = self._places.of_sum(call) if call.kind == "add" else place
        transcript, read = self._transcripts[request], partial(self._recording.read, request, *source)
        self._judge_cache_write(request, call)
        results = []
        for index, (name, expected) in enumerate(zip(kind.outputs, expected_call(call, self._formats), strict=True)):
            shape, find = expected.value.shape, partial(self._recording.find, request, *source)
            found = find(f"outputs.{name}", shape, self._fused_columns(request, place, call, expected))
            if found is None and call.kind == "add":  # the norm was given nothing to add, and passed its input on
                found = find("inputs.x", shape)
            if found and len(found.terms) > 1:
                expected = self._partials.expected(call, found, self._formats) or expected
                self._partials.note(found)
            actual = found.values if found else None
            self._judge(request, place, Evidence(call, transcript, index, name, expected, actual, read), found)
            # Where the engine left an operation out, its input is what went on.
            skipped = list(call.inputs.values())[index:] if call.kind in ("rmsnorm", "rope", "scale", "gate") else []
            results.append([*skipped, expected.value][0] if actual is None else actual)
        if call.feeds_head:
            return results[0][transcript.scored_from :]
        return results[0] if len(results) == 1 else tuple(results)

    def _judge_reduction(self, request: int, add: Call) -> np.ndarray:
        """The branch's result, as the ranks have summed it."""
        x, place = add.inputs["x"], (add.layer, add.name.replace("_residual", "_reduce"))
        call = Call(*place, "reduce", {}, {}, {"terms": self._partials.terms(x)})
        self._partials.forget()
        [expected], found = (
            expected_call(call, self._formats),
            self._recording.find(request, *place, "outputs.out", x.shape),
        )
        read = partial(self._recording.read, request, *place)
        evidence = Evidence(call, self._transcripts[request], 0, "out", expected, found.values if found else None, read)
        self._judge(request, place, evidence, found)
        return found.values if found else x

    def _fused_columns(self, request: int, place: Place, call: Call, expected: Expected) -> slice | None:
        if call.kind != "linear":
            return None
        start = self._columns[request, place]
        self._columns[request, place] += expected.value.shape[1]
        return slice(start, self._columns[request, place])

    def _judge_cache_write(self, request: int, call: Call) -> None:
        """The reference has no cache, so this operation has no call of its own."""
        place = call.layer, "cache_write"
        read = partial(self._recording.read, request, *place)
        for index, (name, expected) in enumerate(kind_of(call).stored(call, self._formats).items()):
            given = {name: call.inputs[name]} if name in call.inputs else {}
            write = Call(call.layer, "cache_write", "cache_write", given, {}, {})
            found = self._recording.find(request, *place, f"outputs.{name}", expected.value.shape)
            evidence = Evidence(
                write, self._transcripts[request], index, name, expected, found.values if found else None, read
            )
            self._judge(request, place, evidence, found)

    def _judge(self, request: int, place: Place, evidence: Evidence, found: Found | None) -> None:
        if found and found.other and _fits(evidence.expected, found) and not _fits(evidence.expected, found.other):
            evidence, found = replace(evidence, actual=found.other.values), found.other
        tally = self._tallies.setdefault(place, _Tally(len(self._tallies)))
        expected, actual = evidence.expected, evidence.actual
        used = np.full(expected.value.shape, np.inf) if actual is None else expected.used(actual)
        if found and found.conflict and used.max() <= 1:
            used[found.conflict[0]] = np.inf
        largest = float(used.max())
        tally.used, tally.values = max(tally.used, largest), tally.values + used.size
        if largest <= 1:
            return
        wrong = (used > 1).reshape(len(used), -1)
        tally.wrong += int(wrong.sum())
        if found and self._recording.ranks > 1:
            tally.ranks |= blamed_ranks(evidence, found, used > 1, self._partials, self._formats)
            tally.servers.note(evidence, found, np.unique(wrong.nonzero()[0]))
            if (
                evidence.call.kind == "linear" and not tally.differing_input
            ):  # each rank holds all of x, or its own part
                given = self._recording.find(request, *place, "inputs.x", evidence.call.inputs["x"].shape)
                tally.differing_input = given.conflict if given else None
        tally.requests.add(evidence.transcript.name)
        tally.in_decode.update(self._recording.decoded(request)[-len(wrong) :][wrong.any(axis=1)].tolist())
        rank = tally.order, -int(wrong.sum())
        if self._first is None or rank < self._first[0]:
            self._first = rank, place, evidence, found.conflict if found else None


def _fits(expected: Expected, found: Found) -> bool:
    return bool(expected.used(found.values).max() <= 1)


def _worst_value(evidence: Evidence, actual: np.ndarray) -> str:
    """Within the first wrong row."""
    call, expected, transcript = evidence.call, evidence.expected, evidence.transcript
    used = expected.used(actual)
    row = int((used > 1).reshape(len(used), -1).any(axis=1).argmax())
    place = transcript.place(len(transcript.tokens) - len(used) + row)
    if call.kind != "cache_write" and kind_of(call).discrete:
        got, right = (set(map(int, each[row])) for each in (actual, expected.value))
        extra, lost = (", ".join(map(str, sorted(ids)[:8])) or "nothing" for ids in (got - right, right - got))
        return f"At {place}, it chooses {extra} in place of {lost}"
    *heads, channel = map(int, np.unravel_index(used[row].argmax(), used[row].shape))
    at = (row, *heads, channel)
    element = "".join(f"head {head}, " for head in heads) + f"channel {channel + (call.columns or slice(0, 0)).start}"
    tensor = (
        call.name if call.weights or call.kind == "add" else "the output" if evidence.name == "out" else evidence.name
    )
    allowed = LIMIT * expected.spread[at]
    rounding = f"rounding explains {allowed:.2g}" if allowed > 1e-25 else "it must be exact"
    return (
        f"At {place}, {element} of {tensor} is {actual[at]:.5g},"
        f" not {expected.value[at]:.5g}: off by {abs(actual[at] - expected.value[at]):.2g}, where {rounding}"
    )
