"""Runs steps on one rank's weights and pools."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers
from trueup_engine.errors import Unsupported
from trueup_engine.layers import LayerInputs, Pass
from trueup_engine.model import Model
from trueup_engine.pools import allocate
from trueup_engine.spec import Retention, SoftmaxAttention
from trueup_engine.step import Step
from trueup_engine.trace import Recorder


def attention_spec(
    mixer: SoftmaxAttention, page_size: int, dtype: torch.dtype, kv_dtype: torch.dtype, device: torch.device
) -> AttentionSpec:
    return AttentionSpec(
        q_heads=mixer.q_heads,
        kv_heads=mixer.kv_heads,
        dk=mixer.head_dim,
        dv=mixer.head_dim,
        page_size=page_size,
        dtype=dtype,
        kv_dtype=kv_dtype,
        device=device,
        scale=mixer.head_dim**-0.5,
        window=mixer.window,
        has_kv_scales=kv_dtype.itemsize == 1,
    )


def overflow_marks(hidden: Tensor) -> Tensor:
    """float32 [rows], finite if the row is. A stored value that is not finite always shows in its own row."""
    return hidden.sum(1, dtype=torch.float32)


def overflowed(step: Step, marks: list[float]) -> set[int]:
    """The requests with a row that is not finite."""
    return set() if math.isfinite(sum(marks)) else set(step.row_requests[~np.isfinite(marks)].tolist())


class StepBuffers:
    """Device memory for a step's inputs, and for each kind of layer's plan."""

    def __init__(self, device: torch.device, *, static: bool) -> None:
        self.inputs = Buffers(device, static=static)
        self.plans: dict[AttentionSpec, Buffers] = defaultdict(lambda: Buffers(device, static=static))


class Runner:
    def __init__(
        self,
        model: Model,
        backends: tuple[Backend, Backend],
        capacities: Mapping[Retention, int],
        page_size: int,
        kv_dtype: torch.dtype,
    ) -> None:
        self.model = model
        self.prefill_backend, self.decode_backend = backends
        self.device = model.embedding.device
        self.caches: dict[int, list[Tensor]] = {}
        self.kv_scales: dict[int, Tensor | None] = {}
        self.kinds: dict[tuple[AttentionSpec, Retention], list[int]] = {}  # layers that share a plan
        for layer in model.blocks:
            mixer = model.spec.layers[layer].mixer
            spec, state = attention_spec(mixer, page_size, model.embedding.dtype, kv_dtype, self.device), mixer.state
            if (spec, state.retention) not in self.kinds:
                for backend in backends:
                    if reasons := backend.unsupported(spec):
                        raise Unsupported(f"backend {backend.name} cannot run layer {layer}: {'; '.join(reasons)}")
            self.kinds.setdefault((spec, state.retention), []).append(layer)
            self.caches[layer] = allocate(state, capacities[state.retention], page_size, kv_dtype, self.device)
            uncalibrated = torch.ones(spec.kv_heads, dtype=torch.float32, device=self.device)
            self.kv_scales[layer] = uncalibrated if spec.has_kv_scales else None

    def backend_for(self, step: Step) -> Backend:
        return self.decode_backend if step.single_tokens else self.prefill_backend

    def prepare(self, step: Step, buffers: StepBuffers) -> Pass:
        """All the host work of a step. It serves eager runs, capture and replay alike."""
        backend = self.backend_for(step)
        columns = [step.token_ids, step.positions, *map(step.slots, step.page_tables)]
        aligned = np.zeros((len(columns), step.rows + step.rows % 2), np.int64)  # or kernels would compile twice
        aligned[:, : step.rows] = columns
        token_ids, positions, *by_pool = buffers.inputs.upload("rows", aligned).narrow(1, 0, step.rows).unbind()
        slots = dict(zip(step.page_tables, by_pool, strict=True))
        layers = {}
        for (spec, retention), members in self.kinds.items():
            plan = backend.plan(spec, step.ragged(retention, len(self.caches[members[0]][0])), buffers.plans[spec])
            kind_slots = slots[retention]
            for layer in members:
                layers[layer] = LayerInputs(self.caches[layer], self.kv_scales[layer], kind_slots, plan)
        return Pass(token_ids, positions, layers, backend, backend.ops)

    def hidden(self, step: Step, record: Recorder | None, token_ids: Tensor | None = None) -> Tensor:
        """Store the step's keys, and return its last hidden state [rows, hidden]."""
        run = self.prepare(step, StepBuffers(self.device, static=False))
        run.feed(token_ids)
        return self.model(replace(run, record=record))

    def clear(self, retention: Retention, pages: Sequence[int]) -> None:
        index = Buffers(self.device).upload("pages", np.array(pages, np.int64))
        for layer, caches in self.caches.items():
            if self.model.spec.layers[layer].mixer.state.retention == retention:
                for cache in caches:
                    cache.view(torch.uint8).index_fill_(0, index, 0)

    def logits(self, step: Step, hidden: Tensor, record: Recorder | None) -> Tensor:
        """float32 [step.logit_rows, vocabulary]."""
        rows = step.logit_rows
        if not len(rows):
            return torch.empty((0, self.model.spec.vocab_size), dtype=torch.float32, device=self.device)
        x = hidden[: step.rows] if len(rows) == step.rows else hidden[Buffers(self.device).upload("rows", rows)]
        out = self.backend_for(step).ops.linear(x=x, weight=self.model.head, bias=None)
        if record:
            record(None, "head", {"x": x}, {"out": out}, rows)
        return out.float()
