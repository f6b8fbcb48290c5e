"""Faults that `trueup verify` must place, and the ways to plant one in a layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trueup.engine_faults import EngineFault
from trueup.leftovers import scratch_folder
from trueup.results import Result
from trueup.tiny import write_tiny
from trueup.verifying.checks import progress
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
    tokens: int = 40

    @property
    def place(self) -> str:
        return f"layer {self.layer}, {self.op}"

    def engine(self, *arguments: Any, **options: Any) -> Engine:
        """The torch backend runs as a contract function, whose plan is a set of arguments that a fault can edit."""
        options["backend"] = as_function(load_backend("torch"))
        engine = Engine(*arguments, **options)
        self.plant(engine.runner.model.blocks, self.layer)
        return engine

    def detect(self) -> Result:
        plan = Plan(TINY + self.family, "cpu", "bf16", self.kv_dtype, "torch", tokens=self.tokens)
        return until_placed(plan, self.engine)


@dataclass(frozen=True)
class ModelFault(EngineFault):
    """One that is planted anywhere in an engine."""

    family: str
    place: str  # where it must be found
    plant: Callable[[Any], None]  # edits a loaded engine
    tokens: int = 24
    settings: Mapping[str, Any] = field(default_factory=dict)  # replace those of the family's config

    def engine(self, *arguments: Any, **options: Any) -> Engine:
        engine = Engine(*arguments, **options)
        self.plant(engine)
        return engine

    def detect(self) -> Result:
        with scratch_folder() as folder:
            write_tiny(self.family, folder, **self.settings)
            return until_placed(Plan(str(folder), "cpu", "bf16", None, "torch", tokens=self.tokens), self.engine)


def until_placed(plan: Plan, make_engine: Callable[..., Engine]) -> Result:
    """`trueup verify`'s checks, until one names the wrong operation. The later ones would only take time."""
    with scratch_folder() as scratch:
        for _, result in progress(plan, scratch, make_engine):
            if result.findings and result.findings[0].case.startswith("(b)"):
                break
    result.conclude()
    return result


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
