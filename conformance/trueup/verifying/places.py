"""Where the engine's trace has the result of each call of the reference."""

from itertools import pairwise

from trueup.verifying.kinds import kind_of
from trueup_engine.spec import ModelSpec
from trueup_reference import Call, Model

Place = tuple[int | None, str]  # a layer and an operation


class Places:
    """Calls with one place lie side by side in one tensor, in the order in which the reference makes them."""

    def __init__(self, model: Model, spec: ModelSpec) -> None:
        self._prefix = model.decoder.layer_prefix
        self._stacks, self._shapes = spec.weight_names, model.decoder.shapes()
        self._ops: dict[str, list[str]] = {}  # by the pattern of a module's name
        for op, modules in spec.weight_names.items():
            for module in modules:
                self._ops.setdefault(module, []).append(op)
        self._norms: list[Place] = [
            (index, op)
            for index, layer in enumerate(spec.layers)
            for op, part in (("attention_norm", layer.mixer), ("mlp_norm", layer.mlp))
            if part
        ]
        self._next = dict(pairwise([*self._norms, (None, "final_norm")]))

    def of(self, call: Call) -> Place:
        """A module of the checkpoint is found under the operation that loads it, and any other call by its name."""
        module = call.name if call.layer is None else self._prefix.format("{layer}") + call.name
        ops = self._ops.get(module, [call.name.rpartition(".")[2]])
        if len(ops) > 1:  # layers of different kinds stack one module with different others
            ops = sorted(ops, key=lambda op: -self._modules_held(op, call.layer))
        # Where a layer has a mixer or an MLP, one name on disk serves the norms of both.
        own = next((op for op in ops if (call.layer, op) in self._next), ops[0])
        return call.layer, kind_of(call).op or own

    def of_sum(self, call: Call) -> Place:
        """The engine leaves each addition to the next norm."""
        return self._next[call.layer, call.name.replace("_residual", "_norm")]

    def _modules_held(self, op: str, layer: int | None) -> int:
        """How many modules the operation stacks, or 0 if this layer lacks one of them."""
        names = [f"{module.format(layer=layer)}.weight" for module in self._stacks[op]]
        return len(names) * all(name in self._shapes for name in names)
