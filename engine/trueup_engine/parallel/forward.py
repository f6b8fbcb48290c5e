"""One batch's way through one rank's layers, with the collectives between their parts."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn import functional

from trueup_engine.groups import Group
from trueup_engine.layers import Norm, Normed, Part, Pass
from trueup_engine.mesh import Mesh
from trueup_engine.model import Model
from trueup_engine.parallel.experts import SpreadExperts
from trueup_engine.parallel.spread import Spread, Talking
from trueup_engine.trace import Recorder

ALONE = Group()


@dataclass(frozen=True)
class Forward:
    model: Model
    mesh: Mesh
    spread: Spread
    run: Pass
    static: bool  # a graph may hold it
    recorder: Callable[[slice], Recorder] | None  # for a window of the stream

    def __call__(self, received: Tensor | None) -> Talking:
        """The lane's last hidden state, or on an earlier stage the rank's own rows of what the next one takes."""
        model, lane, own = self.model, self.mesh.attention, self._on(ALONE)
        if received is None:
            x = yield from self.spread.reduce(self._in_lane(model.embed(self._on(lane))), lane, "the embedding")
            x, residual = model.enter(x, self._with_own_features(own))
        else:
            x, residual = received, None
        tapped = {}
        for layer, block in model.blocks.items():
            if block.mixer:
                x, residual = yield from self._branch(
                    layer, "attention", block.attention_norm, block.mixer, lane, x, residual
                )
            if block.mlp:
                x, residual = yield from self._branch(
                    layer, "mlp", block.mlp_norm, block.mlp, block.mlp_group, x, residual
                )
            if layer in model.taps and residual is not None:
                tapped[layer] = x + residual
        x = model.leave(x, residual, tapped, own)
        return (yield from self.spread.gather(x, lane, "the last hidden state")) if self.mesh.last else x

    def _with_own_features(self, own: Pass) -> Pass:
        if own.features is None:
            return own
        rows, first = self.spread.window(ALONE), self.spread.window(self.mesh.attention).start
        return replace(own, features=self._in_lane(own.features)[rows.start - first : rows.stop - first])

    def _branch(
        self, layer: int, role: str, norm: Norm | None, part: Part, group: Group, x: Tensor, residual: Tensor | None
    ) -> Generator[None, None, tuple[Tensor, Tensor]]:
        hidden, name, run, own = Normed(norm, x, residual), f"layer {layer}'s {role}", self._on(group), self._on(ALONE)
        given = hidden
        if self.spread.counts is not None:
            rows = yield from self.spread.gather(hidden.value(own), group, f"the input of {name}")
            given = Normed(None, rows[: len(run.token_ids)] if role == "attention" else rows)
        if role == "attention":  # an idle lane has nothing to attend with
            out = self._in_lane(part(given, run) if len(run.token_ids) else hidden.total[:0])
        elif isinstance(part, SpreadExperts):
            out = yield from part.talk(given, run, self.spread.group_rows(group) if self.static else None)
        else:
            out = part(given, run)
        out = yield from self.spread.reduce(out, group, f"the output of {name}")
        if own.record:
            own.record(layer, f"{role}_reduce", {}, {"out": out})
        return out, hidden.total

    def _in_lane(self, x: Tensor) -> Tensor:
        missing = self.spread.lengths[self.mesh.lane] - len(x)
        return functional.pad(x, (0, 0, 0, missing)) if missing else x

    def _on(self, group: Group) -> Pass:
        return replace(self.run, record=self.recorder(self.spread.window(group))) if self.recorder else self.run
