"""Each property: fixed workloads, a strategy for more, and how to tell that its variation really happened."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from types import MappingProxyType
from typing import Any

from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from trueup.invariance.driving import Served, serve
from trueup.invariance.workloads import Ask, Workload, window_pages


@dataclass(frozen=True)
class Property:
    variation: str  # the subject of "... changed request 2"
    evidence: str  # what `happened` looks for
    happened: Callable[[Workload, Served], bool]
    fixed: tuple[Workload, ...]
    strategy: SearchStrategy[Workload]
    exact: bool = False  # compares sampled tokens on the exact model, not logits
    with_snapshots: tuple[Workload, ...] = ()  # in place of `fixed`, for a recurrent model
    serve: Callable[..., Served] = serve


def _chunked(workload: Workload, served: Served) -> bool:
    return len(served.steps) > sum(ask.output for ask in workload.asks)


def _paged(workload: Workload, served: Served) -> bool:
    return {step.page_size for step in served.steps} == {workload.page_size} != {Workload.page_size}


def _hit(workload: Workload, served: Served) -> bool:
    return any(served.hits)


def _hit_behind_window(workload: Workload, served: Served) -> bool:
    return max(served.hits) > window_pages(workload.window, workload.page_size) * workload.page_size


def _reused_after_eviction(workload: Workload, served: Served) -> bool:
    first = next((index for index, pages in enumerate(served.evicted) if pages), len(served.evicted))
    return any(served.hits[first:])


def _batched(workload: Workload, served: Served) -> bool:
    return any(step.requests > 1 for step in served.steps)


def _replayed(workload: Workload, served: Served) -> bool:
    """A padded step in a bucket that was used before, and left for another."""
    visits = [list(steps) for bucket, steps in groupby(served.steps, lambda step: step.bucket) if bucket]
    buckets = [visit[0].bucket for visit in visits]
    return any(
        any(step.padding for step in visit) and any(other != visit[0].bucket for other in buckets[first:index])
        for index, visit in enumerate(visits)
        for first in [buckets.index(visit[0].bucket)]
    )


def _preempted(workload: Workload, served: Served) -> bool:
    return any(completion.preemptions for completion in served.completions.values())


def _mixed(workload: Workload, served: Served) -> bool:
    return _batched(workload, served) and (_hit(workload, served) or _preempted(workload, served))


def _maybe(least: int, most: int) -> SearchStrategy[int | None]:
    return st.none() | st.integers(least, most)


def _asks(least: int, most: int, **fields: SearchStrategy[Any]) -> SearchStrategy[tuple[Ask, ...]]:
    usual = {"length": st.integers(1, 48), "output": st.integers(1, 6)}
    return st.lists(st.builds(Ask, **usual | fields), min_size=least, max_size=most).map(tuple)


def _workloads(asks: SearchStrategy[tuple[Ask, ...]], **fields: SearchStrategy[Any]) -> SearchStrategy[Workload]:
    return st.builds(Workload, asks, window=st.sampled_from([8, 5, 1, 17, 33]), **fields)


_ON, _AT_ONCE = st.just(True), st.just(0)
_SMALL_PAGES = st.sampled_from([4, 1, 3, 2, 7, 16])
_RELATED = MappingProxyType({"shared": st.integers(4, 54), "parent": st.integers(1, 3), "edit": _maybe(0, 40)})
_LONG = st.integers(8, 48)
_SAMPLING = st.fixed_dictionaries(
    {"temperature": st.sampled_from([1.0, 0.0, 0.6, 2.0])},
    optional={
        "top_k": st.sampled_from([5, 40]),
        "top_p": st.sampled_from([0.5, 0.9]),
        "min_p": st.just(0.1),
        "repetition_penalty": st.just(1.5),
        "frequency_penalty": st.just(0.75),
        "presence_penalty": st.just(-2.0),
    },
).map(lambda chosen: tuple(chosen.items()))


@st.composite
def _waves(draw: st.DrawFn) -> tuple[Ask, ...]:
    """Many requests, then few, then as many as fill the first wave's bucket in part."""
    bucket = draw(st.sampled_from([4, 8]))
    sizes = (st.integers(bucket // 2 + 1, bucket), st.integers(1, 2), st.integers(bucket // 2 + 1, bucket - 1))
    asks: list[Ask] = []
    for size in map(draw, sizes):
        lengths = draw(st.lists(st.integers(1, 24), min_size=size, max_size=size))
        asks += _wave(*lengths, output=draw(st.integers(2, 4)))
    return tuple(asks)


def _wave(*lengths: int, output: int = 2) -> tuple[Ask, ...]:
    return (*(Ask(length, output, pause=0) for length in lengths[:-1]), Ask(lengths[-1], output))


def everything(**fields: SearchStrategy[Any]) -> SearchStrategy[Workload]:
    timing = {"pause": st.integers(0, 4), "evict": st.integers(0, 3), "abort_after": st.none() | _maybe(1, 8)}
    return _workloads(
        _asks(2, 6, **_RELATED, **timing, **fields),
        page_size=_SMALL_PAGES,
        step_tokens=_maybe(4, 24),
        spare_pages=_maybe(0, 6),
        spare_window_pages=_maybe(0, 6),
        prefix_cache=_ON,
        graphs=st.booleans(),
    )


_CHUNKING = Property(
    "cutting prompts into chunks",
    "a prompt took several steps",
    _chunked,
    # The last chunk is one token, which looks like decoding.
    (Workload((Ask(23, 2, scored=True),), step_tokens=11),),
    _workloads(_asks(1, 2, length=_LONG, scored=st.booleans()), step_tokens=st.integers(1, 17)),
)
_PAGE_SIZE = Property(
    "the page size",
    "the steps had pages of an unusual size",
    _paged,
    tuple(Workload((Ask(13, 2, scored=True),), page_size=size) for size in (1, 7, 256)),
    _workloads(_asks(1, 2, scored=st.booleans()), page_size=st.sampled_from([1, 2, 3, 5, 7, 13, 33, 64, 256])),
)
_PREFIX_HITS = Property(
    "reusing a cached prefix",
    "a request began with cached tokens",
    _hit,
    (
        # A second turn that reuses generated tokens, and a prompt that differs in the last token of its second page.
        Workload(
            (Ask(11, 2), Ask(17, shared=13), Ask(14, shared=14, edit=7)), window=17, page_size=4, prefix_cache=True
        ),
    ),
    _workloads(_asks(2, 4, length=_LONG, **_RELATED), page_size=_SMALL_PAGES, prefix_cache=_ON),
)
_WINDOW_POOL = Property(
    "recycling the window pool under a cached prefix",
    "a cached prefix was longer than the window's pages",
    _hit_behind_window,
    (
        # The second hit would end where the window's pages have been recycled.
        Workload(
            (Ask(18), Ask(20, 2, shared=18), Ask(7, shared=6)),
            window=5,
            page_size=2,
            spare_window_pages=3,
            prefix_cache=True,
        ),
    ),
    _workloads(
        _asks(2, 4, length=st.integers(24, 48), shared=st.integers(16, 54), parent=st.integers(1, 2)),
        page_size=st.integers(1, 5),
        spare_window_pages=st.integers(0, 8),
        prefix_cache=_ON,
    ),
)
_EVICTION = Property(
    "reusing what aborts and eviction left of a prefix",
    "a request began with cached tokens after pages were evicted",
    _reused_after_eviction,
    (
        # Abort in mid-prompt, reuse, evict, let a stranger take the freed pages, and reuse again.
        Workload(
            (
                Ask(24, abort_after=1),
                Ask(21, shared=21),
                Ask(8, evict=2),
                Ask(22, shared=22, parent=2),
            ),
            window=33,
            page_size=4,
            step_tokens=14,
            prefix_cache=True,
        ),
    ),
    _workloads(
        _asks(2, 5, length=_LONG, evict=st.integers(1, 4), abort_after=_maybe(1, 3), **_RELATED),
        page_size=st.integers(1, 5),
        step_tokens=_maybe(5, 20),
        spare_pages=_maybe(0, 4),
        prefix_cache=_ON,
    ),
    # A hit needs a snapshot too. Here the evictions take the first request's, and the aborted one's serves twice.
    with_snapshots=(
        Workload(
            (Ask(9), Ask(24, abort_after=1), Ask(21, shared=21, evict=1), Ask(15, 2, shared=14, evict=1)),
            page_size=4,
            step_tokens=14,
            prefix_cache=True,
        ),
    ),
)
_BATCH_MATES = Property(
    "sharing steps with other requests",
    "a step held several requests",
    _batched,
    (Workload((Ask(19, 3, pause=0), Ask(2, 2, pause=1), Ask(9, 2, scored=True))),),
    _workloads(_asks(2, 6, scored=st.booleans(), pause=st.integers(0, 3))),
)
_GRAPH_PADDING = Property(
    "padding and replaying steps",
    "a padded step was replayed in a bucket that had been left for another",
    _replayed,
    (Workload((*_wave(9, 3, 14, 6), *_wave(5), *_wave(2, 17, 10)), page_size=4, graphs=True),),
    _workloads(_waves(), page_size=_SMALL_PAGES, graphs=_ON),
)
_PREEMPTION = Property(
    "preemption",
    "a request was preempted",
    _preempted,
    (Workload((Ask(6, 4, pause=0), Ask(5, 4, scored=True)), page_size=2, spare_pages=3),),
    _workloads(
        _asks(2, 4, length=st.integers(1, 16), output=st.integers(4, 12), scored=st.booleans(), pause=_AT_ONCE),
        page_size=st.integers(1, 5),
        spare_pages=st.integers(0, 6),
        spare_window_pages=_maybe(0, 4),
        prefix_cache=st.booleans(),
    ),
)
_COMBINED = Property(
    "chunks, batches, prefix hits, aborts, replay and small pools together",
    "a step held several requests, and one was preempted or began with cached tokens",
    _mixed,
    (
        Workload(
            (Ask(10, 3, pause=1), Ask(9, 3, shared=7, pause=0), Ask(4, 2)),
            window=5,
            page_size=3,
            step_tokens=8,
            spare_pages=3,
            prefix_cache=True,
            graphs=True,
        ),
    ),
    everything(scored=st.booleans()),
)
_SEEDED = Property(
    "serving seeded requests together",
    "a step held several requests",
    _batched,
    (
        Workload(
            (
                Ask(3, 3, pause=0, sampling=(("temperature", 1.0), ("top_k", 5), ("presence_penalty", -2.0))),
                Ask(2, 3, sampling=(("temperature", 2.0), ("top_p", 0.9))),
            ),
            page_size=1,
            spare_pages=2,
        ),
    ),
    everything(length=st.integers(1, 16), sampling=_SAMPLING),
    exact=True,
)

PROPERTIES = MappingProxyType(
    {
        "chunking": _CHUNKING,
        "page-size": _PAGE_SIZE,
        "prefix-hits": _PREFIX_HITS,
        "window-pool": _WINDOW_POOL,
        "eviction": _EVICTION,
        "batch-mates": _BATCH_MATES,
        "graph-padding": _GRAPH_PADDING,
        "preemption": _PREEMPTION,
        "combined": _COMBINED,
        "sampling": _SEEDED,
    }
)
