"""The fixed attention cases. Within a group, the first few matter most: slow runs take only those."""

import zlib
from collections.abc import Iterator
from itertools import combinations, product
from types import MappingProxyType
from typing import Any

from trueup.contract import Scope
from trueup.dtypes import FP8
from trueup.ops.attention.case import PARAMETERS, AttentionCase

Sketch = dict[str, Any]  # fields of a case

IF_NAMED = "if named"  # holds fields that are left out, rather than the case, for a kernel without their parameter
CENSUS: Sketch = {"scores": "equal", "values": "census"}
SCORED_CENSUS: Sketch = {"scores": "mild", "values": "census"}  # also shows one key's score to be wrong
ONE_HEAD: Sketch = {"kv_heads": 1, "group": 1}
LONG: Sketch = {"kv_heads": 1, "group": 2, "dk": 128}  # a census is sharper with more channels
MLA: Sketch = {"kv_heads": 1, "group": 16, "dk": 576, "dv": 512, "gain": 1.7}


def _batch(*requests: tuple[int, int], **fields: Any) -> Sketch:
    return {"requests": requests, **fields}


def _decode(*lengths: int, **fields: Any) -> Sketch:
    return _batch(*((1, keys) for keys in lengths), **fields)


def _around(*sizes: int) -> list[int]:
    return [size + step for size in sizes for step in (-1, 0, 1)]


MIXED = _batch((1, 70), (19, 19), (5, 41))
DECODE = _decode(3, 37, 130)
# Kernels choose their code path by shape, and an option can be lost on any one path.
ROUTES = (
    MIXED,
    DECODE,
    _batch((40, 40)),
    _batch((21, 150), (3, 35)),
    _decode(1300),
    _decode(45, 90, group=1),
    _batch((150, 280), kv_heads=1),
    _decode(33, 90, **MLA),
    _batch((4, 700), (4, 29), dk=128, group=8, kv_heads=1),
)
OPTIONS: tuple[Sketch, ...] = (
    {"window": 11},
    {"chunk": 12},
    {"softcap": 5.0, "scores": "peaked"},
    {"sinks": True},
    {"tree": True},
    {"lse": True},
    {"scales": "head"},
    {"causal": False},
)


def _on_every_route(**option: Any) -> Iterator[Sketch]:
    return (route | option for route in ROUTES)


def _basics() -> Iterator[Sketch]:
    yield from _on_every_route(gain=1.37)
    yield _decode(16500, kv_heads=2, group=1, gain=1.37)
    yield _decode(1)
    yield _batch((2, 2), (1, 1), (2, 3))
    yield MIXED | {"pages": "ordered"}
    yield MIXED | {"gain": 8.0}  # a scale of exactly 1


def _lengths() -> Iterator[Sketch]:
    yield _decode(1, 2, *_around(16, 32, 64, 128), kv_heads=1, **CENSUS)
    yield _batch(*((size, size) for size in _around(16, 64, 128)), **ONE_HEAD, **CENSUS)
    yield _decode(513, **SCORED_CENSUS)
    yield _batch((17, 81), (33, 96), (2, 65), (64, 129), (65, 128), kv_heads=1, **SCORED_CENSUS)
    yield _decode(*_around(256, 512, 1024), kv_heads=1, **SCORED_CENSUS)
    yield _decode(*_around(2048, 4096), **LONG, **CENSUS)
    yield _batch(*((size, size) for size in _around(32, 256)), **ONE_HEAD, **SCORED_CENSUS)
    yield _batch(*((size, 2 * size + 7) for size in range(2, 10)), **SCORED_CENSUS)
    yield _batch((3, 257), (16, 512), (5, 1026), (129, 513), kv_heads=1, **SCORED_CENSUS)
    yield from (_decode(keys, kv_heads=1, **SCORED_CENSUS) for keys in (64, 65, 256, 257, 512, 1000, 1025, 2049, 3001))
    yield _batch((513, 513), **ONE_HEAD, **SCORED_CENSUS)
    yield _batch((1025, 1100), **ONE_HEAD, **CENSUS)
    yield _batch((2051, 2051), **ONE_HEAD, **CENSUS)


