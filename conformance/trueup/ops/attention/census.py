"""Measures which keys a query really reads, and how much weight they get, by marking their values."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from trueup.contract import Outputs, Problem
from trueup.ops.attention.contents import STAIRS
from trueup.ops.attention.problem import AttentionProblem
from trueup.precision import Precision
from trueup_reference.softmax_attention import attention_blocks, positions, visibility

Call = Callable[[Problem], Outputs]
MOST_PROBES = 12
# Where an unscaled cast, or a flush of subnormals, loses weights.
_FLUSHES = ((2.0**-10, "e4m3"), (2.0**-17, "e5m2"), (2.0**-14, "fp16 and flushed its subnormals"))


def misread_keys(problem: AttentionProblem, precision: Precision, call: Call) -> str | None:
    """Names the keys that one query loses, adds or repeats."""
    census = AttentionProblem(replace(problem.case, scores="equal", values="census"))
    used = census.used(call(census), precision)["out"]
    if used.max() <= 1:
        return None
    token, head, channel = map(int, np.unravel_index(used.argmax(), used.shape))
    request, query = census.query_of(token)
    (new, keys), own = census.case.batch[request], census.paging.slots[request]
    seen = own[visibility(new, keys, census.options_of(request), slice(query, query + 1))[0]]

    slots = _suspects(census, own, seen, head // census.case.group, channel)
    readings = _readings(census, slots, (token, head), call)
    if not np.isfinite(readings).all():
        return None
    due = np.isin(slots, seen)
    read = readings > readings.max(initial=0) / 20
    if not read.any():
        return None
    unit = np.percentile(readings[read], 25, method="lower")  # what a key that is read once shows
    counts = np.rint(readings / unit)
    if counts.min() < 0 or np.abs(readings / unit - counts).max() > 0.2:
        return None  # the outputs are no sums of marks
    position = query if census.case.cross else _positions(census, request)[keys - new + query]
    subject = f"the query at position {position:,}"
    subject += f" of request {request}" if len(census.case.batch) > 1 else ""
    more = "" if len(slots) == len(census.v_pool) else ", among the keys probed"
    clauses = [
        f"{verb} {_name_slots(census, request, query, slots[which], explain=verb == 'also reads')}{suffix}"
        for verb, which, suffix in (
            ("also reads", read & ~due, ""),
            ("misses", due & ~read, ""),
            ("counts", due & (counts > 1), " more than once"),
        )
        if which.any()
    ]
    return f"{subject} {', and '.join(clauses)}{more}" if clauses else None


def misweighted_keys(problem: AttentionProblem, outputs: Outputs, precision: Precision, call: Call) -> str | None:
    """Names a few keys whose weight is wrong, in a census with scores."""
    used = problem.used(outputs, precision)["out"]
    if problem.case.values != "census" or not 1 < used.max() < np.inf:
        return None
    token, head, channel = map(int, np.unravel_index(used.argmax(), used.shape))
    request, _ = problem.query_of(token)
    own = problem.paging.slots[request]
    for keys in _probe_sized(problem, _marking(problem, own, head // problem.case.group, channel))[:MOST_PROBES]:
        probe = problem.marking(own[keys], keep_scores=True)
        readings, right = call(probe)["out"], probe.expected(precision)["out"]
        wrong = np.flatnonzero(right.used(readings)[token, head, : len(keys)] > 2)
        if len(wrong) > 4:
            break
        if len(wrong) and len(own) > problem.case.v_size and (due := right.value[token, head, wrong[0]]):
            ratio = readings[token, head, wrong[0]] / due
            return f"key {keys[wrong[0]]} is read, but gets {ratio:.2g} times its weight, as if its score were wrong"
    return None


def _probe_sized(problem: AttentionProblem, slots: np.ndarray) -> list[np.ndarray]:
    """One probe marks as many slots as the values have channels."""
    return np.split(slots, range(problem.case.v_size, len(slots), problem.case.v_size))


def _marking(census: AttentionProblem, own: np.ndarray, kv_head: int, channel: int) -> np.ndarray:
    """The keys of a request that mark this channel."""
    return np.flatnonzero(census.v_pool[:, kv_head, channel].float().numpy()[own])


def _suspects(census: AttentionProblem, own: np.ndarray, seen: np.ndarray, kv_head: int, channel: int) -> np.ndarray:
    """Every slot of a small pool. In a large one, the edges and the keys that mark the wrong channel."""
    most = MOST_PROBES * census.case.v_size
    if len(census.v_pool) <= most:
        return np.arange(len(census.v_pool))
    first, last = (int(np.flatnonzero(own == slot)[0]) for slot in seen[[0, -1]])
    edges = [own[max(0, edge - 32) : edge + 33] for edge in (first, last)]
    page_end = (own[-1] // census.case.page_size + 1) * census.case.page_size
    marking = own[_marking(census, own, kv_head, channel)]
    slots = np.concatenate([*edges, np.arange(own[-1], page_end), marking])
    return slots[np.sort(np.unique(slots, return_index=True)[1])][:most]


def _readings(problem: AttentionProblem, slots: np.ndarray, row: tuple[int, int], call: Call) -> np.ndarray:
    """For each slot, a number proportional to its weight in one row."""
    parts = _probe_sized(problem, slots)
    return np.concatenate([call(problem.marking(part))["out"][row][: len(part)] for part in parts])


def _positions(problem: AttentionProblem, request: int) -> np.ndarray:
    return positions(*problem.case.batch[request], problem.options_of(request).tree_mask)


def _name_slots(problem: AttentionProblem, request: int, query: int, slots: np.ndarray, *, explain: bool) -> str:
    own = problem.paging.slots[request]
    keys = np.flatnonzero(np.isin(own, slots))
    if len(keys):
        return _name_keys(keys) + (f", {_why_hidden(problem, request, query, keys)}" if explain else "")
    for other, theirs in enumerate(problem.paging.slots):
        if len(keys := np.flatnonzero(np.isin(theirs, slots))):
            return f"{_name_keys(keys)} of request {other}"
    in_last_page = slots[0] // problem.case.page_size == own[-1] // problem.case.page_size
    place = "past the request's end in its last page" if in_last_page else "in pages that no request uses"
    return f"{len(slots)} slot{'s' * (len(slots) > 1)} {place}"


def _name_keys(keys: np.ndarray) -> str:
    runs = np.split(keys, np.flatnonzero(np.diff(keys) > 1) + 1)
    named = ", ".join(f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:3])
    return f"key{'s' * (len(keys) > 1)} {named}{' and more' * (len(runs) > 3)}"


def _why_hidden(problem: AttentionProblem, request: int, query: int, keys: np.ndarray) -> str:
    case, options, position = problem.case, problem.options_of(request), _positions(problem, request)
    prefix = len(position) - case.batch[request][0]
    own, key = position[prefix + query], keys[0]
    if options.tree_mask is not None and key >= prefix and not options.tree_mask[query, key - prefix]:
        return "which the tree mask hides"
    if position[key] > own:
        return "in its future"
    if case.window and (gap := own - case.window + 1 - position[key]) > 0:
        return f"{'up to ' * (len(keys) > 1)}{gap} before its sliding window"
    return "in an earlier chunk"


def flushed_weights(problem: AttentionProblem, call: Call) -> str | None:
    """Finds the size below which weights vanish, on a staircase of cached keys."""
    new = max(new for new, _ in problem.case.requests)
    stairs = AttentionProblem(
        replace(
            problem.case,
            requests=((new, new + 2 * STAIRS),),
            copies=1,
            scores="staircase",
            values="census",
            causal=True,
            cross=False,
            window=None,
            chunk=None,
            softcap=None,
            sinks=False,
        )
    )
    steps = min(STAIRS - 4, stairs.case.v_size)  # the lowest steps may honestly vanish
    readings = call(stairs.marking(stairs.paging.slots[0][:steps], keep_scores=True))["out"][0, 0, :steps]
    weights = next(attention_blocks(*stairs.sequence(0))).weights[0, 0, :steps]
    kept = int(np.count_nonzero(readings))
    if not 1 < kept < steps or readings[kept:].any():
        return None
    smallest_kept, largest_lost = weights[kept - 1 : kept + 1] / weights[0]
    said = f"small softmax weights vanish: one of {largest_lost:.1e} times the row's largest counts as 0"
    for threshold, cast in _FLUSHES:
        if largest_lost / 1.5 <= threshold <= smallest_kept * 1.5:
            return f"{said}, as if the kernel cast the unscaled weights to {cast}"
    return said
