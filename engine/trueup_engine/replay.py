"""Graph replay: steps of one token per request are padded to a few fixed shapes, each with static buffers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trueup_engine.layers import Pass
from trueup_engine.runner import Runner, StepBuffers
from trueup_engine.step import Step
from trueup_engine.trace import Recorder

_LEAST_PAGES = 16


def bucket_of(requests: int, pages: int) -> tuple[int, int]:
    """Requests go up to 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ...; the page table's width to 16, 64, 256, ..."""
    rows = 1 << (requests - 1).bit_length()
    if rows >= 32 and requests <= rows * 3 // 4:
        rows = rows * 3 // 4
    width = _LEAST_PAGES
    while width < pages:
        width *= 4
    return rows, width


@dataclass
class _Bucket:
    buffers: StepBuffers
    frozen: Pass  # from the first step of this shape; later steps only refill its buffers
    graph: tuple[torch.cuda.CUDAGraph, Tensor] | None = None


class Replay:
    """Wraps `Runner.hidden`. A shape is captured when it first occurs.

    On a CPU, or under a trace, the first step's pass is run again in place of a graph. That freezes what a capture
    would freeze, so a plan that keeps a length outside its buffers goes stale here too. A backend that does not claim
    to be capturable (on a CPU only) gets the padding and the static buffers, but its current plan.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.buckets: dict[tuple[int, int], _Bucket] = {}
        self._memory = torch.cuda.graph_pool_handle() if runner.device.type == "cuda" else None

    def hidden(self, step: Step, record: Recorder | None) -> Tensor:
        """The result has padding rows, and is valid until the next call."""
        if not step.single_tokens:
            return self.runner.hidden(step, record)
        shape = rows, width = bucket_of(len(step.q_lens), max(table.shape[1] for table in step.page_tables.values()))
        padded = step.pad(rows, rows, width)
        if shape in self.buckets:
            current = self.runner.prepare(padded, self.buckets[shape].buffers)
            if not current.backend.capturable:
                self.buckets[shape].frozen = current
        else:
            buffers = StepBuffers(self.runner.device, static=True)
            self.buckets[shape] = _Bucket(buffers, self.runner.prepare(padded, buffers))
        bucket = self.buckets[shape]
        if bucket.graph is not None and record is None:
            graph, hidden = bucket.graph
            graph.replay()
            return hidden
        # This run also compiles the kernels. The capture after it executes nothing, so no step runs twice.
        hidden = self.runner.model(replace(bucket.frozen, record=record))
        if self._memory is not None and bucket.graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
                captured = self.runner.model(bucket.frozen)
            bucket.graph = graph, captured
        return hidden
