"""The layers that a backend declines run on the torch backend."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.backends.portable import TorchBackend


class WithFallback(Backend):
    """Not capturable, because the torch backend is not."""

    def __init__(self, preferred: Backend) -> None:
        self.name, self.ops = preferred.name, preferred.ops
        self._spare = TorchBackend()
        self._choose = cache(lambda spec: self._spare if preferred.unsupported(spec) else preferred)

    def unsupported(self, spec: AttentionSpec) -> list[str]:
        return self._spare.unsupported(spec)

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> tuple[Backend, Any]:
        return self._choose(spec), self._choose(spec).plan(spec, batch, buffers)

    def run(self, plan: tuple[Backend, Any], *tensors: Any, **named: Any) -> tuple[Tensor, Tensor | None]:
        return plan[0].run(plan[1], *tensors, **named)


def cover(backend: Backend, specs: Mapping[int, Sequence[AttentionSpec]]) -> tuple[Backend, dict[int, str]]:
    """A backend for all of these layers, and for each one that `backend` declines, why."""
    reasons = {layer: [why for spec in asked for why in backend.unsupported(spec)] for layer, asked in specs.items()}
    declined = {layer: "; ".join(dict.fromkeys(why)) for layer, why in reasons.items() if why}
    if declined and len(declined) == len(specs):
        return TorchBackend(), declined  # its other operations may not work here either
    return WithFallback(backend) if declined else backend, declined


def describe_fallback(name: str, declined: Mapping[int, str], layer_count: int) -> str:
    which = "every layer" if len(declined) == layer_count else f"layer{'s' * (len(declined) > 1)} "
    which += "" if len(declined) == layer_count else ", ".join(map(str, declined))
    return f"backend {name} declines {which}, so torch takes its place: {'; '.join(dict.fromkeys(declined.values()))}"
