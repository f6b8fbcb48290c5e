"""One rank's weights, backends and pools. A single rank lives in the caller's process."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trueup_engine import options, pools
from trueup_engine.backends.base import Backend
from trueup_engine.backends.fallback import cover
from trueup_engine.cache.pages import Chores
from trueup_engine.checkpoint import TensorFiles
from trueup_engine.errors import BadCheckpoint, BadOption, Unsupported
from trueup_engine.families import parse_config
from trueup_engine.graphs import Reruns
from trueup_engine.layout import Layout
from trueup_engine.mesh import Mesh
from trueup_engine.model import Model
from trueup_engine.ops import invariant, portable
from trueup_engine.ops.packing import pack_weight
from trueup_engine.replay import Replay
from trueup_engine.runner import Runner
from trueup_engine.spec import PartSpec, Retention, Storage
from trueup_engine.speculation.draft_model import DraftModel, DraftRunner
from trueup_engine.speculation.drafter import Guesses, Level
from trueup_engine.speculation.heads import HeadSource
from trueup_engine.weights import Weights


@dataclass(frozen=True)
class Setup:
    """`Engine`'s arguments, checked. It travels to each rank."""

    folder: Path
    config: Mapping[str, Any]
    layout: Layout
    storage: Storage
    limits: pools.Limits
    backend: Any  # as `Engine` takes it
    deterministic: bool
    graphs: bool | None
    graph_tokens: int
    trees: bool = False  # whether drafts may branch
    head: HeadSource | None = None  # the draft model
    transport: str | None = None  # between ranks
    sharers: int = 1  # ranks on this rank's device


@dataclass(frozen=True)
class Loaded:
    """What a rank reports once it has its weights."""

    sizes: pools.Sizes  # that it can afford
    fallbacks: dict[int, str]  # the layers that a backend declined, and why
    unread: set[str]  # tensors


class Rank:
    drafting: "Rank | None" = None  # this rank again, with the draft model in the target's place

    def __init__(self, setup: Setup, mesh: Mesh) -> None:
        self.setup, self.mesh = setup, mesh
        spec, storage = parse_config(setup.config), setup.storage
        self.mixers, self.fallbacks = mesh.mixers(spec), dict[int, str]()
        head = setup.head.read(spec) if setup.head else None
        self._draft_mixers = replace(mesh, layers=range(head.layer, head.layer + 1)).mixers(head.model) if head else {}
        mixers = self.mixers | self._draft_mixers
        chosen = options.choose_backends(setup.backend, storage.device, deterministic=setup.deterministic)
        self.backends = self._covering(chosen, mixers, storage)
        if setup.deterministic and self.fallbacks:
            raise Unsupported(f"deterministic mode cannot fall back on torch: {next(iter(self.fallbacks.values()))}")
        for layer, mixer in mixers.items() if setup.trees else ():
            for asked in mixer.attention_specs(replace(storage, tree_mask=True)):
                if asked.causal and (reasons := [why for each in self.backends for why in each.unsupported(asked)]):
                    raise Unsupported(f"drafts cannot branch in layer {layer}: {reasons[0]}; set draft_branches=1")
        if setup.graphs and storage.device.type != "cpu" and not self.backends[1].capturable:
            name = "torch" if self.fallbacks else self.backends[1].name
            raise BadOption(f"graphs cannot be used: backend {name} cannot be captured")
        # Only the two portable `linear`s are known to read packed weights.
        packable = all(each.ops.linear in (portable.linear, invariant.linear) for each in self.backends)
        self._files = TensorFiles(setup.folder, storage.device, storage.dtype)
        pack = pack_weight if packable else lambda each: each
        self.reader = Weights(self._files, spec, storage, pack)
        self.model = Model(self.reader, mesh)
        self.offloaded: dict[torch.UntypedStorage, torch.UntypedStorage] = {}  # the weights' memory, and its copy
        self._draft_model = None
        if setup.head and head:
            files = TensorFiles(folder, storage.device, storage.dtype) if (folder := setup.head.folder) else self._files
            self.model.taps, self._draft_model = head.taps, DraftModel(head, files, pack, self.model, mesh)
            if folder and files.unread:
                raise BadCheckpoint(f"surplus tensors in the draft checkpoint: {', '.join(sorted(files.unread)[:5])}")

    def loaded(self) -> Loaded:
        setup, spec = self.setup, self.model.spec
        mixers = (self.mixers | self._draft_mixers).values()
        sizes = pools.choose_sizes(spec, mixers, setup.storage, setup.limits, setup.sharers)
        return Loaded(sizes, self.fallbacks, {name for name in self._files.unread if not name.startswith(spec.unused)})

    def allocate(self, sizes: pools.Sizes, graphs: bool) -> str | None:
        """The kind of graphs that it will replay, if any."""
        if self._draft_model:
            self.drafting = copy.copy(self)
            self.drafting._run_on(DraftRunner(self._draft_model, self._draft_mixers, self.backends, sizes), graphs)
        self._run_on(Runner(self.model, self.mixers, self.backends, sizes), graphs)
        return self.replay.graphs.name if self.replay else None

    def tidy(self, chores: Mapping[Retention, Chores]) -> None:
        self.runner.tidy(chores)
        if self.drafting:  # it stores only committed rows, each in its final place
            self.drafting.runner.tidy({key: each._replace(moves=[]) for key, each in chores.items()})

    def keep_features(self, out: Tensor, rows: int) -> Tensor:
        """Takes what the draft model reads from the result of the target's pass, and returns the hidden state."""
        if not self.drafting:
            return out
        assert isinstance(self.drafting.runner, DraftRunner)
        width = self.model.spec.hidden_size
        self.drafting.runner.restart(out[:rows, width:] if self.model.taps else out[:rows])
        return out[:, :width].contiguous()

    def guess(self, level: Level) -> Guesses | None:
        """For `drafting`. None on a rank that gets no logits."""
        assert isinstance(self.runner, DraftRunner)
        hidden, logits = self.draft_step(level)
        self.runner.append(level.banked[self.mesh.lane], hidden)
        if logits is None:
            return None
        return Guesses(*self.runner.likeliest(logits, level.branches), logits.cpu() if level.with_logits else None)

    def draft_step(self, level: Level) -> tuple[Tensor, Tensor | None]:
        [step] = level.steps
        hidden = (self.replay or self.runner).hidden(step, None)[: step.rows]
        return hidden, self.runner.logits(step, hidden, None)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(self, *arguments)`, with the device at rest before and after."""
        device = self.setup.storage.device
        with self.running():
            torch.get_device_module(device).synchronize(device)
            result = function(self, *arguments)
            torch.get_device_module(device).synchronize(device)
        return result

    @contextmanager
    def running(self) -> Iterator[None]:
        device = self.setup.storage.device
        with (
            torch.inference_mode(),
            nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device),
        ):
            yield

    def _run_on(self, runner: Runner, graphs: bool) -> None:
        self.model, self.runner = runner.model, runner
        self.replay = Replay(runner, self.setup.graph_tokens) if graphs else None
        if self.replay and self.setup.transport == "gloo":  # its collectives run on the host
            self.replay.graphs = Reruns()

    def _covering(
        self, backends: tuple[Backend, Backend], mixers: Mapping[int, PartSpec], storage: Storage
    ) -> tuple[Backend, Backend]:
        specs = {layer: asked for layer, mixer in mixers.items() if (asked := mixer.attention_specs(storage))}
        covering = {}
        for backend in dict.fromkeys(backends):
            covering[backend], declined = cover(backend, specs)
            self.fallbacks |= declined
        return covering[backends[0]], covering[backends[1]]
