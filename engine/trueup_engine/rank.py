"""One rank's weights, backends and pools. A single rank lives in the caller's process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from trueup_engine import options, pools
from trueup_engine.backends.base import Backend
from trueup_engine.backends.fallback import cover
from trueup_engine.checkpoint import TensorFiles
from trueup_engine.errors import BadOption, Unsupported
from trueup_engine.families import parse_config
from trueup_engine.graphs import Reruns
from trueup_engine.layout import Layout
from trueup_engine.mesh import Mesh
from trueup_engine.model import Model
from trueup_engine.ops import invariant, portable
from trueup_engine.ops.packing import pack_weight
from trueup_engine.replay import Replay
from trueup_engine.runner import Runner
from trueup_engine.spec import PartSpec, Storage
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
    transport: str | None = None  # between ranks
    sharers: int = 1  # ranks on this rank's device


@dataclass(frozen=True)
class Loaded:
    """What a rank reports once it has its weights."""

    sizes: pools.Sizes  # that it can afford
    fallbacks: dict[int, str]  # the layers that a backend declined, and why
    unread: set[str]  # tensors


class Rank:
    def __init__(self, setup: Setup, mesh: Mesh) -> None:
        self.setup, self.mesh = setup, mesh
        spec, storage = parse_config(setup.config), setup.storage
        self.mixers, self.fallbacks = mesh.mixers(spec), dict[int, str]()
        chosen = options.choose_backends(setup.backend, storage.device, deterministic=setup.deterministic)
        self.backends = self._covering(chosen, self.mixers, storage)
        if setup.deterministic and self.fallbacks:
            raise Unsupported(f"deterministic mode cannot fall back on torch: {next(iter(self.fallbacks.values()))}")
        for layer, mixer in self.mixers.items() if setup.trees else ():
            for asked in mixer.attention_specs(replace(storage, tree_mask=True)):
                if asked.causal and (reasons := [why for each in self.backends for why in each.unsupported(asked)]):
                    raise Unsupported(f"drafts cannot branch in layer {layer}: {reasons[0]}; set draft_branches=1")
        if setup.graphs and storage.device.type != "cpu" and not self.backends[1].capturable:
            name = "torch" if self.fallbacks else self.backends[1].name
            raise BadOption(f"graphs cannot be used: backend {name} cannot be captured")
        # Only the two portable `linear`s are known to read packed weights.
        packable = all(each.ops.linear in (portable.linear, invariant.linear) for each in self.backends)
        self._files = TensorFiles(setup.folder, storage.device, storage.dtype)
        self.model = Model(Weights(self._files, spec, storage, pack_weight if packable else lambda each: each), mesh)

    def loaded(self) -> Loaded:
        setup, spec = self.setup, self.model.spec
        sizes = pools.choose_sizes(spec, self.mixers.values(), setup.storage, setup.limits, setup.sharers)
        return Loaded(sizes, self.fallbacks, {name for name in self._files.unread if not name.startswith(spec.unused)})

    def allocate(self, sizes: pools.Sizes, graphs: bool) -> str | None:
        """The kind of graphs that it will replay, if any."""
        self.runner = Runner(self.model, self.mixers, self.backends, sizes)
        self.replay = Replay(self.runner, self.setup.graph_tokens) if graphs else None
        if self.replay and self.setup.transport == "gloo":  # its collectives run on the host
            self.replay.graphs = Reruns()
        return self.replay.graphs.name if self.replay else None

    @contextmanager
    def running(self) -> Iterator[None]:
        device = self.setup.storage.device
        with (
            torch.inference_mode(),
            nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device),
        ):
            yield

    def _covering(
        self, backends: tuple[Backend, Backend], mixers: Mapping[int, PartSpec], storage: Storage
    ) -> tuple[Backend, Backend]:
        specs = {layer: asked for layer, mixer in mixers.items() if (asked := mixer.attention_specs(storage))}
        covering = {}
        for backend in dict.fromkeys(backends):
            covering[backend], declined = cover(backend, specs)
            self.fallbacks |= declined
        return covering[backends[0]], covering[backends[1]]