def _numerics() -> Iterator[Sketch]:
    yield _batch((3, 70), (1, 300), scores="low", dk=128)
    yield _batch((3, 70), (1, 300), scores="huge")
    yield _batch((2, 40), (1, 90), scores="staircase", values="census", dk=128)
    yield MIXED | {"scores": "outliers", "values": "wide"}
    for scores in ("high", "peaked", "ramp", "dominant"):
        yield _batch((9, 330), (1, 700), scores=scores)
    for scores in ("high", "low", "huge", "peaked", "ramp"):
        yield _decode(5, 200, 2100, kv_heads=1, scores=scores)
        yield _batch((70, 70), scores=scores)
    yield _decode(40, 90, scores="staircase", values="census")
    yield _decode(3000, kv_heads=1, values="offset")
    yield _batch((130, 1500), kv_heads=1, values="offset")
    yield DECODE | {"values": "wide"}
    yield _batch((9, 40), scores="high", values="census", dk=256)  # the loudest for scores in 16 bits


def _long() -> Iterator[Sketch]:
    yield _decode(16387, **LONG, **SCORED_CENSUS)
    yield _batch((2, 20011), **ONE_HEAD, scores="dominant", values="offset")
    yield _decode(70001, **ONE_HEAD, scores="equal", values="offset")
    yield _batch((3, 32771), **LONG, **SCORED_CENSUS)
    yield _decode(131075, **LONG, **CENSUS)
    yield _decode(8193, 7, 8192, **LONG, **CENSUS)
    yield _decode(32768, **LONG, **CENSUS)
    yield _batch((2, 65539), **LONG, **SCORED_CENSUS)
    yield _decode(33001, kv_heads=1, group=4, scores="peaked")
    yield _decode(20011, kv_heads=1, scores="dominant", values="offset")
    yield _decode(131075, **ONE_HEAD, values="offset")
    yield _batch((1, 5), (17, 17000), (1, 300), dk=128, kv_heads=2, group=1, **SCORED_CENSUS)
    yield _decode(17000, kv_heads=1, page_size=1, scores="ramp")
    yield _decode(4100, **MLA, **CENSUS)
    yield _batch((130, 16500), **ONE_HEAD, **CENSUS)
    yield _decode(*[20] * 15, 16500, **ONE_HEAD, **CENSUS)
    yield _decode(16500, kv_heads=1, group=8, **CENSUS)


def _heads() -> Iterator[Sketch]:
    yield MIXED | {"kv_heads": 3, "group": 7, "dk": 80}
    yield _batch((1, 70), (5, 20), **MLA)
    yield MIXED | {"dk": 192, "dv": 128, "group": 1}
    yield _decode(20, 70, kv_heads=8, group=4, dk=128)
    for dk in (16, 32, 40, 72, 96, 112, 128, 160, 256, 320, 512):
        yield _batch((1, 35), (6, 20), dk=dk)
    yield from (DECODE | {"dk": dk} for dk in (80, 96, 256))
    yield MIXED | {"dk": 64, "dv": 128}
    for kv_heads, group in ((1, 1), (5, 1), (2, 3), (1, 5), (2, 6), (1, 12), (2, 16), (2, 17), (1, 71), (40, 1)):
        yield _decode(20, 50, kv_heads=kv_heads, group=group)
        yield _batch((7, 30), (1, 9), kv_heads=kv_heads, group=group)
    yield _decode(70, **MLA | {"group": 128})
    yield from (_decode(9, 300, page_size=page_size, **MLA) for page_size in (1, 64, 128))


def _pages() -> Iterator[Sketch]:
    yield MIXED | {"page_size": 1}
    yield _batch((1, 70), (9, 60), (3, 51), pages="shared")
    yield _decode(*_around(128), 300, page_size=128, dk=128)
    yield MIXED | {"page_size": 5}
    for page_size in (1, 2, 8, 32, 48, 64, 128, 256):
        lengths = (page_size, page_size + 1, 2 * page_size - 1, 3 * page_size + 2)
        yield _decode(*lengths, page_size=page_size, dk=128, kv_heads=1, **SCORED_CENSUS)
        yield _batch(*((min(keys, 5), keys) for keys in lengths), page_size=page_size)
    yield _decode(100, 100, 90, 33, pages="shared")
    yield _decode(1100, 1090, page_size=1, pages="shared", kv_heads=1)
    # Prefixes that are worth reading once: nested, under every option at once, and for more rows than a tile holds.
    shared: Sketch = {"pages": "shared", "kv_heads": 1, **SCORED_CENSUS}
    options = {"softcap": 1.5, "sinks": True, "lse": True, "scales": "head"}
    yield _decode(1400, 1390, 1300, 420, 410, 400, 9, **shared)
    yield _decode(500, 700, 490, 510, 480, **shared) | {IF_NAMED: options | {"window": 600}}
    yield _batch((3, 500), (1, 480), (4, 520), (30, 500), **shared) | {IF_NAMED: options | {"tree": True}}
    yield _decode(200, 210, copies=18, group=4, **shared)


