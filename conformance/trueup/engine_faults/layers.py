"""Faults inside one layer. `trueup verify` must name that layer, and the operation, in bf16."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trueup.detection.kinds import (
    CONSTANT,
    DROPPED,
    KV_SCALE,
    ORIGIN,
    PRECISION,
    STALE,
    STRIDE,
    WEIGHTS,
    WINDOW,
    WIRING,
)
from trueup.engine_faults.planting import Blocks, LayerFault, Plant, with_arguments, with_attention, with_op, with_pass
from trueup.tiny import FAMILIES
from trueup.verifying.plan import Plan
from trueup_engine.families import parse_config
from trueup_engine.layers import Pass
from trueup_engine.ops import portable


def _rope_base(blocks: Blocks, layer: int) -> None:
    mixer = blocks[layer].mixer
    pairs = len(mixer.inv_freq)
    mixer.inv_freq = mixer.inv_freq * 1.25 ** -(torch.arange(pairs) / pairs)


def _without_rope_keys(family: str, *keys: str) -> Plant:
    """The frequencies of a loader that does not know these keys of the config."""

    def plant(blocks: Blocks, layer: int) -> None:
        config = FAMILIES[family].config
        known = {key: value for key, value in config["rope_parameters"].items() if key not in keys}
        mixer: Any = parse_config({**config, "rope_parameters": known}).layers[layer].mixer
        blocks[layer].mixer.inv_freq = torch.tensor(mixer.rope.inv_freq, dtype=torch.float32)

    return plant


def _within_the_original_limit(positions: Tensor, **_: Any) -> dict[str, Any]:
    limit = FAMILIES["llama"].config["rope_parameters"]["original_max_position_embeddings"]
    return {"positions": positions.clamp(max=limit - 1)}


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


_rope, _write = partial(with_arguments, "mixer", "rope"), partial(with_arguments, "mixer", "cache_write")

# fmt: off
FAULTS = (
    LayerFault("rope-base", CONSTANT, "the RoPE base is 25% too large",
               "llama", 1, "rope", _rope_base),
    LayerFault("rope-layout", CONSTANT, "RoPE pairs neighbouring channels",
               "qwen2", 0, "rope", _rope(lambda **_: {"interleaved": True})),
    LayerFault("yarn-factor", CONSTANT, "YaRN's attention factor is left out",
               "qwen3", 1, "rope", _rope(lambda **_: {"factor": 1.0})),
    LayerFault("yarn-default-betas", CONSTANT, "YaRN's beta_fast and beta_slow are left at their defaults",
               "qwen3", 0, "rope", _without_rope_keys("qwen3", "beta_fast", "beta_slow")),
    LayerFault("yarn-always-truncates", CONSTANT, "YaRN's truncate=false is ignored",
               "gpt_oss", 0, "rope", _without_rope_keys("gpt_oss", "truncate")),
    LayerFault("rope-table-too-short", CONSTANT, "the table of rotations ends at original_max_position_embeddings",
               "llama", 1, "rope", _rope(_within_the_original_limit), tokens=Plan.tokens),
    LayerFault("positions-per-step", ORIGIN, "RoPE takes a row's index for its position",
               "llama", 0, "rope", with_pass("mixer", _rows_as_positions)),
    LayerFault("norm-eps", DROPPED, "a norm uses the default eps, not the config's",
               "llama", 0, "attention_norm", with_arguments("attention_norm", "rmsnorm", lambda **_: {"eps": 1e-6})),
    LayerFault("norm-eps-slightly", DROPPED, "a norm's eps is 10% too large, which one rounding to bf16 hides",
               "qwen3", 1, "mlp_norm", with_arguments("mlp_norm", "rmsnorm", lambda eps, **_: {"eps": 1.1 * eps})),
    LayerFault("norm-order", WIRING, "a norm applies its weight before it normalises",
               "qwen2", 1, "mlp_norm", with_op("mlp_norm", rmsnorm=_weight_first)),
    LayerFault("norms-swapped", WEIGHTS, "a layer's two norms have each other's weights",
               "qwen3", 1, "attention_norm", _swapped_norms),
    LayerFault("qk-norm-skipped", DROPPED, "queries and keys are not normalised",
               "qwen3", 1, "q_norm", _no_qk_norm),
    LayerFault("bias-missing", DROPPED, "the QKV bias is not loaded",
               "qwen2", 1, "qkv_proj", _no_bias),
    LayerFault("gate-up-swapped", WEIGHTS, "the gate and up projections are stacked in the wrong order",
               "qwen2", 0, "gate_up_proj", with_op("mlp.gate_up_proj", linear=_up_before_gate)),
    LayerFault("layers-swapped", WEIGHTS, "two layers have each other's down projection",
               "qwen3", 0, "down_proj", _swapped_layers),
    LayerFault("wrong-activation", DROPPED, "GELU in place of SiLU",
               "llama", 1, "activation", with_op("mlp", gated_activation=_gelu)),
    LayerFault("sum-in-bf16", PRECISION, "a projection keeps its running sum in bf16",
               "llama", 1, "o_proj", with_op("mixer.o_proj", linear=_summed_in_dtype)),
    LayerFault("residual-dropped", WIRING, "the residual around attention is dropped",
               "llama", 1, "attention_residual", _no_residual),
    LayerFault("mlp-unnormalised", WIRING, "the MLP reads the hidden state from before its norm",
               "qwen3", 0, "gate_up_proj", _unnormalised_mlp),
    LayerFault("softmax-scale", CONSTANT, "the softmax scale is 5% too large",
               "qwen3", 1, "attention", with_attention(lambda scale, **_: {"scale": 1.05 * scale})),
    LayerFault("window-one-more", WINDOW, "the sliding window holds one key too many",
               "qwen2", 1, "attention", with_attention(lambda window, **_: {"window": window + 1})),
    LayerFault("stale-page-table", STALE, "a decoding request reads another's pages",
               "llama", 1, "attention", with_attention(_stale_pages)),
    LayerFault("wrong-slot", STRIDE, "keys and values are written one slot early",
               "llama", 0, "cache_write", _write(lambda slots, **_: {"slots": slots - 1})),
    LayerFault("kv-scale-on-write", KV_SCALE, "fp8 values are divided by a scale that is never undone",
               "qwen3", 1, "cache_write", _write(_doubled_scale), kv_dtype="e4m3"),
)
# fmt: on
