"""Attention over each token's chosen keys of a latent cache. docs/reference/operations.md has the contract."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.attention import expected_attention
from trueup.budgets.core import FLUSHED, Expected
from trueup.draws import Draws
from trueup.dtypes import FP8
from trueup.ops._cases import Sketch, operation
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.ops._sparse import JUNK_WORDS, Layout, SparseCase, slots_of
from trueup.precision import Precision
from trueup_reference.softmax_attention import Options


@dataclass(frozen=True, kw_only=True)
class ChosenCase(SparseCase):
    op: ClassVar = "sparse_attention"
    SIZES: ClassVar = (*SparseCase.SIZES, "dv", "rope")
    WORDS: ClassVar = {
        "values": {
            "gaussian": "",
            "census": "equal weights, and one loud channel in each value",
            "peaked": "peaked weights",
            "offset": "values of one sign",
            "high": "scores in the hundreds",
            "low": "scores below -100",
        },
        "holes": {False: "", True: "-1 between the chosen keys"},
        "kv_dtype": {None: "", **{name: f"an {name} cache" for name in FP8}},
        "junk": JUNK_WORDS,
        "strided": {False: "", True: "q sliced from a wider tensor"},
    }
    PARAMETERS: ClassVar = {"kv_dtype": "kv_scale"}

    dv: int = 32
    rope: int = 16  # a key's channels past its value
    values: str = "gaussian"
    holes: bool = False
    kv_dtype: str | None = None
    strided: bool = False

    def work(self) -> tuple[int, ...]:
        return self.top_k, self.tokens, max(1, self.tokens) * self.top_k * self.heads * (self.dv + self.rope)

    def elements(self) -> int:
        rows = self.tokens * (self.heads + self.top_k // 8) + self.keys + self.requests * self.page_size
        return rows * (self.dv + self.rope)

    @classmethod
    def in_dtype(cls, sketch: Sketch, dtype: str) -> Sketch | None:
        return sketch | ({"dtype": "bf16", "kv_dtype": dtype} if dtype in FP8 else {"dtype": dtype})


class ChosenProblem(ArrayProblem):
    AXES: ClassVar = {"out": ("token", "head", "channel")}
    STRIDED: ClassVar = ("q",)

    def make(self, case: ChosenCase, draws: Draws) -> dict[str, Any]:
        layout, dk = Layout.of(case, draws), case.dv + case.rope
        chosen, read = np.full((case.tokens, case.top_k), -1, np.int32), [np.empty(0, np.int64)]
        for row, request, length in zip(chosen, layout.requests, layout.lengths, strict=True):
            keys = draws.permutations(length)[: case.top_k - case.holes * (case.top_k // 3)]
            row[draws.permutations(case.top_k)[: len(keys)] if case.holes else slice(len(keys))] = keys
            read.append(layout.slots[request][keys])
        q, rows = draws.normal(case.tokens, case.heads, dk), draws.normal(layout.pages * case.page_size, dk)
        scale = 1.37 * dk**-0.5
        match case.values:
            case "census":
                q, rows = 0 * q, 128 * np.sign(rows) * (draws.integers(case.dv, len(rows), 1) == np.arange(dk))
            case "peaked":
                q *= 4
            case "offset":
                q, rows = q / 4, rows + 3
            case "high" | "low":
                q[..., -1], rows[:, -1] = (8 if case.values == "high" else -8) / scale, 16
        kv_scale = np.array([0.75], np.float32) if case.kv_dtype else None
        return {
            "q": stored(q, case.dtype),
            "kv_cache": stored(layout.cache(case, rows, np.concatenate(read)), case.kv_dtype or case.dtype),
            "page_table": layout.page_table,
            "requests": layout.requests,
            "chosen": chosen,
            "scale": scale,
            "dv": case.dv,
            "kv_scale": kv_scale,
        }

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        """Each token is an attention of its own, under that operation's budget."""
        q, cache, dv, kv_scale = inputs["q"].astype(np.float32), inputs["kv_cache"], inputs["dv"], inputs["kv_scale"]
        options = Options(inputs["scale"], causal=False, k_scale=kv_scale, v_scale=kv_scale)
        out, spread = np.zeros((*q.shape[:2], dv)), np.full((*q.shape[:2], dv), FLUSHED)
        for token, (request, row) in enumerate(zip(inputs["requests"], inputs["chosen"], strict=True)):
            if (slots := slots_of(inputs["page_table"][request], row[row >= 0], cache.shape[1])).size:
                k = cache.reshape(-1, *cache.shape[2:])[slots].astype(np.float32)
                own, _ = expected_attention(
                    q[token, None], k, k[..., :dv], options, self.dtype, self.case.kv_dtype, precision
                )
                out[token], spread[token] = own.value[0], own.spread[0]
        return {"out": Expected(out, spread, self.dtype)}

    def probes(self) -> list[Sketch]:
        top_k = max(24, self.case.top_k)
        larger = {"tokens": 4, "keys": 2 * top_k, "top_k": top_k, "heads": 2, "requests": 2, "values": "gaussian"}
        return [larger, larger | {"holes": True}]

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        given = self.inputs
        chosen, q, table, dv = given["chosen"], given["q"], given["page_table"], given["dv"]
        place, count = np.arange(chosen.shape[1]), (chosen >= 0).sum(-1, keepdims=True)
        yield "-1 is taken for key 0", under(chosen=chosen.clip(0))
        yield "it stops at the first -1", under(chosen=np.where(np.minimum.accumulate(chosen, 1) < 0, -1, chosen))
        yield "it reads a request's first keys, not the chosen ones", under(chosen=np.where(place < count, place, -1))
        for block in (16, 32, 64, 128):
            whole = np.where(place < len(place) // block * block, chosen, -1)
            yield f"the places after the last whole block of {block} are left out", under(chosen=whole)
        yield "every token reads the first request's pages", under(requests=0 * given["requests"])
        in_order = np.broadcast_to(np.arange(table.shape[1]), table.shape)
        yield "the chosen positions are taken for slots, without the page table", under(page_table=in_order)
        yield "the keys' channels past dv are left out of the scores", under(q=q * (np.arange(q.shape[2]) < dv))
        yield "the scale is taken to be 1 / sqrt(dk)", under(scale=q.shape[2] ** -0.5)
        if (kv_scale := given["kv_scale"]) is not None:
            yield "kv_scale is ignored", under(kv_scale=np.ones_like(kv_scale))
            keys_only = under(scale=given["scale"] * float(kv_scale[0]), kv_scale=np.ones_like(kv_scale))
            yield "kv_scale is applied to the keys but not to the values", keys_only


_BATCH = {"tokens": 4, "keys": 45, "top_k": 24, "heads": 4, "requests": 2}
_CENSUS = _BATCH | {"values": "census"}

OPERATION = operation(
    ChosenCase,
    ChosenProblem,
    required=("q", "kv_cache", "page_table", "requests", "chosen", "scale", "dv"),
    optional=("kv_scale",),
    fp8_parameters=("kv_scale",),
    edges={
        "basics": [
            _BATCH | {"holes": True},
            *(_BATCH | {"values": values} for values in ChosenCase.WORDS["values"]),
            _BATCH | {"strided": True},
            _BATCH | {"junk": "nan", "holes": True},
        ],
        "sizes": [
            _CENSUS | {"keys": 400, "top_k": 257, "tokens": 2},
            _BATCH | {"keys": 3, "tokens": 6, "top_k": 300},
            {"keys": 300, "top_k": 200, "heads": 16, "dv": 512, "rope": 64, "page_size": 64, "values": "peaked"},
            {"tokens": 5, "keys": 2100, "top_k": 2048, "heads": 128, "dv": 512, "rope": 64, "page_size": 64},
            _CENSUS | {"keys": 2100, "top_k": 2048, "holes": True},
            _BATCH | {"keys": 2100, "top_k": 2048, "values": "offset"},
            _BATCH | {"tokens": 300, "keys": 200},
            _BATCH | {"heads": 21, "dv": 48, "rope": 8, "page_size": 5},
            _BATCH | {"keys": 66_000, "page_size": 1},
            _BATCH | {"tokens": 0},
        ],
    },
    random={
        "tokens": (1, 2, 3, 7, 17),
        "keys": (2, 15, 17, 65, 200, 513, 3000),
        "top_k": (1, 7, 16, 63, 64, 129, 300, 1025),
        "heads": (1, 3, 16, 40),
        "dv": (32, 128),
        "requests": (1, 2, 5),
        "page_size": (16, 64),
        **{name: tuple(ChosenCase.WORDS[name]) for name in ("values", "holes", "strided")},
    },
)
