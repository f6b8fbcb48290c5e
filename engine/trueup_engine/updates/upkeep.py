"""The calls that change a running engine. Each checks on all ranks before it changes any."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from torch import Tensor

from trueup_engine.adapters import banks
from trueup_engine.adapters.files import read_adapter
from trueup_engine.checkpoint import locate, read_config, require_storable, require_used
from trueup_engine.errors import BadCheckpoint, BadOption, EngineError, Unsupported
from trueup_engine.families import parse_config
from trueup_engine.intake import Intake, Seat
from trueup_engine.lanes import Lanes
from trueup_engine.layout import Layout
from trueup_engine.spec import ModelSpec
from trueup_engine.updates import copying, memory


class Upkeep(ABC):
    """A part of `Engine`. docs/reference/engine-api.md describes its calls."""

    spec: ModelSpec
    layout: Layout
    dtype: torch.dtype
    deterministic: bool
    intake: Intake
    lanes: Lanes
    _released = False  # the pools
    _weightless: str | None = None  # why the weights cannot be used

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names that requests can ask for."""
        return tuple(self.intake.adapters)

    def load_adapter(self, name: str, path: str | Path) -> None:
        """From a PEFT folder or a Hugging Face name. Running requests go on."""
        if not isinstance(name, str) or not name:
            raise BadOption(f"an adapter's name must be a text that is not empty, not {name!r:.200}")
        if name in self.intake.adapters:
            raise BadOption(f"an adapter named {name!r:.200} is loaded already; unload it first")
        if self.deterministic:
            raise Unsupported("deterministic mode is not implemented for adapters")
        adapter = read_adapter(path, self.dtype)
        if foreign := sorted(set(adapter.modules).difference(*self._on_ranks(banks.check, adapter))):
            raise BadCheckpoint(
                f"tensor {adapter.modules[foreign[0]].stem}A.weight adapts no projection in this model's layers. "
                "Embeddings, the head, routers, routed experts, kv_b_proj and vision towers cannot be adapted"
            )
        taken = {seat.slot for seat in self.intake.adapters.values()}
        slot = next(slot for slot in count() if slot not in taken)
        self._on_ranks(banks.install, adapter, slot)
        self.intake.adapters[name] = Seat(slot, adapter.digest)

    def unload_adapter(self, name: str) -> None:
        """Its slot serves the next adapter. Its cached prefixes age like any others."""
        slot = self.intake.seat(name).slot
        if users := [key for lane in self.lanes for key, each in lane.requests.items() if each.adapter == slot]:
            raise BadOption(f"request {users[0]} still uses the adapter {name!r:.200}; let it end, or abort it")
        del self.intake.adapters[name]

    def update_weights(self, source: str | Path | Mapping[str, Tensor]) -> None:
        """All the tensors of a checkpoint, or none. Running requests keep their tokens, and compute their keys anew."""
        with self._readable(source) as readable:
            require_used(self._on_ranks(copying.check, readable))
            self._forget_keys()
            self._weightless = "a weight update was interrupted"
            self._on_ranks(copying.copy, readable)
            self._weightless = None

    def release_memory(self, weights: Literal["keep", "offload", "discard"] = "keep") -> None:
        """Free the pools and the graphs. Requests wait until `restore_memory`."""
        if weights not in ("keep", "offload", "discard"):
            raise BadOption(f"weights must be keep, offload or discard, not {weights!r:.200}")
        self._forget_keys()
        self._released = True
        self._on_ranks(memory.release_pools)
        if weights == "discard":
            self._weightless = "the weights were discarded"
        if weights != "keep":
            self._on_ranks(memory.offload_weights if weights == "offload" else memory.discard_weights)
        self._on_ranks(memory.trim)

    def restore_memory(self) -> None:
        """Take back what `release_memory` freed. If that fails, it can be tried again."""
        self._require_weights()
        if self._released:
            self._on_ranks(memory.release_pools)  # what an earlier attempt got
            self._on_ranks(memory.restore)
            self._released = False

    @abstractmethod
    def _on_ranks(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """`function(rank, *arguments)` for each rank, while no step is under way."""

    def _require_memory(self) -> None:
        self._require_weights()
        if self._released:
            raise EngineError("the engine's memory is released: call restore_memory first")

    def _require_weights(self) -> None:
        if self._weightless:
            raise EngineError(f"{self._weightless}: call update_weights first")

    def _forget_keys(self) -> None:
        self._on_ranks(memory.forget_images)  # steps that are under way land first
        for lane in self.lanes:
            for lease in lane.running.values():  # nobody has looked for an overflow in a head start
                lane.cache.spoil(lease)
            while lane.running:
                lane.preempt()
            lane.committed = []  # a draft model has nothing left to follow
            lane.cache.evict()

    @contextmanager
    def _readable(self, source: str | Path | Mapping[str, Tensor]) -> Iterator[copying.Source]:
        """Other processes get tensors through a file, of which each reads only its share."""
        if isinstance(source, str | Path):
            folder = locate(source, weights=True)
            config = read_config(folder, required=False)
            if config and (differing := _differences(parse_config(config), self.spec)):
                raise BadCheckpoint(f"{folder / 'config.json'} describes another model: it differs in {differing}")
            yield folder.resolve()
        elif not isinstance(source, Mapping):
            raise BadOption(f"weights come from a folder or a mapping of names to tensors, not {type(source).__name__}")
        elif self.layout.ranks == 1:
            yield source
        else:
            require_storable(source)
            with tempfile.TemporaryDirectory(prefix="trueup-weights-") as name:
                copies = {key: each.detach().to("cpu", copy=True).contiguous() for key, each in source.items()}
                save_file(copies, Path(name) / "model.safetensors")
                del copies
                yield Path(name)


def _differences(one: ModelSpec, other: ModelSpec) -> str:
    return ", ".join(name for name, value in vars(one).items() if value != getattr(other, name))
