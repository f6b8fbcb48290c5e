"""What check (b) needs besides when there are several ranks: terms of sums, and whom to blame."""

from collections.abc import Iterable

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.model import Formats
from trueup.verifying.kinds import Evidence, expected_call
from trueup.verifying.recording import Found
from trueup_engine.groups import Group
from trueup_reference import Call

_TERM_BY_TERM = ("scale", "gate", "sum")  # linear in their inputs x and y, so each rank can do its own term


class Partials:
    """The results within one branch that are still spread over the ranks. The reference goes on with their sums."""

    def __init__(self) -> None:
        self._found: list[Found] = []

    def note(self, found: Found) -> None:
        self._found.append(found)

    def forget(self) -> None:
        self._found.clear()

    def terms(self, values: np.ndarray, count: int = 1) -> np.ndarray:
        """[terms, ...]. What is not spread counts once, as the first of `count` terms."""
        for found in self._found:
            if found.values is values:
                return found.terms
        return np.stack([values, *[np.zeros_like(values)] * (count - 1)])

    def expected(self, call: Call, found: Found, formats: Formats) -> Expected | None:
        """For the sum of a result's terms, each with a rounding of its own size. Their bounds are hard, and add up."""
        if call.kind not in _TERM_BY_TERM:
            return None
        each = self.by_rank(call, len(found.terms), formats)
        return Expected(np.sum([one.value for one in each], 0), np.sum([one.spread for one in each], 0), each[0].dtype)

    def by_rank(self, call: Call, count: int, formats: Formats) -> list[Expected]:
        """What each rank's term should be. Empty if that is the engine's own affair."""
        if call.kind in _TERM_BY_TERM:
            spread = {name: self.terms(call.inputs[name], count) for name in "xy" if name in call.inputs}
            changes = [{name: terms[rank] for name, terms in spread.items()} for rank in range(count)]
        elif call.kind == "linear":
            x, columns = call.inputs["x"], np.arange(call.inputs["x"].shape[1])
            shares = [Group(rank, count).share(len(columns)) for rank in range(count)]
            changes = [{"x": x * ((share.start <= columns) & (columns < share.stop))} for share in shares]
            changes[1:] = [change | {"bias": None} for change in changes[1:]]
        else:
            return []
        return [expected_call(call, formats, **change)[0] for change in changes]


def blamed_ranks(evidence: Evidence, found: Found, wrong: np.ndarray, partials: Partials, formats: Formats) -> set[int]:
    """Those that hold a `wrong` value, or a wrong term of one."""
    if found.conflict and evidence.expected.used(found.values).max() <= 1:
        return set(found.conflict[1:])
    rows, columns = np.nonzero(wrong.reshape(*wrong.shape[:2], -1).any(-1) if wrong.ndim > 1 else wrong[:, None])
    if len(found.terms) == 1:
        return set((found.first_rank[rows] + found.holders[columns]).tolist())
    each = partials.by_rank(evidence.call, len(found.terms), formats)
    guilty = [index for index, one in enumerate(each) if one.used(found.terms[index]).max() > 1]
    return {
        first + index for first in set(found.first_rank[rows].tolist()) for index in guilty or range(len(found.terms))
    }


class Servers:
    """Under EP a result comes back to the token's rank, though another computed it. What do wrong tokens share?"""

    def __init__(self) -> None:
        self._rows: list[set[tuple[int, int]]] = []  # each one's experts, with the first rank that served them
        self._width = 1

    def note(self, evidence: Evidence, found: Found, wrong_rows: np.ndarray) -> None:
        ids = evidence.call.inputs.get("ids")
        if ids is not None and (servers := evidence.read("inputs.servers", ids.shape)) is not None:
            self._rows += map(set, map(zip, *(each[wrong_rows].astype(int).tolist() for each in (ids, servers))))
            self._width = len(found.terms)

    def blame(self, owners: set[int]) -> tuple[set[int], list[str]]:
        """The ranks to name in place of the tokens' `owners`, and the sentences that say why."""
        if not self._rows:
            return owners, []
        pairs = set.intersection(*self._rows)
        firsts = {first for _, first in pairs} or set.intersection(*({at for _, at in row} for row in self._rows))
        if len(firsts) != 1:
            return owners, ["These ranks hold the wrong tokens, whose experts may lie on others"]
        ranks = set(range(min(firsts), min(firsts) + self._width))
        expert = f"expert {min(pairs)[0]}" if len(pairs) == 1 else "an expert"
        sentence = f"Every wrong token goes to {expert} on {name_ranks(ranks)}"
        return ranks if len(owners) > self._width else owners, [sentence]


def name_ranks(ranks: Iterable[int]) -> str:
    *most, last = map(str, sorted(ranks))
    return f"ranks {', '.join(most)} and {last}" if most else f"rank {last}"