def _addresses() -> Iterator[Sketch]:
    yield MIXED | {"pool": "huge"}
    yield MIXED | {"pool": "high", "page_size": 1}
    yield DECODE | {"pool": "huge", "page_size": 1, "kv_heads": 1}
    yield DECODE | {"pool": "high", "kv_heads": 1}
    yield _decode(20, 70, pool="huge", **MLA)


def _batches() -> Iterator[Sketch]:
    yield _batch((0, 0), (3, 20), (0, 17), (1, 40), (0, 0))
    yield _decode(5, 33, 18, copies=87, **ONE_HEAD)
    yield _batch((1, 20), (0, 0), (1, 7), (0, 5), (1, 40))
    yield _batch((3, 9), (1, 30), (6, 6), copies=45, kv_heads=1)
    yield _batch((4, 20), (4, 50), (4, 4), copies=3)
    yield _batch((2, 20), (0, 9), (1, 7))  # as many tokens as requests, yet no decode
    yield _decode(*[30] * 15, 2100, kv_heads=1, **SCORED_CENSUS)
    yield _decode(600, 130, copies=33, **ONE_HEAD, **CENSUS)
    yield _decode(3, 18, copies=515, **ONE_HEAD)
    yield _batch((70, 70), (50, 90), copies=35, **ONE_HEAD)


def _strides() -> Iterator[Sketch]:
    for route in (MIXED, DECODE):
        yield from (route | {"q_layout": layout} for layout in ("fused", "transposed", "padded", "broadcast"))


def _history() -> Iterator[Sketch]:
    for route in (DECODE, MIXED, _decode(1300, 600, kv_heads=1)):
        yield from (route | {"after": after} for after in ("contents", "lengths", "larger"))
    yield _batch((2, 30), (9, 41), (5, 20), after="queries")
    yield from (MIXED | option | {"after": "contents"} for option in OPTIONS)


def _window() -> Iterator[Sketch]:
    yield _batch((20, 20), window=8, **CENSUS)
    yield _decode(*_around(16), 40, 200, window=16, **CENSUS)
    yield _batch((70, 200), (3, 35), window=33, kv_heads=1, **CENSUS)
    yield _batch((3, 4200), (1, 4097), window=4096, **LONG, **CENSUS)
    yield from _on_every_route(window=11)
    yield from (MIXED | {"window": window} | CENSUS for window in (1, 2, 1000))
    yield _batch((300, 300), window=128, **ONE_HEAD, **CENSUS)
    yield _decode(*_around(128, 256), 700, window=128, kv_heads=1, **CENSUS)
    yield _decode(33000, window=1025, **LONG, **CENSUS)
    yield MIXED | {"window": 5, "scores": "huge"}


def _chunk() -> Iterator[Sketch]:
    yield _batch((20, 20), (9, 30), chunk=8, **CENSUS)
    yield _decode(*_around(16, 32), 200, chunk=16, **CENSUS)
    yield _batch((140, 300), chunk=100, **ONE_HEAD, **CENSUS)
    yield _batch((5, 16386), (1, 8192), chunk=8192, **ONE_HEAD, **CENSUS)
    yield from _on_every_route(chunk=12)
    yield from (MIXED | {"chunk": chunk} | CENSUS for chunk in (1, 1000))


def _softcap() -> Iterator[Sketch]:
    yield MIXED | {"softcap": 50.0, "scores": "huge"}
    yield from _on_every_route(softcap=5.0, scores="peaked", gain=1.37)
    yield MIXED | {"softcap": 1.5, "scores": "huge"}  # a tanh built from exp overflows
    yield MIXED | {"softcap": 30.0, "scores": "low"}
    yield DECODE | {"softcap": 30.0, "scores": "peaked"}


def _sinks() -> Iterator[Sketch]:
    yield from _on_every_route(sinks=True, values="offset")
    yield from (MIXED | {"sinks": True, "scores": scores} for scores in ("high", "low", "huge"))
    yield _decode(1, 2, sinks=True, kv_heads=3, group=5)


