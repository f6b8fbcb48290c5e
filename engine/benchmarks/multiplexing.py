"""The worst gap between decoded tokens while a long prompt is prefilled, with and without multiplexing.

On a GPU the model has the shape of Qwen3, with random bf16 weights. On a CPU it is SmolLM2-135M in float32.
docs/reference/benchmarks.md gives the method.
"""

import argparse
import os
import random
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from _common import command_line, positive, refusals
from generation import MOST_ERROR, SHAPES, SMOL, random_prompts, write_qwen3_shape
from torch import Tensor

from trueup.leftovers import scratch_folder
from trueup_engine import Engine

TARGET = 0.5  # of the plain run's worst gap
CONTEXT, OUTPUT = 128, 1024  # of each decoding request


class Run(NamedTuple):
    worst_gap: float
    first_token: float  # of the long prompt
    decoded: int  # tokens of one request meanwhile
    logits: Tensor  # of the long prompt's last token


def run(engine: Engine, tokens: int, requests: int, clock: Callable[[], float]) -> Run:
    *short, long = random_prompts(random.Random(0), [CONTEXT] * requests + [tokens])
    engine.evict()
    decoding = [engine.submit(prompt, max_tokens=OUTPUT, ignore_eos=True) for prompt in short]
    for _ in range(4):
        engine.step()
    times, done, start = [clock()], None, clock()
    request, first_token = engine.submit(long, max_tokens=1, logits_from=tokens - 1), 0.0
    while not done or times[-1] <= start + first_token:
        updates = engine.step()
        now = clock()
        for update in updates:
            if update.request_id == decoding[0]:
                times.append(now)
            elif update.request_id == request:
                done, first_token = update.completion, now - start
    for each in decoding:
        engine.abort(each)
    assert done.logits is not None
    return Run(max(later - earlier for earlier, later in pairwise(times)), first_token, len(times) - 2, done.logits[0])


def compare(path: str | Path, given: argparse.Namespace) -> None:
    on_gpu = given.device != "cpu"
    tokens, clock = given.tokens or (32768 if on_gpu else 1024), time.perf_counter if on_gpu else time.process_time
    room = tokens + given.requests * (CONTEXT + OUTPUT + 256) + 256
    ways: dict[str, dict[str, Any]] = {"plain": {}, "chunks of an eighth": {"step_tokens": tokens // 8}}
    ways |= {f"split_layers={layers}": {"split_layers": layers} for layers in given.layers}
    if on_gpu:
        ways[f"split_layers={given.layers[0]}, one stream"] = {"split_layers": given.layers[0]}
    plain = None
    for name, options in ways.items():
        options = {"step_tokens": room, "split_tokens": min(tokens, 512)} | options
        with Engine(path, given.device, backend=given.backend, pool_tokens=room, **options) as engine:
            if name.endswith("one stream"):
                engine._loop.side = None
            runs = [run(engine, tokens, given.requests, clock) for _ in range(given.repeats + on_gpu)][on_gpu:]
        worst, first_token = max(each.worst_gap for each in runs), min(each.first_token for each in runs)
        plain = plain or min(runs, key=lambda each: each.worst_gap)
        error = max(float((each.logits - plain.logits).norm() / plain.logits.norm()) for each in runs)
        if not error < MOST_ERROR:
            raise SystemExit(f"{name}: the logits differ from the plain run's by {error:.2g} of their size")
        share = worst / plain.worst_gap
        verdict = f", target {'met' if share <= TARGET else 'missed'}" * ("split_layers" in name)
        print(
            f"{name}: worst gap {worst * 1e3:,.0f} ms, {share:.2f} of plain{verdict}; first token after"
            f" {first_token * 1e3:,.0f} ms and {runs[0].decoded} decoded; logits differ by {error:.1e}",
            flush=True,
        )
    print(f"{tokens:,} tokens beside {given.requests} requests, load average {os.getloadavg()[0]:.1f}")


def main() -> None:
    parser = command_line("multiplexing", __doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend")
    parser.add_argument("--shape", choices=SHAPES, default="0.6b", help="on a GPU")
    parser.add_argument("--tokens", type=positive, help="of the long prompt. Default: 32,768, and 1,024 on a CPU")
    parser.add_argument("--requests", type=positive, default=8, help="that decode meanwhile")
    parser.add_argument("--layers", type=positive, nargs="+", default=[1, 4], help="in a slice")
    parser.add_argument("--repeats", type=positive, default=2)
    given = parser.parse_args()
    with refusals(parser), scratch_folder() as folder:
        if given.device != "cpu":
            write_qwen3_shape(folder, SHAPES[given.shape])
        compare(SMOL if given.device == "cpu" else str(folder), given)


if __name__ == "__main__":
    main()
