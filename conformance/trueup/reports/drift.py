"""Error and time that grew since a baseline. Only cases with the same id are compared."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import sqrt
from statistics import median, quantiles
from typing import NamedTuple

from trueup.reports.matrix import column, grouped
from trueup.result_files import Run
from trueup.results import Result
from trueup.words import cell_name, counted, share, some

MOVED_BY, MOVED_AT_LEAST = 1.05, 0.002  # a ratio, and a share of the budget
SIGMAS = 3.5  # of the sign test: one comparison in 4,000 would reach this if cases moved at random
REDRAWN_SIGMAS = 5.0  # with new inputs, the cases of one model move together
JUMPED_BY, JUMPED_AT_LEAST = 2.0, 0.2  # enough for one case alone

SLOWER_BY, MOSTLY_SLOWER_BY = 2.0, 1.25  # the median ratio of times, and its lower quartile
FEWEST_TIMINGS, JITTER_SECONDS = 12, 0.0002
COMPILING_BY, COMPILING_SECONDS = 20.0, 0.1  # on an accelerator, such a case met a cold kernel cache


class Change(NamedTuple):
    subject: str  # a cell or an item
    text: str


class Pair(NamedTuple):
    case: str
    group: str
    before: float
    now: float


Series = tuple[tuple[str, str, str, str], str, str]  # a cell, a suite, and where it ran


def grown_errors(baseline: Sequence[Run], runs: Sequence[Run]) -> Iterator[Change]:
    before, now = _by_series(baseline), _by_series(runs)
    for series in filter(before.__contains__, now):
        pairs = _pairs(before[series], now[series], "used")
        redrawn = _redrawn(series, pairs, baseline, runs)
        groups = [group for group, same in grouped(pairs, lambda pair: pair.group).items() if _grew(same, redrawn)]
        if not groups and not _grew(pairs, redrawn):
            continue
        up = [pair for pair in pairs if _exceeds(pair.now, pair.before)]
        worst = max(up, key=lambda pair: pair.now - pair.before)
        typical = f"{median(pair.before for pair in up):.1%} to {median(pair.now for pair in up):.1%}"
        where = f", clearest in {some(groups)}" if any(groups) else ""
        yield Change(
            _name(series),
            f"{len(up):,} of {counted(len(pairs), 'case')} rose, typically from {typical} of the budget{where}."
            f" Most: {share(worst.before)} to {share(worst.now)} in {worst.case}",
        )


def slowdowns(baseline: Sequence[Run], runs: Sequence[Run]) -> Iterator[Change]:
    earlier = grouped(baseline, _machine)
    for machine, later in grouped(runs, _machine).items():
        if machine is None or machine not in earlier:
            continue
        before, now = _by_series(earlier[machine]), _by_series(later)
        for series in filter(before.__contains__, now):
            pairs = _pairs(before[series], now[series], "seconds")
            if series[2] != "device" or _redrawn(series, pairs, earlier[machine], later):
                continue
            if text := _slowdown(pairs, before[series], now[series]):
                yield Change(_name(series), text)


def _by_series(runs: Iterable[Run]) -> dict[Series, list[Result]]:
    return grouped(
        (result for run in runs for result in run.results),
        lambda result: ((result.hardware, result.target, column(result), result.layout), result.suite, result.ran),
    )


def _name(series: Series) -> str:
    cell, suite, ran = series
    return f"{cell_name(cell)}-{suite}" + (" (emulated)" if ran == "emulated" else "")


def _pairs(before: Iterable[Result], now: Iterable[Result], measure: str) -> list[Pair]:
    """Of repeated runs, the worst error and the best time count."""
    pick = max if measure == "used" else min

    def passed(results: Iterable[Result]) -> dict[tuple[str, str], float]:
        values = defaultdict(list)
        for result in results:
            for record in result.records:
                if record.verdict == "pass" and (value := getattr(record, measure)) is not None:
                    values[record.case, result.group].append(value)
        return {key: pick(each) for key, each in values.items()}

    earlier = passed(before)
    return [Pair(*key, earlier[key], value) for key, value in passed(now).items() if key in earlier]


def _exceeds(larger: float, smaller: float, ratio: float = MOVED_BY, step: float = MOVED_AT_LEAST) -> bool:
    return larger > smaller * ratio and larger - smaller >= step


def _redrawn(series: Series, pairs: Iterable[Pair], *sides: Iterable[Run]) -> bool:
    """A kernel case's id fixes its inputs. In the other suites the run's seed has a say too."""
    seeds = {run.environment.get("seed") for runs in sides for run in runs}
    return (len(seeds) > 1 or None in seeds) and not all(pair.case.startswith(f"{series[1]}:") for pair in pairs)


def _grew(pairs: Sequence[Pair], redrawn: bool) -> bool:
    """A sign test: a new order of summation moves as many cases down as up, while a new rounding moves them up."""
    up = sum(_exceeds(pair.now, pair.before) for pair in pairs)
    down = sum(_exceeds(pair.before, pair.now) for pair in pairs)
    if redrawn:
        return up - down > REDRAWN_SIGMAS * sqrt(up + down)
    jumped = any(_exceeds(pair.now, pair.before, JUMPED_BY, JUMPED_AT_LEAST) for pair in pairs)
    return jumped or up - down > SIGMAS * sqrt(up + down)


def _machine(run: Run) -> tuple[object, ...] | None:
    environment = run.environment
    devices = sorted(device["name"] for device in environment.get("devices", ()))
    return (environment["cpu"], environment.get("cores"), *devices) if environment.get("cpu") else None


def _slowdown(pairs: Sequence[Pair], before: Sequence[Result], now: Sequence[Result]) -> str | None:
    pairs = [pair for pair in pairs if pair.before]
    if now[0].hardware != "cpu":
        pairs = [pair for pair in pairs if not _exceeds(pair.now, pair.before, COMPILING_BY, COMPILING_SECONDS)]
    if len(pairs) < FEWEST_TIMINGS or median(pair.now - pair.before for pair in pairs) < JITTER_SECONDS:
        return None
    lower, middle, _ = quantiles((pair.now / pair.before for pair in pairs), n=4)
    # The time outside the kernel is the same work in both runs, so it tells how much busier the machine was.
    busier = max(1.0, _overhead(now) / _overhead(before)) if _overhead(before) > 0 else 1.0
    if middle < SLOWER_BY * busier or lower < MOSTLY_SLOWER_BY * busier:
        return None
    return f"{counted(len(pairs), 'case')} took a median of {middle:.1f} times as long, on a like machine"


def _overhead(results: Sequence[Result]) -> float:
    """Seconds per case."""
    timed = [result for result in results if result.records]
    outside = [(each.seconds - sum(record.seconds for record in each.records)) / len(each.records) for each in timed]
    return median(outside) if outside else 0.0