def _tree() -> Iterator[Sketch]:
    yield _batch((7, 30), (4, 4), (1, 9), tree=True, **CENSUS)
    yield _batch((12, 40), (9, 9), tree=True, window=3, **CENSUS)
    yield _batch((70, 100), (33, 160), tree=True, kv_heads=1, **SCORED_CENSUS)
    yield _batch((12, 42), (9, 9), tree=True, chunk=4, **CENSUS)
    yield from _on_every_route(tree=True)
    yield _batch((8, 20), (8, 68), tree=True, copies=3)
    yield _batch((0, 4), (5, 1027), (0, 0), (3, 8), tree=True, kv_heads=1, **CENSUS)


def _lse() -> Iterator[Sketch]:
    yield from _on_every_route(lse=True)
    yield from (MIXED | {"lse": True, "scores": scores} for scores in ("equal", "high", "low", "huge"))
    yield _batch((2, 5000), kv_heads=1, lse=True, scores="equal")


def _scales() -> Iterator[Sketch]:
    yield MIXED | {"scales": "tensor", "values": "census"}
    yield from _on_every_route(scales="head")
    yield DECODE | {"scales": "ones"}
    yield MIXED | {"scales": "head", "kv_heads": 4, "values": "wide"}
    yield MIXED | {"scales": "tensor", "dk": 320}


def _noncausal() -> Iterator[Sketch]:
    yield from _on_every_route(causal=False)
    yield _batch((65, 65), (3, 129), causal=False, **CENSUS)


def _encoder() -> Iterator[Sketch]:
    """Whole sequences, each of whose tokens sees all the others."""
    whole: Sketch = {"causal": False}
    yield _batch((19, 19), (1, 1), (70, 70), (2, 2), **whole, **CENSUS)
    yield _batch((257, 257), **whole, **ONE_HEAD, **SCORED_CENSUS)
    yield _batch((33, 33), (5, 5), q_layout="fused", group=1, **whole) | {IF_NAMED: {"lse": True}}
    yield _batch((12, 12), (0, 0), (7, 7), copies=20, **whole, **ONE_HEAD)
    yield _batch(*((size, size) for size in _around(16, 64, 128)), **whole, **ONE_HEAD, **CENSUS)
    yield from (_batch((50, 50), (9, 9), dk=dk, group=1, **whole) for dk in (32, 80, 128))
    yield _batch((40, 40), (17, 17), scores="peaked", **whole) | {IF_NAMED: {"softcap": 5.0, "sinks": True}}
    yield _batch((1500, 1500), **whole, **ONE_HEAD, **CENSUS)


def _cross() -> Iterator[Sketch]:
    """Keys of another sequence, fewer or more than the queries."""
    other: Sketch = {"causal": False, "cross": True}
    yield _batch((37, 5), (1, 70), (20, 19), (3, 41), **other, **CENSUS)
    yield _batch((70, 1), (2, 1), **other) | {IF_NAMED: {"lse": True, "sinks": True}}
    yield _batch((300, 65), **other, **ONE_HEAD, **SCORED_CENSUS)
    yield _batch((1, 1500), (2, 1500), (1, 1500), (9, 3), pages="shared", kv_heads=1, **other, **SCORED_CENSUS)
    yield _batch((9, 2), (0, 0), (0, 30), (5, 17), copies=12, **other, **ONE_HEAD)
    yield _batch(*((129, keys) for keys in _around(16, 64, 128)), **other, **ONE_HEAD, **CENSUS)
    yield _batch((40, 7), (6, 90), dk=128, scores="peaked", **other) | {IF_NAMED: {"softcap": 5.0, "scales": "head"}}
    yield _batch((21, 5), (3, 20), junk="nan", **other)
    yield _batch((1100, 600), **other, **ONE_HEAD, **CENSUS)


def _combined() -> Iterator[Sketch]:
    everything = {"window": 30, "softcap": 5.0, "scores": "peaked", "sinks": True, "lse": True, "scales": "head"}
    yield from (route | everything for route in (MIXED, DECODE))
    for first, second in combinations(OPTIONS, 2):
        both = first | second
        if both.get("causal", True) or not both.keys() & {"window", "chunk", "tree"}:
            yield from (route | both for route in (MIXED, _decode(9, 600, kv_heads=2)))


