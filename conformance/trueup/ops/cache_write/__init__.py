"""Storing new keys and values in a paged cache. docs/reference/operations.md has the contract."""

from dataclasses import dataclass
from typing import ClassVar

from trueup.contract import Problem
from trueup.dtypes import FP8
from trueup.ops._cases import TOKENS, SizedCase, Sketch, operation


@dataclass(frozen=True, kw_only=True)
class WriteCase(SizedCase):
    op: ClassVar = "cache_write"
    SIZES: ClassVar = ("tokens", "kv_heads", "dk", "page_size")
    WORDS: ClassVar = {
        "kv_dtype": {None: "", **{name: f"an {name} cache" for name in FP8}},
        "scales": {"none": "", "tensor": "KV scales", "head": "KV scales that differ by head"},
        "values": {"gaussian": "", "wide": "values from below to beyond the range of fp8"},
        "order": {"run": "", "scattered": "slots in no order"},
        "pool": {"small": "", "high": "page ids past 2^16", "huge": "cache offsets past 2^31 elements"},
        "strided": {False: "", True: "k and v sliced from wider tensors"},
    }
    PARAMETERS: ClassVar = {"scales": "k_scale", "kv_dtype": "k_scale"}

    tokens: int = 1
    kv_heads: int = 1
    dk: int = 64
    dv: int = 0  # 0 for dk
    page_size: int = 16
    kv_dtype: str | None = None
    scales: str = "none"
    values: str = "gaussian"
    order: str = "run"
    pool: str = "small"
    strided: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_dtype and self.scales == "none":
            raise ValueError("an fp8 cache needs scales")

    @property
    def pages(self) -> int:
        """Those in use: room for the tokens twice over, so that many slots must stay as they are."""
        return 2 * self.tokens // self.page_size + 3

    def work(self) -> tuple[int, ...]:
        row = self.kv_heads * (self.dk + (self.dv or self.dk))
        return self.tokens, self.tokens * self.kv_heads, (2 * self.tokens + 3 * self.page_size) * row

    @classmethod
    def in_dtype(cls, sketch: Sketch, dtype: str) -> Sketch | None:
        if dtype not in FP8:
            return sketch | {"dtype": dtype}
        scales = "head" if sketch.get("scales") == "head" else "tensor"
        return sketch | {"dtype": "fp16" if sketch["seed"] % 4 == 3 else "bf16", "kv_dtype": dtype, "scales": scales}


def _problem(case: WriteCase) -> Problem:
    from trueup.ops.cache_write.problem import WriteProblem

    return WriteProblem(case)


_BATCH = {"tokens": 21, "kv_heads": 3, "order": "scattered"}

OPERATION = operation(
    WriteCase,
    _problem,
    required=("k", "v", "k_cache", "v_cache", "slots"),
    optional=("k_scale", "v_scale"),
    fp8_parameters=("k_scale", "v_scale"),
    edges={
        "basics": [_BATCH, _BATCH | {"order": "run"}, _BATCH | {"values": "wide"}, {}],
        "pages": [_BATCH | {"page_size": page_size} for page_size in (1, 5, 48, 64, 256)],
        "heads": [
            *(_BATCH | {"dk": dk} for dk in (80, 8, 128, 256)),
            _BATCH | {"dk": 192, "dv": 128},
            _BATCH | {"dk": 64, "dv": 128},
            _BATCH | {"dk": 576, "dv": 512, "kv_heads": 1},
            _BATCH | {"dk": 128, "kv_heads": 40},
        ],
        "batches": [{"tokens": tokens, "dk": 8, "order": "scattered"} for tokens in (129, 0, 1025, 65537)],
        "addresses": [_BATCH | {"pool": "high", "page_size": 1}, _BATCH | {"pool": "huge"}],
        "strides": [_BATCH | {"strided": True}],
        "scales": [
            _BATCH | {"scales": scales, "values": v} for scales in ("head", "tensor") for v in ("gaussian", "wide")
        ],
    },
    random={
        "tokens": TOKENS[:-1],
        "kv_heads": (1, 2, 3, 8),
        "dk": (64, 128, 16, 40, 96, 192),
        "dv": (0, 0, 0, 32, 128),
        "page_size": (16, 1, 2, 7, 32, 64),
        **{name: tuple(WriteCase.WORDS[name]) for name in ("scales", "values", "order", "strided")},
    },
)
