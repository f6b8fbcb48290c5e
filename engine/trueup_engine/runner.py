"""Runs steps on one rank's weights and pools."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from trueup_engine import pools
from trueup_engine.adapters.tiles import plan_adapters
from trueup_engine.backends.base import Backend, Buffers
from trueup_engine.cache.pages import Chores
from trueup_engine.errors import Unsupported
from trueup_engine.graphs import HostArguments
from trueup_engine.layers import LayerInputs, Pass, Sequences
from trueup_engine.model import Model
from trueup_engine.spec import PartSpec, Retention
from trueup_engine.speculation.recurrence import node_table
from trueup_engine.step import Step
from trueup_engine.trace import Recorder


def overflow_marks(hidden: Tensor) -> Tensor:
    """float32 [rows], finite if the row is. A stored value that is not finite always shows in its own row."""
    return hidden.sum(1, dtype=torch.float32)


def overflowed(step: Step, marks: list[float]) -> set[int]:
    """The requests with a row that is not finite."""
    return set() if math.isfinite(sum(marks)) else set(step.row_requests[~np.isfinite(marks)].tolist())


class StepBuffers:
    """Device memory for a step's inputs, and for each kind of layer's plan."""

    def __init__(self, device: torch.device, *, static: bool) -> None:
        new = partial(Buffers, device, static=static)
        self.inputs = new()
        self.plans: dict[int, dict[str, Buffers]] = defaultdict(lambda: defaultdict(new))  # by the kind's first layer


class Runner:
    def __init__(
        self, model: Model, mixers: Mapping[int, PartSpec], backends: tuple[Backend, Backend], sizes: pools.Sizes
    ) -> None:
        """`mixers` are this rank's, by layer, with its own head counts."""
        self.model, self.mixers, self.storage = model, mixers, model.storage
        self._for_trees = replace(self.storage, tree_mask=True)
        self.prefill_backend, self.decode_backend = backends
        self.device = model.storage.device
        self.adapter_slots = 0  # that each bank has
        self.caches: dict[int, list[Tensor]] = {}
        self.retentions: dict[int, Retention] = {}
        self.states: dict[int, list[Tensor]] = {}
        kinds: dict[PartSpec, list[int]] = {}
        for layer, mixer in mixers.items():
            if paged := mixer.state:
                if mixer not in kinds:
                    self._require_support(layer, backends)
                kinds.setdefault(mixer, []).append(layer)
                self.retentions[layer] = paged.retention
        self.kinds, self._sizes = list(kinds.values()), sizes  # the layers of a kind share a plan
        # One tensor for all the layers of a kind, so that moving keys takes the same few launches at any depth.
        self._stacks: dict[Retention, list[Tensor]] = defaultdict(list)
        self.allocate()

    def allocate(self) -> None:
        sizes = self._sizes
        for layer, mixer in self.mixers.items():
            if recurrent := mixer.recurrent_state:
                self.states[layer] = pools.allocate_states(recurrent, sizes.states, self.storage)
        for layers in self.kinds:
            mixer = self.mixers[layers[0]]
            assert mixer.state
            retention = mixer.state.retention
            stacks = pools.allocate(mixer.state, len(layers), sizes.pages[retention], self.storage)
            self._stacks[retention] += [stack.view(torch.uint8) for stack in stacks]
            self.caches |= {layer: [stack[index] for stack in stacks] for index, layer in enumerate(layers)}
        self.caches = dict(sorted(self.caches.items()))

    def release(self) -> None:
        """Let go of the pools. Graphs that hold them must go too."""
        for held in (self.caches, self.states, self._stacks):
            held.clear()

    def backend_for(self, step: Step) -> Backend:
        return self.decode_backend if step.single_tokens else self.prefill_backend

    def prepare(self, step: Step, buffers: StepBuffers) -> Pass:
        """All the host work of a step. It serves eager runs, capture and replay alike."""
        backend = self.backend_for(step)
        if step.slack is None:
            columns = [step.token_ids, step.positions, *map(step.slots, step.page_tables)]
            token_ids, positions, *by_pool = buffers.inputs.upload_each("rows", columns, np.int64)
        else:  # the device chooses them
            shapes = ((step.rows,),) * (2 + len(step.page_tables))
            token_ids, positions, *by_pool = buffers.inputs.scratch_each("rows", shapes, torch.int64)
        slots = dict(zip(step.page_tables, by_pool, strict=True))
        layers = {}
        for members in self.kinds if step.rows else ():
            first, retention = members[0], self.retentions[members[0]]
            batch, kind_slots = step.ragged(retention, self.caches[first][0].shape[0]), slots[retention]
            plan = self.mixers[first].plan(
                self._for_trees if step.branches else self.storage, backend, batch, buffers.plans[first]
            )
            for layer in members:
                layers[layer] = LayerInputs(self.caches[layer], kind_slots, plan)
        sequences = nodes = None
        if self.states and step.draft_nodes > 1:
            nodes = buffers.inputs.upload("nodes", node_table(step))
        elif self.states and step.state_slots is not None:
            sequences = Sequences(
                *buffers.inputs.upload_each("sequences", [step.q_lens, *step.state_slots.T], np.int32)
            )
        media = vision.prepare(step, buffers.inputs) if (vision := self.model.spec.vision) else None
        inputs = token_ids, positions, layers, self.states, sequences, step.single_tokens
        adapters = plan_adapters(step, self.adapter_slots, buffers.inputs)
        return Pass(*inputs, backend, backend.ops, nodes=nodes, media=media, adapters=adapters, slots=by_pool)

    def hidden(self, step: Step, record: Recorder | None) -> Tensor:
        """Store the step's keys, and return its last hidden state [rows, hidden]."""
        run = self.prepare(step, StepBuffers(self.device, static=False))
        return self.model(replace(run, record=record))

    @property
    def follows(self) -> bool:
        """Whether a step can be planned with slack."""
        paged = not (self.states or self.model.spec.vision or any(each.plans_more for each in self.mixers.values()))
        return paged and self.prefill_backend.follows and self.decode_backend.follows

    def follow(self, run: Pass) -> None:
        """The device has rewritten the positions of a pass with slack."""
        for first, *_ in self.kinds:
            for plan in self.mixers[first].backend_plans(run.layers[first].plan):
                run.backend.follow(plan, run.positions)

    def host_arguments(self, passes: Sequence[Pass]) -> HostArguments | None:
        """In the order of the calls. Layers of different kinds may have different lengths."""
        joined: HostArguments = []
        if not any(self._tells_host(run, first) for run in passes for first, *_ in self.kinds):
            return joined
        for layer, run in product(self.caches, passes):
            for plan in self.mixers[layer].backend_plans(run.layers[layer].plan):
                if (arguments := run.backend.host_arguments(plan)) is None:
                    return None
                joined += arguments
        return joined

    def tidy(self, chores: Mapping[Retention, Chores]) -> None:
        upload = partial(Buffers(self.device).upload, "indices")
        for retention, (moves, spoiled) in chores.items():
            stacks = self._stacks[retention]
            if moves:
                sources, targets = upload(np.array(moves, np.int64).T)
                for slots in (stack.flatten(1, 2) for stack in stacks):
                    slots[:, targets] = slots[:, sources]
            if spoiled:
                pages = upload(np.array(spoiled, np.int64))
                for stack in stacks:
                    stack.index_fill_(1, pages, 0)

    def logits(self, step: Step, hidden: Tensor, record: Recorder | None) -> Tensor:
        """float32 [step.logit_rows, vocabulary]."""
        rows = step.logit_rows
        if not len(rows):
            return torch.empty((0, self.model.spec.vocab_size), dtype=torch.float32, device=self.device)
        x = hidden[: step.rows] if len(rows) == step.rows else hidden[Buffers(self.device).upload("rows", rows)]
        return self.model.logits(x, self.backend_for(step).ops, record and record.on(rows)).float()

    def head(self, hidden: Tensor) -> Tensor:
        """The logits of all these rows of a decoding step, not widened. It can be captured."""
        return self.model.logits(hidden, self.decode_backend.ops)

    def _tells_host(self, run: Pass, layer: int) -> bool:
        plans = self.mixers[layer].backend_plans(run.layers[layer].plan)
        return any(run.backend.host_arguments(plan) != [] for plan in plans)

    def _require_support(self, layer: int, backends: Sequence[Backend]) -> None:
        for backend in backends:
            for spec in self.mixers[layer].attention_specs(self.storage):
                if reasons := backend.unsupported(spec):
                    raise Unsupported(f"backend {backend.name} cannot run layer {layer}: {'; '.join(reasons)}")
