"""Which cases of an operation are stored: small, contiguous ones that between them use every dtype and option."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from types import MappingProxyType
from typing import Any

from trueup.contract import Case, Operation, Scope
from trueup.dtypes import ARITHMETIC, FP8
from trueup.errors import CannotRun
from trueup.ops._cases import SizedCase, Sketch
from trueup.ops.attention.edge_cases import CENSUS, MLA, SCORED_CENSUS

MOST_ELEMENTS = 2048
_UNSTORABLE = frozenset({"strided", "pool"})  # a file has no strides, and no room for a large pool

_MIXED: Sketch = {"requests": ((1, 37), (5, 5), (3, 20)), "group": 2, "pages": "shuffled"}
_DECODE: Sketch = _MIXED | {"requests": ((1, 3), (1, 33))}
_TWO_HEADS: Sketch = {"requests": ((1, 19), (3, 3)), "kv_heads": 2, "group": 2, "pages": "shuffled"}
_USUAL: Sketch = {"requests": ((1, 19), (3, 7)), "group": 2, "dk": 128, "pages": "shuffled"}  # vendors' kernels take it
_ATTENTION: tuple[Sketch, ...] = (
    _TWO_HEADS | {"gain": 1.37},
    _TWO_HEADS | {"dtype": "fp16", "window": 9, "sinks": True, "lse": True, "values": "offset"},
    _DECODE | {"dtype": "fp32", "softcap": 5.0, "scores": "peaked", "lse": True, "gain": 1.37},
    _TWO_HEADS | {"kv_dtype": "e4m3", "scales": "head", "values": "census"},
    _USUAL | {"gain": 1.37},
    _USUAL | {"dtype": "fp16", "requests": ((1, 17), (1, 16))} | SCORED_CENSUS,
    _USUAL | {"window": 5, "sinks": True, "lse": True, "values": "offset"},
    _MIXED | {"window": 4} | CENSUS,
    _DECODE | {"dtype": "fp16", "window": 16} | CENSUS,
    _MIXED | {"dtype": "fp32", "chunk": 6, "dk": 32} | CENSUS,
    _DECODE | {"dtype": "fp16", "kv_dtype": "e5m2", "scales": "tensor"},
    {"requests": ((7, 22), (7, 7)), "tree": True, "window": 3} | CENSUS,
    _MIXED | {"dtype": "fp16", "causal": False},
    _MIXED | {"scores": "huge", "softcap": 50.0, "sinks": True},
    _DECODE | {"scores": "low", "lse": True},
    _DECODE | {"dtype": "fp16", "scores": "high"},
    _DECODE | {"scales": "tensor", "scores": "outliers", "values": "wide"},
    _DECODE | {"kv_dtype": "e4m3", "scales": "tensor", "scores": "dominant", "values": "offset"},
    {"requests": ((1, 513),), "dk": 32, "pages": "shuffled"} | SCORED_CENSUS,
    {"dtype": "fp16", "requests": ((1, 1100),), "dk": 16, "sinks": True, "values": "offset"},
    {"dtype": "fp16", "requests": ((130, 130),), "dk": 16} | SCORED_CENSUS,
    {"requests": ((0, 0), (2, 11), (0, 4), (1, 12)), "page_size": 5, "pages": "shared", "dk": 32},
    {"requests": ((1, 9),), "kv_heads": 3, "group": 7, "dk": 80, "page_size": 1, "pages": "shuffled"},
    {"dtype": "fp16", "requests": ((2, 6),), "dk": 192, "dv": 128, "page_size": 4},
    MLA | {"requests": ((1, 7),), "group": 4, "page_size": 4},
    _MIXED | {"requests": ((5, 3), (2, 18)), "causal": False, "cross": True, "dk": 32},
)
_DRAWS: Sketch = {"draws": 768, "vocab": 6}
_SAMPLE: tuple[Sketch, ...] = (
    {"prompts": 5, "vocab": 259, "temperature": 0.0, "dtype": "fp32"},
    _DRAWS | {"top_k": 3, "values": "flat"},
    _DRAWS | {"top_p": 0.6, "values": "flat", "dtype": "fp16"},
    _DRAWS | {"min_p": 0.2, "temperature": 2.0, "dtype": "fp32"},
    _DRAWS | {"temperature": 0.25, "values": "high", "dtype": "fp32"},
    _DRAWS | {"values": "masked", "dtype": "fp16"},
    {"draws": 256, "prompts": 3, "vocab": 8, "top_k": 6, "top_p": 0.4, "values": "flat", "mixed": True},
)
# Pairs of features that matter only together, which a covering of single features leaves out.
_PAIRS: Mapping[str, tuple[Sketch, ...]] = MappingProxyType(
    {"moe_route": ({"tokens": 9, "experts": 16, "top_k": 2, "groups": 4, "top_groups": 2, "bias": "negative"},)}
)


def chosen_cases(operation: Operation) -> list[tuple[str, Case]]:
    """Each with the matrix's dtype that it serves. An operation with no table here gets some of its edge cases."""
    table = {"attention": _ATTENTION, "sample": _SAMPLE}.get(operation.name)
    covering = [] if table else list(_covering(operation))
    cases = (operation.case_type(**sketch) for sketch in table or _PAIRS.get(operation.name, ()))
    return covering + [("fp8" if getattr(case, "kv_dtype", None) else case.dtype, case) for case in cases]


def _covering(operation: Operation) -> Iterator[tuple[str, Case]]:
    """The dtypes take turns, each with its first edge case that shows something new."""
    dtypes = (*ARITHMETIC, *(FP8 if operation.fp8_parameters else ()))
    left = {dtype: operation.edge_cases(Scope(frozenset(operation.optional), (dtype,))) for dtype in dtypes}
    shown: set[tuple[str, Any]] = set()
    while left:
        for dtype, edges in list(left.items()):
            for group, case in edges:
                features = {("group", group), *_features(case, dtype)}
                if not (features <= shown or case.advisory() or case.earlier() or case.traits() & _UNSTORABLE):
                    shown |= features
                    yield "fp8" if dtype in FP8 else dtype, _small(case)
                    break
            else:
                del left[dtype]


def _features(case: Case, dtype: str) -> Iterator[tuple[str, Any]]:
    """Each named choice, each number that is not a size, and each optional parameter in each dtype."""
    yield from ((name, dtype) for name in ("dtype", *case.parameters()))
    for field in fields(case):
        if isinstance(value := getattr(case, field.name), str | bool):
            yield field.name, value
        elif field.name in case.traits():
            yield field.name, "set"


def _small(case: Case) -> Case:
    """Halves the largest size again and again, so that no axis is lost while another is still long."""
    if not isinstance(case, SizedCase):
        raise CannotRun(f"{case.op} needs a table of golden cases in {__name__}")
    while case.elements() > MOST_ELEMENTS:
        sizes = sorted(((getattr(case, name), name) for name in case.SIZES), reverse=True)
        halves = (case.but(**{name: size // 2}) for size, name in sizes if size > 1)
        if not (smaller := next((half for half in halves if half and half.elements() < case.elements()), None)):
            break
        case = smaller
    return case
