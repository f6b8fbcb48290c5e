"""One request's discrete choices, through the reference's runs. budgets/choices.py has the rules."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from trueup.budgets.choices import AMPLIFIED, DRAWS, MANY_MISSES, MOST_DRAWS, deviations
from trueup.budgets.model import Formats
from trueup.verifying.kinds import expected_call, kind_of
from trueup.verifying.workload import Transcript
from trueup_reference import Call, Model, Observer

NONE = -1  # fills a row that has fewer candidates than places


def makes_choices(model: Model) -> bool:
    """It reads all the weights, so it is for tiny models."""
    discrete = []

    def observe(call: Call) -> Any:
        discrete.append(kind_of(call).discrete)
        return call.compute()

    model.logits([0], observe)
    return any(discrete)


def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Bool [tokens], for choices [tokens, places] whose order means nothing."""
    return (np.sort(first) != np.sort(second)).any(axis=1)


@dataclass
class _Choice:
    call: Call  # of the exact run
    own: np.ndarray  # the reference's
    taken: np.ndarray  # the engine's where that is known, and else the reference's
    known: np.ndarray  # bool [tokens]
    emulated: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))  # the call's inputs
    others: list[np.ndarray] = field(default_factory=list)  # like `taken`, but with each unknown near-tie changed

    def draws(self, random: np.random.Generator) -> Iterator[np.ndarray]:
        inputs = self.call.inputs
        sizes = {name: AMPLIFIED * deviations(inputs[name], each) for name, each in self.emulated.items()}
        sizes = {name: size for name, size in sizes.items() if size.any()}
        while True:
            yield self.call.compute(**{name: random.normal(inputs[name], size) for name, size in sizes.items()})

    def near_ties(self, random: np.random.Generator) -> np.ndarray:
        """Bool [tokens]: where the engine's choice is unknown, and rounding could have changed it."""
        first, last = self.others = [self.taken.copy(), self.taken.copy()]
        tied = np.zeros_like(self.known)
        for drawn in islice(self.draws(random), 0 if self.known.all() else DRAWS):
            changed = differ(drawn, self.own) & ~self.known
            first[changed & ~tied], last[changed] = drawn[changed & ~tied], drawn[changed]
            tied |= changed
        return tied

    def unexplained(self, rows: int, formats: Formats, random: np.random.Generator) -> np.ndarray:
        """Those of the first `rows` at which no rounding gives the engine's choice."""
        doubted = np.flatnonzero(differ(self.taken, self.own)[:rows])
        if doubted.size:  # an exact tie is broken by no draw
            used = expected_call(self.call, formats)[0].used(self.taken)
            doubted = doubted[(used.reshape(len(used), -1)[doubted] > 1).any(axis=1)]
        taken, own = self.taken[doubted], self.own[doubted]
        added, dropped = ~_among(taken, own), ~_among(own, taken)
        malformed = added.sum(axis=1) != dropped.sum(axis=1)  # a candidate twice, or a place left empty
        malformed |= (taken == NONE).sum(axis=1) != (own == NONE).sum(axis=1)
        draws = self.draws(random)
        for count in range(MOST_DRAWS):
            misses = (added | dropped).any(axis=1).sum()
            if not misses or (count >= DRAWS and misses >= MANY_MISSES):
                break
            drawn = next(draws)
            added &= ~_among(taken, drawn[doubted])
            dropped &= _among(own, drawn[doubted])
        return doubted[malformed | (added | dropped).any(axis=1)]


def _among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each value is in the same row of `others`."""
    offsets = np.arange(len(values))[:, None] << 32
    return np.isin(values.astype(np.int64) + offsets, others.astype(np.int64) + offsets)


class Chooser:
    """Observers for a request. `exact` must run first, then `emulated`, then `settle`, and then `changed`."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._choices: dict[tuple[int | None, str], _Choice] = {}
        self.sure = len(transcript.tokens)  # the positions before the first near-tie whose outcome is unknown
        self.wrong: list[str] = []

    @property
    def counts(self) -> tuple[int, int, int]:
        """The choices, those known from the engine, and those in which it differs from the reference."""
        choices = self._choices.values()
        return (
            sum(each.known.size for each in choices),
            sum(int(each.known.sum()) for each in choices),
            sum(int(differ(each.taken, each.own).sum()) for each in choices),
        )

    def exact(self, call: Call) -> Any:
        own = call.compute()
        if not kind_of(call).discrete:
            return own
        given = np.ma.masked_all(own.shape, own.dtype)
        if self._transcript.choices:
            given = self._transcript.choices(call, own.shape)
        # Junk must be called wrong, and not crash the reference.
        candidates = max(len(own), *(each.shape[-1] for each in call.inputs.values()))
        taken = np.where(given.mask, own, given.data.clip(NONE, candidates - 1))
        self._choices[call.layer, call.name] = _Choice(call, own, taken, ~given.mask.any(axis=1))
        return taken

    def emulated(self, run: int, rounding: Observer, call: Call) -> Any:
        if not (choice := self._choices.get((call.layer, call.name))):
            return rounding(call)
        for name, values in call.inputs.items():
            choice.emulated[name].append(values)
        return choice.taken

    def settle(self, formats: Formats, random: np.random.Generator) -> None:
        for (layer, name), choice in self._choices.items():
            self.sure = int(np.flatnonzero(choice.near_ties(random)).min(initial=self.sure))
            for row in choice.unexplained(self.sure, formats, random):
                taken, own = (set(map(int, each[row])) for each in (choice.taken, choice.own))
                self.wrong.append(
                    f"at {self._transcript.place(row)}, {name} in layer {layer} chooses {sorted(taken - own)[:8]}"
                    f" in place of {sorted(own - taken)[:8]}, and no rounding explains that"
                )

    def changed(self, run: int, rounding: Observer, call: Call) -> Any:
        """Every near-tie goes the other way, and later choices follow from that."""
        if not (choice := self._choices.get((call.layer, call.name))):
            return rounding(call)
        fresh = call.compute()
        follows = differ(fresh, choice.taken) & ~choice.known
        return np.where(follows[:, None], fresh, choice.others[run % len(choice.others)])
