"""Faults inside one layer. `trueup verify` must name that layer, and the operation, in bf16."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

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
class LayerFault:
    name: str
    kind: str
    description: str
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


def _with_pass(part: str, edit: Callable[[Pass, int], Pass]) -> Plant:
    """One part of the layer, such as "mlp.down_proj", runs on an edited `Pass`."""

    def plant(blocks: Blocks, layer: int) -> None:
        outer, _, name = part.rpartition(".")
        owner = getattr(blocks[layer], outer) if outer else blocks[layer]
        right = getattr(owner, name)
        setattr(owner, name, lambda *arguments: right(*arguments[:-1], edit(arguments[-1], layer)))

    return plant


def _with_op(part: str, **ops: Any) -> Plant:
    return _with_pass(part, lambda run, _: replace(run, ops=replace(run.ops, **ops)))


def _with_arguments(part: str, op: str, change: Change) -> Plant:
    return _with_op(part, **{op: lambda **given: getattr(portable, op)(**given | change(**given))})


def _with_attention(change: Change) -> Plant:
    def edit(run: Pass, layer: int) -> Pass:
        inputs = run.layers[layer]
        plan = replace(inputs.plan, arguments=inputs.plan.arguments | change(**inputs.plan.arguments))
        return replace(run, layers={layer: replace(inputs, plan=plan)})

    return _with_pass("mixer", edit)


def _rope_base(blocks: Blocks, layer: int) -> None:
    mixer = blocks[layer].mixer
    pairs = len(mixer.inv_freq)
    mixer.inv_freq = mixer.inv_freq * 1.25 ** -(torch.arange(pairs) / pairs)


def _no_bias(blocks: Blocks, layer: int) -> None:
    blocks[layer].mixer.qkv_proj.bias = None


def _no_qk_norm(blocks: Blocks, layer: int) -> None:
    blocks[layer].mixer.qk_norms = []


def _swapped_norms(blocks: Blocks, layer: int) -> None:
    first, second = blocks[layer].attention_norm, blocks[layer].mlp_norm
    first.weight, second.weight = second.weight, first.weight


def _swapped_layers(blocks: Blocks, layer: int) -> None:
    own, other = blocks[layer].mlp.down_proj, blocks[layer + 1].mlp.down_proj
    own.weight, other.weight = other.weight, own.weight


def _no_residual(blocks: Blocks, layer: int) -> None:
    norm = blocks[layer].mlp_norm
    blocks[layer].mlp_norm = lambda x, residual, run: norm(x, None, run)


def _unnormalised_mlp(blocks: Blocks, layer: int) -> None:
    norm = blocks[layer].mlp_norm
    blocks[layer].mlp_norm = lambda x, residual, run: (norm(x, residual, run)[1],) * 2


def _weight_first(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> tuple[Any, Tensor]:
    total = x + residual
    return portable.rmsnorm(total * weight, torch.ones_like(weight), eps), total


def _up_before_gate(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    out = portable.linear(x, weight, bias)
    return out.roll(out.shape[-1] // 2, -1)


def _gelu(x: Tensor, activation: str) -> Tensor:
    return portable.gated_activation(x, "gelu")


def _summed_in_dtype(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    columns = portable.linear(torch.eye(x.shape[-1], dtype=x.dtype), weight)  # the weight may be packed
    out = x.new_zeros(len(x), columns.shape[1])
    for index, column in enumerate(columns):
        out.addcmul_(x[:, index, None], column)
    return out if bias is None else out + bias


def _rows_as_positions(run: Pass, layer: int) -> Pass:
    return replace(run, positions=torch.arange(len(run.positions)))


def _doubled_scale(v_scale: Tensor | None, **_: Any) -> dict[str, Any]:
    return {} if v_scale is None else {"v_scale": 2 * v_scale}


def _stale_pages(page_table: Tensor, q_lens: Tensor, **_: Any) -> dict[str, Any]:
    return {"page_table": page_table.roll(1, 0)} if q_lens.max() == 1 else {}


_ROPE, _PRECISION, _OPTION = "MLA or RoPE constant", "Precision lost", "Option silently dropped"
_WEIGHTS, _WIRING = "Wrong weights", "Wrong wiring"
_rope, _write = partial(_with_arguments, "mixer", "rope"), partial(_with_arguments, "mixer", "cache_write")

# fmt: off
LAYER_FAULTS = (
    LayerFault("rope-base", _ROPE, "the RoPE base is 25% too large",
               "llama", 1, "rope", _rope_base),
    LayerFault("rope-layout", _ROPE, "RoPE pairs neighbouring channels",
               "qwen2", 0, "rope", _rope(lambda **_: {"interleaved": True})),
    LayerFault("yarn-factor", _ROPE, "YaRN's attention factor is left out",
               "qwen3", 1, "rope", _rope(lambda **_: {"factor": 1.0})),
    LayerFault("positions-per-step", "Wrong position origin, lost prefix", "RoPE takes a row's index for its position",
               "llama", 0, "rope", _with_pass("mixer", _rows_as_positions)),
    LayerFault("norm-eps", _OPTION, "a norm uses the default eps, not the config's",
               "llama", 0, "attention_norm", _with_arguments("attention_norm", "rmsnorm", lambda **_: {"eps": 1e-6})),
    LayerFault("norm-eps-slightly", _OPTION, "a norm's eps is 10% too large, which one rounding to bf16 hides",
               "qwen3", 1, "mlp_norm", _with_arguments("mlp_norm", "rmsnorm", lambda eps, **_: {"eps": 1.1 * eps})),
    LayerFault("norm-order", _WIRING, "a norm applies its weight before it normalises",
               "qwen2", 1, "mlp_norm", _with_op("mlp_norm", rmsnorm=_weight_first)),
    LayerFault("norms-swapped", _WEIGHTS, "a layer's two norms have each other's weights",
               "qwen3", 1, "attention_norm", _swapped_norms),
    LayerFault("qk-norm-skipped", _OPTION, "queries and keys are not normalised",
               "qwen3", 1, "q_norm", _no_qk_norm),
    LayerFault("bias-missing", _OPTION, "the QKV bias is not loaded",
               "qwen2", 1, "qkv_proj", _no_bias),
    LayerFault("gate-up-swapped", _WEIGHTS, "the gate and up projections are stacked in the wrong order",
               "qwen2", 0, "gate_up_proj", _with_op("mlp.gate_up_proj", linear=_up_before_gate)),
    LayerFault("layers-swapped", _WEIGHTS, "two layers have each other's down projection",
               "qwen3", 0, "down_proj", _swapped_layers),
    LayerFault("wrong-activation", _OPTION, "GELU in place of SiLU",
               "llama", 1, "activation", _with_op("mlp", gated_activation=_gelu)),
    LayerFault("sum-in-bf16", _PRECISION, "a projection keeps its running sum in bf16",
               "llama", 1, "o_proj", _with_op("mixer.o_proj", linear=_summed_in_dtype)),
    LayerFault("residual-dropped", _WIRING, "the residual around attention is dropped",
               "llama", 1, "attention_residual", _no_residual),
    LayerFault("mlp-unnormalised", _WIRING, "the MLP reads the hidden state from before its norm",
               "qwen3", 0, "gate_up_proj", _unnormalised_mlp),
    LayerFault("softmax-scale", _ROPE, "the softmax scale is 5% too large",
               "qwen3", 1, "attention", _with_attention(lambda scale, **_: {"scale": 1.05 * scale})),
    LayerFault("window-one-more", "Window off by one", "the sliding window holds one key too many",
               "qwen2", 1, "attention", _with_attention(lambda window, **_: {"window": window + 1})),
    LayerFault("stale-page-table", "Stale graph buffers", "a decoding request reads another's pages",
               "llama", 1, "attention", _with_attention(_stale_pages)),
    LayerFault("wrong-slot", "Stride assumed", "keys and values are written one slot early",
               "llama", 0, "cache_write", _write(lambda slots, **_: {"slots": slots - 1})),
    LayerFault("kv-scale-on-write", "KV scale misused", "fp8 values are divided by a scale that is never undone",
               "qwen3", 1, "cache_write", _write(_doubled_scale), kv_dtype="e4m3"),
)
# fmt: on
FAULTS = tuple(EngineFault(fault.name, fault.kind, fault.description, fault.detect) for fault in LAYER_FAULTS)
