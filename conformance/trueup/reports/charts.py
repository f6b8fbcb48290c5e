"""The geometry of the page's pictures. Cases are binned first, so the page does not grow with their number."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from trueup.reports.matrix import DTYPES, column, grouped, in_dtype_order
from trueup.results import SINGLE_RANK, Result
from trueup.words import share

WIDTH, HEIGHT = 340, 200
LEFT, RIGHT, OVER, TOP, BOTTOM = 40, 326, 12, 34, 164  # failures sit at OVER, and the whole budget at TOP
HEAT_STEPS = (0.1, 0.25, 0.5, 0.75, 1.0, 10.0, 100.0)  # the largest share of the budget in each shade but the last
LARGEST_SIDE = 64  # of a picture
MOST_POINTS = 128  # of a line


class Point(NamedTuple):
    x: float
    y: float
    label: str


class Line(NamedTuple):
    dtype: str
    style: int  # a colour and a marker
    points: list[Point]
    failures: list[Point]


class Chart(NamedTuple):
    title: str
    emulated: bool
    ticks: list[tuple[float, str]]
    lines: list[Line]


class Picture(NamedTuple):
    columns: int
    rows: int
    paths: dict[int, str]  # by shade
    worst: str


Worst = dict[int, tuple[float | None, bool]]  # by bin: the largest share that passed, and whether anything failed


def heat(used: float) -> int:
    return bisect_left(HEAT_STEPS, used)


def y_of(used: float) -> float:
    """A square-root scale, since honest kernels stay near the bottom."""
    return round(BOTTOM - min(used, 1.0) ** 0.5 * (BOTTOM - TOP), 1)


def picture(grid: Sequence[Sequence[float]]) -> Picture | None:
    rows = [_pooled(row) for row in grid if row]
    if not rows:
        return None
    if len(rows) > LARGEST_SIDE:
        rows = list(zip(*(_pooled(column) for column in zip(*rows, strict=False)), strict=True))
    paths: dict[int, str] = {}
    for y, row in enumerate(rows):
        x = 0
        for shade, run in groupby(map(heat, row)):
            length = len(list(run))
            paths[shade] = paths.get(shade, "") + f"M{x} {y}h{length}v1h-{length}z"
            x += length
    return Picture(max(map(len, rows)), len(rows), paths, share(max(map(max, rows))))


def by_context(results: Iterable[Result]) -> list[Chart]:
    """A bin holds the lengths above one power of two, up to the next."""

    def samples(result: Result) -> Iterable[tuple[int, float | None, bool]]:
        judged = (record for record in result.records if record.verdict in ("pass", "fail") and record.size)
        return (((record.size - 1).bit_length(), record.used, record.verdict == "fail") for record in judged)

    groups = grouped((result for result in results if result.suite == "attention"), _heading)
    binned = {heading: lines for heading, same in groups.items() if (lines := _bin(same, samples))}
    last = max((place for lines in binned.values() for worst in lines.values() for place in worst), default=0)
    return _charts(binned, lambda _: last, _keys, "up to {} keys")


def by_layer(results: Iterable[Result]) -> list[Chart]:
    def samples(result: Result) -> Iterable[tuple[int, float | None, bool]]:
        stride = -(-len(result.by_layer) // MOST_POINTS)
        return ((layer - layer % stride, used, used > 1) for layer, used in enumerate(result.by_layer))

    layered = (result for result in results if result.by_layer)
    groups = grouped(layered, lambda result: _heading(result, result.group or result.suite))
    binned = {heading: _bin(same, samples) for heading, same in groups.items()}
    return _charts(binned, lambda lines: max(map(max, lines.values())), str, "layer {}")


def _pooled(values: Sequence[float]) -> Sequence[float]:
    stride = -(-len(values) // LARGEST_SIDE)
    return [max(values[start : start + stride]) for start in range(0, len(values), stride)]


def _keys(power: int) -> str:
    unit = min(power // 10, 3)
    return f"{1 << (power - 10 * unit)}{('', 'K', 'M', 'G')[unit]}"


def _heading(result: Result, *more: str) -> tuple[str, bool]:
    layout = "" if result.layout == SINGLE_RANK else result.layout
    return " · ".join(filter(None, (result.hardware, result.target, layout, *more))), result.ran == "emulated"


def _bin(
    results: Iterable[Result], samples: Callable[[Result], Iterable[tuple[int, float | None, bool]]]
) -> dict[str, Worst]:
    lines: dict[str, Worst] = {}
    for result in results:
        for place, used, failed in samples(result):
            worst = lines.setdefault(column(result), {})
            passed, any_failed = worst.get(place, (None, False))
            if not failed and used is not None:
                passed = max(used, passed or 0.0)
            worst[place] = passed, any_failed or failed
    return lines


def _charts(
    binned: dict[tuple[str, bool], dict[str, Worst]],
    last_bin: Callable[[dict[str, Worst]], int],
    name: Callable[[int], str],
    wording: str,
) -> list[Chart]:
    """Those with failures come first."""
    charts = [_chart(*heading, lines, max(1, last_bin(lines)), name, wording) for heading, lines in binned.items()]
    return sorted(charts, key=lambda chart: (not any(line.failures for line in chart.lines), chart.title))


def _chart(
    title: str, emulated: bool, lines: dict[str, Worst], last: int, name: Callable[[int], str], wording: str
) -> Chart:
    def x_of(place: int) -> float:
        return round(LEFT + 8 + place / last * (RIGHT - LEFT - 16), 1)

    def line(dtype: str) -> Line:
        points, failures = [], []
        for place, (used, failed) in sorted(lines[dtype].items()):
            where = f"{dtype}, {wording.format(name(place))}"
            if used is not None:
                points.append(Point(x_of(place), y_of(used), f"{where}: {share(used)}"))
            if failed:
                failures.append(Point(x_of(place), OVER, f"{where}: failed"))
        return Line(dtype, DTYPES.index(dtype) if dtype in DTYPES else len(DTYPES), points, failures)

    ticks = [(x_of(place), name(place)) for place in range(0, last + 1, -(-last // 6))]
    return Chart(title, emulated, ticks, list(map(line, in_dtype_order(lines))))