def _crossed() -> Iterator[Sketch]:
    """Large cases are too slow to try each option alone, so these have all that the kernel names at once."""
    regimes = (
        _batch((8, 16500), **SCORED_CENSUS),
        _batch((1, 30), (4, 21), (6, 6), copies=90),
        MIXED | {"pool": "high", "page_size": 1},
        _decode(16500, **SCORED_CENSUS),
        _decode(30, 21, 6, copies=90),
        _batch((1, 70), (5, 41), kv_heads=8, group=8, dk=128),
        _batch((260, 1300), group=1, **SCORED_CENSUS),
    )
    unmasked = {"softcap": 1.5, "sinks": True, "lse": True, "scales": "head"}
    for turn in range(5):
        for index, regime in enumerate(regimes):
            span = max(keys for _, keys in regime["requests"]) * 3 // 7
            masks: tuple[Sketch, ...] = (
                {"window": 2 * span, "tree": True},
                {"chunk": span},
                {"causal": False},
                {},
                {"window": span},
            )
            yield regime | {IF_NAMED: unmasked | masks[(turn + index) % 5]}


def _nan() -> Iterator[Sketch]:
    for sketch in (MIXED, DECODE, _batch((3, 150), (1, 90), window=11), _decode(1300), MIXED | {"chunk": 12}):
        yield sketch | {"junk": "nan"}
    yield _batch((5, 21), (0, 0), (0, 3), causal=False, junk="nan")


def _exhaustive() -> Iterator[Sketch]:
    """Too slow for a quick run."""
    yield _batch((8195, 8195), **ONE_HEAD, **CENSUS)
    yield _decode(262147, kv_heads=1, group=1, dk=256, **CENSUS)
    yield _batch((130, 131200), **LONG, **SCORED_CENSUS)
    yield _decode(3, 18, copies=2050, **ONE_HEAD)
    yield from (_decode(131075, **LONG) | option for option in OPTIONS)


GROUPS = MappingProxyType(
    {
        group.__name__.lstrip("_"): group
        for group in (
            *(_basics, _lengths, _numerics, _heads, _pages, _strides, _history, _batches, _addresses, _long),
            *(
                _window,
                _chunk,
                _softcap,
                _sinks,
                _tree,
                _lse,
                _scales,
                _noncausal,
                _encoder,
                _cross,
                _combined,
                _crossed,
                _nan,
                _exhaustive,
            ),
        )
    }
)


def in_dtype(fields: Sketch, dtype: str, scope: Scope) -> AttentionCase | None:
    """The case, unless it uses an option that the kernel does not name. An fp8 `dtype` is the cache's."""
    if dtype in FP8:
        queries = "fp16" if fields.get("seed", 0) % 4 == 3 else "bf16"
        fields = {"scales": "tensor"} | fields | {"dtype": queries, "kv_dtype": dtype}
    fields = {"dtype": dtype} | fields
    case = AttentionCase(**fields)
    return case if case.parameters() <= scope.parameters else None


def edge_cases(scope: Scope) -> Iterator[tuple[str, AttentionCase]]:
    for dtype in scope.dtypes:
        for group, sketches in GROUPS.items():
            if sketches is _exhaustive and not scope.thorough:
                continue
            for sketch in map(dict, sketches()):
                wanted = sketch.pop(IF_NAMED, {}).items()
                sketch |= {name: value for name, value in wanted if PARAMETERS[name] in scope.parameters}
                # The seed follows from the sketch alone, so that adding a case changes no other's id.
                seed = zlib.crc32(repr(sorted(sketch.items())).encode()) % 1000
                fields = {"kv_heads": 2, "group": 2, "pages": "shuffled", "seed": seed} | sketch
                if case := in_dtype(fields, dtype, scope):
                    yield group, case


def footholds(scope: Scope) -> Iterator[AttentionCase]:
    """Tiny cases in the shapes that real kernels are built for, the commonest first."""
    heads = ((2, 4), (1, 1), (8, 4), (1, 8), (8, 1), (1, 16), (1, 128))
    sizes = ((128, None), (64, None), (576, 512), (256, None), (192, 128), (96, None), (80, None), (32, None))
    for (kv_heads, group), (dk, dv), page_size, new in product(heads, sizes, (16, 128, 64, 256, 32, 1), (3, 1)):
        shape = {"kv_heads": kv_heads, "group": group, "dk": dk, "dv": dv, "page_size": page_size}
        if case := in_dtype(_batch((new, 3), **shape), scope.dtypes[0], scope):
            yield case
