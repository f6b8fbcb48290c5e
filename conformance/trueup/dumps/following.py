"""The reference, made to go on from each of a dump's tensors. budgets/foreign.py has the rules."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from trueup.budgets.foreign import tensor_envelope
from trueup.budgets.model import RUNS, Formats, share_used
from trueup.dumps.matching import Match, Matcher
from trueup.dumps.passes import Dump
from trueup.verifying.choosing import Chooser, differ
from trueup.verifying.foreign import Alteration, foreign_call
from trueup.verifying.kinds import kind_of
from trueup.verifying.workload import Transcript
from trueup_reference import Call, Model, Observer

Visit = Callable[[Call, Match, np.ndarray], None]  # the reference's values, in the shape of the dump's


@dataclass
class Checked:
    """One dumped tensor. Arrays have an entry for each of its rows, which are the last tokens."""

    name: str
    layer: int | None
    calls: list[Call]  # since the tensor before, without their arguments
    excused: np.ndarray  # bool: a near-tie of unknown outcome reaches it
    squares: (
        np.ndarray
    )  # [2 + RUNS, rows], summed over the channels: the right values, the errors, and the emulated ones
    worst: list[
        tuple[float, int, float, float]
    ]  # the largest error, its channel, and the dumped and right values there
    dtype: str

    @property
    def operations(self) -> list[str]:
        return list(dict.fromkeys(call.name for call in self.calls))

    @property
    def layers(self) -> list[int]:
        """Those in which its error may have been made."""
        return sorted({layer for layer in (self.layer, *(call.layer for call in self.calls)) if layer is not None})

    @property
    def errors(self) -> np.ndarray:
        return self._relative()[0]

    @property
    def envelopes(self) -> np.ndarray:
        return tensor_envelope(self._relative()[1:], self.dtype)

    @property
    def used(self) -> float | None:
        """None if every row is excused. Nothing excuses a value that is not finite."""
        with np.errstate(all="ignore"):
            ratios = np.where(np.isfinite(self.envelopes), self.errors / self.envelopes, np.inf)
        judged = ~self.excused | ~np.isfinite(self.errors)
        return share_used(ratios[judged]) if judged.any() else None

    def _relative(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            relative = np.sqrt(self.squares[1:] / np.maximum(self.squares[0], np.finfo(np.float32).tiny))
        return np.where(np.isnan(relative), np.inf, relative)


@dataclass(frozen=True)
class WrongChoice:
    name: str
    layer: int | None
    words: list[str]


class _Arrived(Exception):
    """The rest of the model is not needed."""


class Follower:
    def __init__(self, model: Model, dump: Dump, formats: Formats, seed: int) -> None:
        self.model, self.dump, self.formats = model, dump, formats
        self.misshapen: set[str] = set()
        self.followed: set[str] = set()  # the choices that fit their operation
        self._matcher, self._random = Matcher(model, dump), np.random.default_rng(seed)
        self._checked: dict[str, Checked] = {}
        self._exact: dict[str, np.ndarray] = {}  # until the emulated runs have come by
        self._choosers: dict[tuple[int | None, str], Chooser] = {}
        self._steps: list[tuple[Call, str | None]] = []  # choices, and tensors by name
        self._calls: list[Call] = []
        self._tied: dict[tuple[int | None, str], np.ndarray] = {}
        self._wrong: dict[tuple[int | None, str], list[str]] = {}

    @np.errstate(all="ignore")  # a dump may hold anything
    def run(self) -> list[Checked | WrongChoice]:
        """In the order of execution. All runs go through a part of a layer before any goes on, the exact one first."""
        observers = [partial(self._follow, self._exact_call, self._visit_exact)]
        observers += [
            partial(self._follow, partial(self._emulated_call, run), partial(self._visit_emulated, run))
            for run in range(RUNS)
        ]
        self._through_model(observers)
        return list(self._in_order())

    @np.errstate(all="ignore")
    def errors_under(
        self, checked: Checked, layers: Collection[int | None], alterations: Sequence[Alteration]
    ) -> list[np.ndarray]:
        """In that tensor, with each alteration made in these layers."""
        errors: list[np.ndarray] = []

        def visit(call: Call, match: Match, right: np.ndarray) -> None:
            if match.name == checked.name:
                errors.append((match.values(call.columns) - right)[~checked.excused].ravel())
                if len(errors) == len(alterations):
                    raise _Arrived

        def compute(alteration: Alteration, call: Call) -> Any:
            if kind_of(call).discrete:
                return self._chooser(call).exact(call)
            return (alteration(call) if call.layer in layers else call).compute()

        observers = [partial(self._follow, partial(compute, each), visit) for each in alterations]
        with suppress(_Arrived):
            self._through_model(observers)
        return errors

    def _through_model(self, observers: Sequence[Observer]) -> None:
        sequences = [self.dump.tokens] * len(observers)
        self.model.observe(sequences, [partial(self._head_rows, each) for each in observers])

    def _head_rows(self, observer: Observer, call: Call) -> Any:
        """The head is computed only for the tokens whose logits were dumped."""
        if not call.feeds_head:
            return observer(call)
        logits = self._matcher.result(replace(call, name=self.model.decoder.head, columns=slice(None)))
        return observer(call)[-len(logits.tensor) if logits else -1 :]

    def _follow(self, compute: Observer, visit: Visit, call: Call) -> Any:
        def taken(match: Match | None, own: np.ndarray, width: int) -> np.ndarray:
            if match is None:
                return own
            if match.tensor.shape != (len(own), width) or not match.tensor.is_floating_point():
                self.misshapen.add(match.name)
                return own
            visit(call, match, own.reshape(len(own), -1))
            dumped = match.values(call.columns).reshape(own.shape)
            return np.where(np.isfinite(dumped), dumped, own)  # so that later tensors can still be judged

        if given := self._matcher.input(call):
            x = call.inputs["x"]
            call = replace(call, inputs={**call.inputs, "x": taken(given, x, x[0].size)})
        result = compute(call)
        if match := self._matcher.result(call):
            return taken(match, result, self.model.decoder.vocabulary if call.columns else result[0].size)
        return result

    def _chooser(self, call: Call) -> Chooser:
        tokens, match = self.dump.tokens, self._matcher.choice(call)

        def choices(_: Call, shape: tuple[int, ...]) -> np.ma.MaskedArray:
            if match and match.tensor.shape == shape and not match.tensor.is_floating_point():
                self.followed.add(match.name)
                return np.ma.masked_array(match.tensor.numpy().astype(np.int64), np.zeros(shape, bool))
            return np.ma.masked_all(shape, np.int64)

        return Chooser(Transcript("the dump", tokens, np.empty(0), len(tokens), choices=choices))

    def _exact_call(self, call: Call) -> Any:
        self._calls.append(replace(call, inputs={}, weights={}))
        if not kind_of(call).discrete:
            return call.compute()
        self._choosers[call.layer, call.name] = chooser = self._chooser(call)
        self._steps.append((replace(call, inputs={}, weights={}), None))
        return chooser.exact(call)

    def _emulated_call(self, run: int, call: Call) -> Any:
        rounding = partial(foreign_call, formats=self.formats, random=self._random)
        if not (chooser := self._choosers.get(key := (call.layer, call.name))):
            return rounding(call)
        taken = chooser.emulated(run, rounding, call)
        if run == RUNS - 1:
            chooser.settle(self.formats, self._random)
            self._tied[key] = np.any(
                [differ(chooser.changed(each, rounding, call), taken) for each in range(2)], axis=0
            )
            self._wrong[key] = self._choosers.pop(key).wrong
        return taken

    def _visit_exact(self, call: Call, match: Match, right: np.ndarray) -> None:
        if match.name not in self._checked:
            rows = len(right)
            blank = np.zeros(rows, bool), np.zeros((2 + RUNS, rows)), [(-1.0, 0, 0.0, 0.0)] * rows
            self._checked[match.name] = Checked(match.name, call.layer, self._calls, *blank, self.formats.dtype)
            self._steps.append((replace(call, inputs={}, weights={}), match.name))
        self._calls = []
        checked, dumped = self._checked[match.name], match.values(call.columns)
        self._exact[match.name], errors = right, np.nan_to_num(np.abs(dumped - right), nan=np.inf, posinf=np.inf)
        checked.squares[:2] += np.square([right, errors]).sum(-1)
        first = call.columns.start if call.columns else 0
        for row, channel in enumerate(errors.argmax(1)):
            found = errors[row, channel], first + int(channel), dumped[row, channel], right[row, channel]
            checked.worst[row] = max(checked.worst[row], found, key=lambda each: each[0])

    def _visit_emulated(self, run: int, call: Call, match: Match, values: np.ndarray) -> None:
        right = self._exact.pop(match.name) if run == RUNS - 1 else self._exact[match.name]
        self._checked[match.name].squares[2 + run] += np.square(values - right).sum(-1)

    def _in_order(self) -> Iterator[Checked | WrongChoice]:
        """Until the residual stream is dumped, a near-tie reaches its token, and in further layers later ones."""
        reached, since = np.zeros(len(self.dump.tokens), bool), None
        for call, name in self._steps:
            if call.layer != since and (call.layer is not None or since != len(self.model.decoder.layers) - 1):
                reached = np.logical_or.accumulate(reached)
            if name is None:
                if not reached.any() and (words := self._wrong[call.layer, call.name]):
                    yield WrongChoice(f"layer {call.layer}, {call.name}", call.layer, words)
                reached, since = reached | self._tied[call.layer, call.name], call.layer
                continue
            checked = self._checked[name]
            checked.excused = reached[-len(checked.excused) :]
            yield checked
            if call.kind == "add" and (match := self._matcher.result(call)) and match.name == name:
                reached = np.zeros_like(reached)
