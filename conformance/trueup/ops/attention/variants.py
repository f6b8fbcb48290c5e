"""Known ways to get attention wrong, each as a change to the reference's inputs or result."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from trueup.budgets.core import Expected
from trueup.ops.attention.problem import AttentionProblem, Sequence
from trueup.ops.attention.rescaling import unscaled_variants
from trueup.precision import Precision

Answer = dict[str, Expected]
Change = Callable[[Sequence], Sequence]


def variants(problem: AttentionProblem, precision: Precision) -> Iterator[tuple[str, Callable[[], Answer]]]:
    """What a kernel would be doing, and how to compute the answer that it would then give."""

    def changed(change: Change) -> Callable[[], Answer]:
        return lambda: problem.expected_of(map(change, problem.sequences()), precision)

    for mistake, options in _option_mistakes(problem):
        yield mistake, changed(_with_options(options))
    for mistake, change in _input_mistakes(problem):
        yield mistake, changed(change)
    yield from unscaled_variants(problem, precision)
    if problem.case.lse:
        right = dict(problem.expected(precision))
        lse = right["lse"]
        in_base_2 = Expected(lse.value / math.log(2), lse.spread / math.log(2), lse.dtype)
        yield "returns the LSE in base 2, not as a natural logarithm", lambda: right | {"lse": in_base_2}
        if problem.case.sinks:
            sinkless = changed(_with_options({"sinks": None}))
            yield "leaves the sink out of the LSE", lambda: right | {"lse": sinkless()["lse"]}


def _with_options(changes: dict[str, Any]) -> Change:
    return lambda sequence: sequence._replace(options=replace(sequence.options, **changes))


def _option_mistakes(problem: AttentionProblem) -> Iterator[tuple[str, dict[str, Any]]]:
    options, dk = problem.options, problem.case.dk
    scale, window, chunk, cap, sinks = options.scale, options.window, options.chunk, options.softcap, options.sinks
    if window:
        yield "ignores the sliding window", {"window": None}
        yield "makes the sliding window one key too long", {"window": window + 1}
        if window > 1:
            yield "makes the sliding window one key too short", {"window": window - 1}
    if chunk:
        yield "ignores the chunk", {"chunk": None}
        yield "treats the chunk as a sliding window", {"chunk": None, "window": min(chunk, window or chunk)}
    if problem.case.tree:
        yield "ignores the tree mask", {"tree_mask": None}
    if not options.causal:
        if all(new <= keys for new, keys in problem.case.requests):
            yield "ignores causal=False", {"causal": True}
    elif not (window or chunk or problem.case.tree):
        yield "applies no causal mask", {"causal": False}
    if cap:
        yield "ignores the softcap", {"softcap": None}
        yield "applies the softcap before the scale", {"softcap": cap * scale}
    if sinks is not None:
        yield "ignores the sinks", {"sinks": None}
        yield "multiplies the sinks by the scale", {"sinks": sinks * scale}
        yield "takes the sinks as base-2 logits", {"sinks": sinks * math.log(2)}
        yield "gives every head the first head's sink", {"sinks": np.full_like(sinks, sinks[0])}
        for times in (2, 3, 4, 8):
            yield f"counts the sink {times} times, as if once per split", {"sinks": sinks + math.log(times)}
        if cap:
            yield "applies the softcap to the sinks", {"sinks": cap * np.tanh(sinks / cap)}
    if options.k_scale is not None and options.v_scale is not None:
        both = {"k_scale": options.k_scale, "v_scale": options.v_scale}
        yield "ignores k_scale and v_scale", dict.fromkeys(both)
        yield "swaps k_scale and v_scale", {"k_scale": options.v_scale, "v_scale": options.k_scale}
        yield "uses k_scale for the values too", {"v_scale": options.k_scale}
        yield "divides by the KV scales", {name: 1 / value for name, value in both.items()}
        firsts = {name: np.full_like(value, value[0]) for name, value in both.items()}
        yield "uses the first head's KV scales for every head", firsts
        for name, value in both.items():
            yield f"ignores {name}", {name: None}
            yield f"applies {name} twice", {name: value * value}
            yield f"uses the first head's {name} for every head", {name: firsts[name]}
    yield "ignores `scale` and uses 1/sqrt(dk)", {"scale": 1 / math.sqrt(dk)}
    yield "applies no scale", {"scale": 1.0}
    yield "applies the scale twice", {"scale": scale * scale}
    yield "uses exp2 without multiplying the scores by log2(e)", {"scale": scale * math.log(2)}
    yield "multiplies the scores by log2(e) but uses exp", {"scale": scale / math.log(2)}


def _input_mistakes(problem: AttentionProblem) -> Iterator[tuple[str, Change]]:
    case = problem.case

    def keys(which: Callable[[int], slice]) -> Change:
        return lambda s: s._replace(k=s.k[which(len(s.q))], v=s.v[which(len(s.q))])

    def interleaved_heads(s: Sequence) -> Sequence:
        heads = np.arange(case.q_heads) % case.kv_heads
        scales = {name: getattr(s.options, name) for name in ("k_scale", "v_scale")}
        by_head: dict[str, Any] = {name: value[heads] for name, value in scales.items() if value is not None}
        return Sequence(s.q, s.k[:, heads], s.v[:, heads], replace(s.options, **by_head))

    def leading_channels(width: int) -> Change:
        return lambda s: s._replace(q=s.q[..., :width], k=s.k[..., :width])

    yield "counts query positions from 0, not from the end of the cached prefix", keys(lambda new: slice(new))
    yield "ignores the cached prefix", keys(lambda new: slice(-new, None))
    if case.kv_heads > 1 and case.group > 1:
        yield "gives query head h the KV head h % kv_heads", interleaved_heads
    if case.v_size < case.dk and not case.latent:
        yield "takes the values from k_cache", lambda s: s._replace(v=s.k[..., : case.v_size])
    for width in dict.fromkeys((1 << (case.dk.bit_length() - 1), case.v_size, 128, 256)):
        if width < case.dk:
            yield f"uses only the first {width} of the {case.dk} channels of q and k", leading_channels(width)
