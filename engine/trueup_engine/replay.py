"""Graph replay: steps with few tokens per request are padded to a few fixed shapes, each with static buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from trueup_engine.graphs import Graph, Reruns
from trueup_engine.layers import Pass
from trueup_engine.parallel.journal import Journal
from trueup_engine.powers import power_of_two
from trueup_engine.runner import Runner, StepBuffers
from trueup_engine.step import Step
from trueup_engine.trace import Recorder

_LEAST_PAGES = 16
_MANY_REQUESTS = 8  # with fewer, padding rows cost too little for another graph

Forward = Callable[[Sequence[Pass], bool], Tensor]  # the flag: whether to trace


def bucket_of(requests: int, pages: int) -> tuple[int, int]:
    """Requests go up to 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ...; the page table's width to 16, 64, 256, ..."""
    rows = power_of_two(requests)
    if rows >= 32 and requests <= rows * 3 // 4:
        rows = rows * 3 // 4
    width = _LEAST_PAGES
    while width < pages:
        width *= 4
    return rows, width


@dataclass
class Bucket:
    buffers: list[StepBuffers]
    frozen: list[Pass] | None = None  # the captured ones; later steps only refill their buffers
    graph: Graph | None = None
    chooser: Graph | None = None  # of a head start's rows


Feed = Callable[[Step, Pass, Bucket], object]  # completes a padded step's inputs, on the device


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
        self.journal = Journal(None)  # one of several ranks puts its own here
        self.graphs = runner.decode_backend.graphs(runner.device)
        self.buckets: dict[tuple[Any, ...], Bucket] = {}

    def hidden(self, step: Step, record: Recorder | None) -> Tensor:
        """The result has padding rows, and is valid until the next call."""
        if (shape := self.shape([step])) is None:
            return self.runner.hidden(step, record)
        model = self.runner.model

        def forward(passes: Sequence[Pass], traced: bool) -> Tensor:
            return model(replace(passes[0], record=record) if traced else passes[0])

        return self.run([step.pad(*shape)], forward, traced=bool(record))

    def start(self, step: Step, feed: Feed) -> Tensor:
        """`hidden`, for a step of decoding requests with inputs that only the device knows yet."""
        shape, model = self.shape([step]), self.runner.model
        assert shape
        return self.run([step.pad(*shape)], lambda passes, _: model(passes[0]), feed, traced=False)

    def forget(self) -> None:
        """Drop the graphs, before a tensor that they read is replaced. Their memory pool goes with them."""
        self.buckets.clear()
        if not isinstance(self.graphs, Reruns):
            self.graphs = self.runner.decode_backend.graphs(self.runner.device)

    def shape(self, steps: Sequence[Step]) -> tuple[int, int, int] | None:
        """Rows, requests and pages that hold any of these steps, if all can be replayed.

        With several tokens each, a padding request is kept to own the padding rows, if there are any. It costs a row
        only where one step is full and another is not: kernels are tuned for round numbers of rows.
        """
        longest = max(step.longest_query for step in steps)
        if longest > self.most_tokens or any(step.eager for step in steps):
            return None
        pages = max(table.shape[1] for step in steps for table in step.page_tables.values())
        requests, width = bucket_of(max(len(step.q_lens) for step in steps), pages)
        if longest <= 1:
            return requests, requests, width
        rows = requests * self.most_tokens
        if requests >= _MANY_REQUESTS and max(step.rows for step in steps) < 2 * requests < rows:  # few have drafts
            return 2 * requests, requests + 1, width
        full = [step.rows == rows for step in steps]
        return (rows, requests, width) if all(full) else (rows + any(full), requests + 1, width)

    def run(self, steps: Sequence[Step], forward: Forward, feed: Feed | None = None, *, traced: bool) -> Tensor:
        """For steps that are padded to one shape. Besides their passes, `forward` reads only what that shape fixes."""
        runner, table = self.runner, next(iter(steps[0].page_tables.values()))
        key = steps[0].rows, *table.shape, *(step.manner for step in steps)
        if key not in self.buckets:
            self.buckets[key] = Bucket([StepBuffers(runner.device, static=True) for _ in steps])
        bucket = self.buckets[key]
        current = list(map(runner.prepare, steps, bucket.buffers))
        if feed:
            feed(steps[0], current[0], bucket)
        arguments = runner.host_arguments(current) if all(each.backend.capturable for each in current) else None
        if arguments is None:
            return forward(current, traced)
        if bucket.graph and not traced:
            return bucket.graph(arguments)
        bucket.frozen = bucket.frozen or current
        # This run also compiles the kernels. The capture after it executes nothing, so no step runs twice.
        hidden = forward(current if arguments else bucket.frozen, traced)
        capture = partial(self.graphs.capture, partial(forward, bucket.frozen, False))
        bucket.graph = bucket.graph or self.journal.captured(capture)
        return hidden
