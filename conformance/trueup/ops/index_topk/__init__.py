"""The keys that a sparse attention's indexer chooses. docs/reference/operations.md has the contract."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.index_topk import Choice, Scored, mistaken_scores, scores_and_spreads
from trueup.contract import Outputs
from trueup.draws import Draws
from trueup.ops._cases import Sketch, operation
from trueup.ops._problems import ArrayProblem, stored
from trueup.ops._sparse import JUNK_WORDS, Layout, SparseCase
from trueup.precision import Precision

TREE = 5  # new keys


@dataclass(frozen=True, kw_only=True)
class IndexCase(SparseCase):
    op: ClassVar = "index_topk"
    SIZES: ClassVar = (*SparseCase.SIZES, "d")
    WORDS: ClassVar = {
        "values": {
            "gaussian": "",
            "ends": "a request's first and last keys score highest",
            "negative": "no score above 0",
            "ties": "many equal scores",
            "huge": "scores beyond the range of float16",
        },
        "tree": {False: "", True: "a tree of new keys"},
        "junk": JUNK_WORDS,
        "strided": {False: "", True: "q and weights sliced from wider tensors"},
    }
    PARAMETERS: ClassVar = {"tree": "tree_mask"}

    d: int = 32
    values: str = "gaussian"
    tree: bool = False
    strided: bool = False

    def work(self) -> tuple[int, ...]:
        return self.keys, self.tokens, max(1, self.tokens) * self.keys * self.heads * self.d

    def elements(self) -> int:
        inputs = (self.tokens * self.heads + self.keys + self.requests * self.page_size) * self.d
        return inputs + self.tokens * (self.top_k + self.keys * self.heads // 8)


class IndexProblem(ArrayProblem):
    AXES: ClassVar = {"ids": ("token", "place")}
    STRIDED: ClassVar = ("q", "weights")

    def make(self, case: IndexCase, draws: Draws) -> dict[str, Any]:
        layout = Layout.of(case, draws)
        q, weights = draws.normal(case.tokens, case.heads, case.d), draws.normal(case.tokens, case.heads)
        k, common = draws.normal(layout.pages * case.page_size, case.d), draws.signs(case.d)
        match case.values:
            case "ends":  # so a key that is lost or added at either end changes the choice
                q, weights = q + common, np.abs(weights)
                for slots in layout.slots:
                    last = slots[-case.tokens - 1 :]
                    k[last] += 2 * common * 1.25 ** np.arange(-len(last), 0).clip(-16)[:, None]
                    k[slots[0]] += 4 * common
            case "negative":
                weights = -np.abs(weights)
            case "ties":
                k = k[draws.integers(min(3, len(k)), len(k))]
            case "huge":
                q, k, weights = 64 * q, 64 * k, 64 * weights
        lengths, mask = layout.lengths, None
        if case.tree:
            lengths = (lengths - TREE).clip(0)
            mask = (draws.uniform(case.tokens, TREE) < 0.6) & (np.arange(TREE) < (layout.lengths - lengths)[:, None])
        return {
            "q": stored(q, case.dtype),
            "weights": stored(weights, case.dtype),
            "k_cache": stored(layout.cache(case, k, np.concatenate(layout.slots)), case.dtype),
            "page_table": layout.page_table,
            "requests": layout.requests,
            "lengths": lengths,
            "top_k": case.top_k,
            "tree_mask": mask,
        }

    def _choice(self, inputs: Mapping[str, Any], precision: Precision) -> Choice:
        q, weights, cache = (np.nan_to_num(inputs[name].astype(np.float64)) for name in ("q", "weights", "k_cache"))
        seen = _seen(inputs)

        def blocks() -> Iterator[Scored]:
            for request, pages in enumerate(inputs["page_table"]):
                rows, k = np.flatnonzero(inputs["requests"] == request), cache[pages].reshape(-1, q.shape[2])
                yield rows, *scores_and_spreads(q[rows], k, weights[rows], seen[rows], self.dtype, precision)

        return Choice.of(list(blocks()).__iter__, len(q), inputs["top_k"])

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        """For goldens: in rising order, and without bounds where a token has several valid choices."""
        choice = self._choice(inputs, precision)
        free = np.where(choice.only(), 0, np.inf)[:, None]
        return {"ids": Expected(np.sort(choice.value), choice.spread + free, "int32")}

    def used(self, outputs: Outputs, precision: Precision) -> Mapping[str, np.ndarray]:
        """By token."""
        return {"ids": self._choice(self.inputs, precision).used(outputs["ids"]).max(-1)}

    def probes(self) -> list[Sketch]:
        larger = {"tokens": 8, "keys": 90, "top_k": 12, "heads": 4, "requests": 2}
        return [larger | {"values": values} for values in ("gaussian", "ends")]

    def fitting_mistakes(self, outputs: Outputs, names: Collection[str], precision: Precision) -> list[str]:
        given, lengths = self.inputs, self.inputs["lengths"]
        mistakes = [
            ("a token does not see its own key, the last", {"lengths": (lengths - 1).clip(0)}),
            ("a token sees one key too many", {"lengths": lengths + 1}),
            ("every token reads the first request's pages", {"requests": 0 * given["requests"]}),
            *mistaken_scores(given["q"].astype(np.float64), given["weights"].astype(np.float64)),
        ]
        if given["tree_mask"] is not None:
            mistakes.insert(0, ("tree_mask is ignored", {"tree_mask": None}))
        choices = ((words, self._choice(given | changes, precision)) for words, changes in mistakes)
        return [words for words, choice in choices if (choice.used(outputs["ids"]) <= 1).all()]

    def symptom(self, outputs: Outputs, wrong: dict[str, np.ndarray], precision: Precision) -> str | None:
        token, choice = int(wrong["ids"].argmax()), self._choice(self.inputs, precision)
        ids, seen = outputs["ids"][token].astype(np.int64), np.flatnonzero(_seen(self.inputs)[token])
        listed, right = ids[ids != -1], choice.value[token][choice.value[token] != -1].astype(np.int64)
        if (unseen := np.setdiff1d(listed, seen)).size:
            return f"token {token} chooses key {unseen[0]}, which is not among the {len(seen)} that it sees"
        if len(distinct := np.unique(listed)) < len(listed):
            return f"token {token} lists a key twice; a place without a key must hold -1"
        if len(distinct) < len(right):
            return f"token {token} gets only {len(distinct)} of its {len(right)} keys"
        worst = ids[choice.used(outputs["ids"])[token].argmax()]
        return f"token {token} chooses key {worst}, and leaves out the better key {right[~np.isin(right, ids)][0]}"


def _seen(inputs: Mapping[str, Any]) -> np.ndarray:
    """Bool [tokens, the keys that a row of the page table holds]."""
    lengths, mask = inputs["lengths"], inputs["tree_mask"]
    seen = np.arange(inputs["page_table"].shape[1] * inputs["k_cache"].shape[1]) < lengths[:, None]
    if mask is not None:
        token, new = np.nonzero(mask)
        seen[token, lengths[token] + new] = True
    return seen


_BATCH = {"tokens": 4, "keys": 45, "top_k": 8, "heads": 4, "requests": 2}

OPERATION = operation(
    IndexCase,
    IndexProblem,
    required=("q", "weights", "k_cache", "page_table", "requests", "lengths", "top_k"),
    optional=("tree_mask",),
    edges={
        "basics": [
            *(_BATCH | {"values": values} for values in IndexCase.WORDS["values"]),
            _BATCH | {"tree": True, "values": "ends"},
            _BATCH | {"strided": True},
            _BATCH | {"junk": "nan"},
        ],
        "sizes": [
            _BATCH | {"keys": 10, "tokens": 12, "values": "negative"},
            {"tokens": 2, "keys": 2500, "top_k": 2048, "heads": 64, "d": 128, "page_size": 64},
            _BATCH | {"top_k": 100, "tree": True},
            *(_BATCH | {"keys": keys, "values": "ends"} for keys in (129, 1025, 4097)),
            _BATCH | {"tokens": 40, "keys": 700, "top_k": 64, "heads": 16},
            _BATCH | {"heads": 21, "d": 80, "page_size": 5},
            _BATCH | {"page_size": 1},
            _BATCH | {"tokens": 0},
            {"keys": 65_600, "top_k": 8, "heads": 2, "d": 8, "values": "ends"},
        ],
    },
    random={
        "tokens": (1, 2, 3, 7, 17),
        "keys": (2, 15, 16, 17, 63, 65, 200, 513, 3000),
        "top_k": (1, 7, 16, 64, 300),
        "heads": (1, 3, 16, 64),
        "d": (32, 128),
        "requests": (1, 2, 5),
        "page_size": (16, 64),
        **{name: tuple(IndexCase.WORDS[name]) for name in ("values", "tree", "strided")},
    },
)
