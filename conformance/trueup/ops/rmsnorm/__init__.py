"""RMSNorm, with or without a fused residual. docs/reference/operations.md has the contract."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trueup.budgets.core import Expected
from trueup.budgets.rmsnorm import expected_rmsnorm, expected_sum
from trueup.draws import Draws
from trueup.ops._cases import TOKENS, SizedCase, Sketch, operation
from trueup.ops._problems import ArrayProblem, Variant, stored
from trueup.precision import Precision
from trueup_reference.rounding import largest


@dataclass(frozen=True, kw_only=True)
class NormCase(SizedCase):
    op: ClassVar = "rmsnorm"
    SIZES: ClassVar = ("tokens", "heads", "width")
    WORDS: ClassVar = {
        "values": {
            "gaussian": "",
            "small": "a mean square near eps",
            "large": "values in the thousands",
            "spikes": "one channel that holds most of each row",
            "offset": "values of one sign",
            "zeros": "rows of zeros",
        },
        "residual": {False: "", True: "a residual"},
        "strided": {False: "", True: "x sliced from a wider tensor"},
    }
    PARAMETERS: ClassVar = {"residual": "residual"}

    tokens: int = 1
    heads: int = 0  # 0 for no middle axis
    width: int = 64
    eps: float = 1e-6
    values: str = "gaussian"
    residual: bool = False
    strided: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1e-12 <= self.eps <= 1:
            raise ValueError("eps must lie between 1e-12 and 1")

    def work(self) -> tuple[int, ...]:
        rows = self.tokens * max(1, self.heads)
        return self.width, rows, max(1, rows) * self.width


def _rows(case: NormCase, draws: Draws) -> np.ndarray:
    rows = case.tokens * max(1, case.heads)
    x = draws.normal(rows, case.width) * 2 ** (2 * draws.uniform(rows, 1) - 1)  # so that no row can use another's norm
    match case.values:
        case "small":
            x *= case.eps**0.5
        case "large":
            x *= 1500
        case "offset":
            x = 3 + x / 4
        case "zeros":
            x[::2] = 0
        case "spikes":  # a channel missing from the sum of squares shows; the ends are the likeliest to be
            channels = np.concatenate([[-1, 0], draws.integers(case.width, rows)])[:rows]
            x[np.arange(rows), channels] = 8 * case.width**0.5
    return x.reshape(case.tokens, *([case.heads] if case.heads else []), case.width)


class NormProblem(ArrayProblem):
    AXES: ClassVar = dict.fromkeys(("out", "sum"), ("token", "head", "channel"))
    STRIDED: ClassVar = ("x",)

    def make(self, case: NormCase, draws: Draws) -> dict[str, Any]:
        return {
            "x": stored(_rows(case, draws), case.dtype),
            "weight": stored(draws.signs(case.width) * 2 ** (4 * draws.uniform(case.width) - 2), case.dtype),
            "eps": case.eps,
            "residual": stored(_rows(case, draws), case.dtype) if case.residual else None,
        }

    def budget(self, inputs: dict[str, Any], precision: Precision) -> Mapping[str, Expected]:
        out = {"out": expected_rmsnorm(**inputs, dtype=self.dtype)}
        if inputs["residual"] is None:
            return out
        return out | {"sum": expected_sum(inputs["x"], inputs["residual"], dtype=self.dtype)}

    def probes(self) -> list[Sketch]:
        return [{"values": "small", "eps": 0.01}, {"values": "spikes"}, {"values": "gaussian"}]

    def variants(self, under: Callable[..., Mapping[str, Expected]]) -> Iterator[Variant]:
        x, weight, eps, residual = self.inputs.values()
        total = x.astype(np.float64) if residual is None else under()["sum"].value
        squares, width = total * total, x.shape[-1]
        mean = squares.mean(-1, keepdims=True)

        def dividing_by_root_of(denominator: np.ndarray) -> Mapping[str, Expected]:
            return under(eps=denominator - mean)

        yield "the weight is ignored", under(weight=np.ones(width))
        yield "the weight is used as 1 + weight, as Gemma stores it", under(weight=1 + weight.astype(np.float64))
        if residual is not None:
            yield "the residual is not added to x", under(residual=np.zeros_like(residual))
            yield "the residual comes back without x added", {"sum": under(x=np.zeros_like(x))["sum"]}
        for what, reach in (("a square", squares.max(-1)), ("the sum of squares", squares.sum(-1))):
            overflows = reach[..., None] > largest("fp16")
            yield f"{what} overflows float16, so the row is 0", under(eps=np.where(overflows, np.inf, eps))
        yield "eps is ignored", under(eps=0.0)
        yield "eps is added to the root, not under it", dividing_by_root_of((np.sqrt(mean) + eps) ** 2)
        for fixed in (1e-5, 1e-6):
            yield f"eps is {fixed:g}, whatever is passed", under(eps=fixed)
        padded = 1 << (width - 1).bit_length()
        for count, why in ((padded, "the width padded to a power of two"), (max(1, width - 1), "the width less one")):
            yield f"the sum of squares is divided by {count}, {why}", dividing_by_root_of(mean * width / count + eps)
        for kept in sorted({width // block * block for block in (4, 8, 32, 128, 512, 1024, 4096)} - {0, width}):
            partial = squares[..., :kept].sum(-1, keepdims=True) / width
            yield f"the sum of squares stops after {kept} of {width} channels", dividing_by_root_of(partial + eps)
        centred = total - total.mean(-1, keepdims=True)
        yield "the mean is subtracted first, as in LayerNorm", under(x=centred, residual=None)


_WIDTHS = (1, 7, 63, 65, 128, 576, 896, 1023, 1025, 2880, 4096, 5120, 7168, 8193, 16384)
_VALUES = tuple(NormCase.WORDS["values"])

OPERATION = operation(
    NormCase,
    NormProblem,
    required=("x", "weight", "eps"),
    optional=("residual",),
    edges={
        "basics": [{"tokens": 5, "width": 128}, {"tokens": 3, "heads": 5, "width": 128}, {}],
        "numerics": [
            *({"tokens": 4, "width": 256, "values": "small", "eps": eps} for eps in (1e-6, 1e-5, 1e-3)),
            *({"tokens": 4, "width": width, "values": values} for width in (4096, 64) for values in _VALUES),
            {"tokens": 2, "width": 65536, "values": "offset"},
        ],
        "widths": [{"tokens": 4, "width": width, "values": values} for width in _WIDTHS for values in _VALUES[::3]],
        "batches": [{"tokens": tokens} for tokens in (129, 0, 1025, 65537)] + [{"tokens": 33, "heads": 40}],
        "strides": [{"tokens": 5, "heads": heads, "width": 128, "strided": True} for heads in (0, 3)],
        "residual": [
            *({"tokens": 5, "width": 576, "residual": True, "values": values} for values in _VALUES),
            *({"tokens": 3, "width": width, "residual": True, "values": "spikes"} for width in (65, 4096, 8193)),
            {"tokens": 1025, "residual": True},
            {"tokens": 4, "heads": 2, "residual": True, "strided": True},
        ],
    },
    random={
        "tokens": TOKENS,
        "heads": (0, 0, 0, 1, 3, 8),
        "width": (64, 96, 256, 768, 1536, 2048, 3584, *_WIDTHS),
        "eps": (1e-6, 1e-5, 1e-2, 1e-8),
        "values": _VALUES,
        "residual": (False, True),
        "strided": (False, False, True),
    },
)
