"""Random attention cases, with sizes drawn toward the edges of pages, tiles, splits and windows."""

from typing import TYPE_CHECKING, Any

from trueup.contract import Scope
from trueup.ops.attention.case import CHOICES, PARAMETERS, AttentionCase
from trueup.ops.attention.edge_cases import in_dtype

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

HEAD_SIZES = (
    *((dk, None) for dk in (64, 128, 64, 128, 16, 24, 32, 48, 56, 80, 96, 120, 136, 192, 256)),
    *((192, 128), (96, 64), (32, 96), (576, 512)),
)
PAGE_SIZES = (16, 1, 16, 2, 3, 4, 7, 8, 24, 32, 64, 128, 256)
# Most keys, most new tokens, most distinct requests, most copies. Small cases are cheap, so they come most often.
REGIMES = (*[(80, 40, 4, 1)] * 6, *[(600, 140, 3, 1)] * 3, (5000, 9, 2, 1), (60, 5, 3, 70), (40000, 3, 1, 1))
# Keeps a case to about a tenth of a second, also for a kernel that pads the batch and repeats KV heads.
MOST_ELEMENTS = 1 << 23
MOST_PAIRS = 1 << 20


def strategy(scope: Scope) -> "SearchStrategy[AttentionCase]":
    from hypothesis import strategies as st

    def length(most: int) -> "SearchStrategy[int]":
        tiles = [size for size in (4, 16, 32, 64, 128, 256, 512, 1024, 4096) if size < most]
        edges = [tile * count + step for tile in tiles for count in range(1, 9) for step in (-1, 0, 1)]
        return st.sampled_from(range(1, most + 1)) | st.sampled_from([size for size in (1, *edges) if size <= most])

    lengths = {most: length(most) for regime in REGIMES for most in regime[:2]}

    @st.composite
    def cases(draw: "DrawFn") -> AttentionCase | None:
        def pick(choices: Any) -> Any:
            return draw(st.sampled_from(choices))

        def sometimes(one_in: int) -> bool:
            return pick(range(one_in)) == one_in - 1

        most_keys, most_new, most_requests, most_copies = pick(REGIMES)
        route = pick(("mixed", "decode", "extend", "prefill"))
        requests: list[tuple[int, int]] = []
        for _ in range(pick(range(1, most_requests + 1))):
            kind = pick(("decode", "extend", "prefill")) if route == "mixed" else route
            keys = draw(lengths[most_new if kind == "prefill" else most_keys])
            new = {"decode": 1, "prefill": keys}.get(kind) or min(keys, draw(lengths[most_new]))
            requests.append((new, keys))
        if sometimes(8):
            requests.insert(pick(range(len(requests) + 1)), (0, pick((0, 1, 20))))
        dk, dv = pick(HEAD_SIZES)
        fields = {
            "seed": pick(range(1 << 20)),
            "requests": tuple(requests),
            "copies": pick(range(1, most_copies + 1)),
            "kv_heads": 1 if dk == 576 else pick((1, 2, 2, 3, 4, 8)),
            "group": pick((1, 2, 4, 1, 3, 5, 7, 8, 16)),
            "dk": dk,
            "dv": dv,
            "page_size": pick(PAGE_SIZES),
            "gain": pick((1.0, 1.0, 0.31, 1.37, 4.0)),
            "pages": pick(("shuffled", "shuffled", "shared", "ordered")),
            **{name: pick(tuple(CHOICES[name])) for name in ("scores", "values")},
            **{name: pick(tuple(CHOICES[name])) for name in ("q_layout", "after") if sometimes(4)},
        }
        options = {
            "window": lambda: draw(lengths[pick((most_new, most_keys))]),
            "chunk": lambda: draw(lengths[pick((most_new, most_keys))]),
            "softcap": lambda: pick((5.0, 1.5, 30.0, 50.0)),
            "scales": lambda: pick(("head", "tensor", "ones")),
            **dict.fromkeys(("sinks", "tree", "lse"), lambda: True),
        }
        one_in = 4 if most_keys * most_copies < 1000 else 2  # a large case has to test more at once
        for name, option in options.items():
            if PARAMETERS[name] in scope.parameters and sometimes(one_in):
                fields[name] = option()
        if "causal" in scope.parameters and not fields.keys() & {"window", "chunk", "tree"} and sometimes(4):
            fields["causal"] = False
        case = in_dtype(fields, pick(scope.dtypes), scope)
        while case and _too_large(case):
            case = case.halved()
        return case

    return cases().filter(bool)  # type: ignore[return-value]


def _too_large(case: AttentionCase) -> bool:
    padded = len(case.batch) * (case.longest + case.page_size) * case.q_heads * case.dk
    return padded > MOST_ELEMENTS or case.pairs > MOST_PAIRS
