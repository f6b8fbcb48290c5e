"""Graph replay: steps with few tokens per request are padded to a few fixed shapes, each with static buffers."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from trueup_engine.graphs import Graph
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
    frozen: Pass | None = None  # the captured one; later steps only refill its buffers
    graph: Graph | None = None


class Replay:
    """Wraps `Runner.hidden`. A shape is captured when it first occurs.

    Under a trace the captured pass is run again in place of its graph, so a plan that keeps a length outside its
    buffers goes stale there too. A backend that does not claim to be capturable gets the padding and the static
    buffers, but its current plan.
    """

    def __init__(self, runner: Runner, most_tokens: int = 1) -> None:
        """Steps in which a request brings more than `most_tokens` run eagerly."""
        self.runner = runner
        self.most_tokens = most_tokens
        self.graphs = runner.decode_backend.graphs(runner.device)
        self.buckets: dict[tuple[int, int, int], _Bucket] = {}

    def hidden(self, step: Step, record: Recorder | None, token_ids: Tensor | None = None) -> Tensor:
        """The result has padding rows, and is valid until the next call. `token_ids`, if given, replace the step's."""
        if not step.single_tokens and step.q_lens.max() > self.most_tokens:
            return self.runner.hidden(step, record, token_ids)
        shape, model = self._shape(step), self.runner.model
        if shape not in self.buckets:
            self.buckets[shape] = _Bucket(StepBuffers(self.runner.device, static=True))
        bucket = self.buckets[shape]
        current = self.runner.prepare(step.pad(*shape), bucket.buffers)
        current.feed(token_ids)
        if not current.backend.capturable:
            return model(replace(current, record=record))
        if (arguments := self.runner.host_arguments(current)) is None:
            return self.runner.hidden(step, record, token_ids)
        if bucket.graph and record is None:
            return bucket.graph(arguments)
        bucket.frozen = bucket.frozen or current
        # This run also compiles the kernels. The capture after it executes nothing, so no step runs twice.
        hidden = model(replace(current if arguments else bucket.frozen, record=record))
        bucket.graph = bucket.graph or self.graphs.capture(partial(model, bucket.frozen))
        return hidden

    def _shape(self, step: Step) -> tuple[int, int, int]:
        """Rows, requests and pages. With several tokens each, a padding request is kept to own the padding rows."""
        pages = max(table.shape[1] for table in step.page_tables.values())
        requests, width = bucket_of(len(step.q_lens) + (not step.single_tokens), pages)
        return requests * (1 if step.single_tokens else self.most_tokens), requests, width
