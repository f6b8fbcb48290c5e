"""Faults that `trueup verify` must place, and the ways to plant one in a layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from trueup.engine_faults import EngineFault
from trueup.results import Result
from trueup.verifying.checks import verify_here
from trueup.verifying.plan import TINY, Plan
from trueup_engine import Engine
from trueup_engine.backends import as_function, load_backend
from trueup_engine.layers import Pass
from trueup_engine.ops import portable

Blocks = dict[int, Any]
Plant = Callable[[Blocks, int], None]  # edits one of a loaded model's layers
Change = Callable[..., dict[str, Any]]  # from an operation's arguments to those that replace some of them


@dataclass(frozen=True)
class LayerFault(EngineFault):
    family: str
    layer: int
    op: str  # where it must be found
    plant: Plant
    kv_dtype: str | None = None

    def engine(self, *arguments: Any, **options: Any) -> Engine:
        """The torch backend runs as a contract function, whose plan is a set of arguments that a fault can edit."""
        options["backend"] = as_function(load_backend("torch"))
        engine = Engine(*arguments, **options)
        self.plant(engine.runner.model.blocks, self.layer)
        return engine

    def detect(self) -> Result:
        plan = Plan(TINY + self.family, "cpu", "bf16", self.kv_dtype, "torch", tokens=40)
        return verify_here(plan, self.engine)


def with_pass(part: str, edit: Callable[[Pass, int], Pass]) -> Plant:
    """One part of the layer, such as "mlp.down_proj", runs on an edited `Pass`."""

    def plant(blocks: Blocks, layer: int) -> None:
        outer, _, name = part.rpartition(".")
        owner = getattr(blocks[layer], outer) if outer else blocks[layer]
        right = getattr(owner, name)
        setattr(owner, name, lambda *arguments: right(*arguments[:-1], edit(arguments[-1], layer)))

    return plant


def with_op(part: str, **ops: Any) -> Plant:
    return with_pass(part, lambda run, _: replace(run, ops=replace(run.ops, **ops)))


def with_arguments(part: str, op: str, change: Change) -> Plant:
    return with_op(part, **{op: lambda **given: getattr(portable, op)(**given | change(**given))})


def with_attention(change: Change) -> Plant:
    def edit(run: Pass, layer: int) -> Pass:
        inputs = run.layers[layer]
        plan = replace(inputs.plan, arguments=inputs.plan.arguments | change(**inputs.plan.arguments))
        return replace(run, layers={layer: replace(inputs, plan=plan)})

    return with_pass("mixer", edit)
