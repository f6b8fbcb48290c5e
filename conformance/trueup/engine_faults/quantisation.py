"""What a loader leaves in memory when it misreads a quantised checkpoint. Each is found as those of layers.py are."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from trueup.detection.kinds import KV_SCALE, MISREAD
from trueup.engine_faults.planting import Blocks, LayerFault, Plant, with_pass
from trueup_engine.layers import Pass
from trueup_engine.ops.quantised import QuantisedMatrix, pack, unpack

Misreading = Callable[[QuantisedMatrix], dict[str, Any]]  # gives the fields that come out wrong


def _misread(projection: str, misreading: Misreading) -> Plant:
    def plant(blocks: Blocks, layer: int) -> None:
        linear = attrgetter(projection)(blocks[layer])
        linear.weight = replace(linear.weight, **misreading(linear.weight))

    return plant


def _misread_experts(misreading: Misreading) -> Plant:
    def plant(blocks: Blocks, layer: int) -> None:
        tensors = blocks[layer].mlp.experts.tensors
        tensors["down"] = replace(tensors["down"], **misreading(tensors["down"]))

    return plant


def _nibbles_in_order(weight: QuantisedMatrix) -> dict[str, Any]:
    assert weight.zeros is not None
    rows = torch.arange(weight.shape[0]).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    return {"words": weight.words[:, rows], "zeros": weight.zeros[:, rows]}


def _high_nibble_first(weight: QuantisedMatrix) -> dict[str, Any]:
    return {"words": pack(unpack(weight.words, 4).unflatten(-1, (-1, 2)).flip(-1).flatten(-2), 4)}


def _zeros_as_stored(weight: QuantisedMatrix) -> dict[str, Any]:
    assert weight.zeros is not None
    return {"zeros": weight.zeros - 1}


def _first_scales(weight: QuantisedMatrix) -> dict[str, Any]:
    return {"scales": weight.scales[..., :1].expand_as(weight.scales)}


def _blocks_transposed(weight: QuantisedMatrix) -> dict[str, Any]:
    return {"scales": weight.scales[:, ::128].T.repeat_interleave(128, 1)[:, : weight.shape[0]]}


def _with_cache_scales(change: Callable[..., tuple[Any, Any]]) -> Plant:
    def plant(blocks: Blocks, layer: int) -> None:
        mixer = blocks[layer].mixer
        if mixer.cache_scales[0] is not None:
            mixer.cache_scales = change(*mixer.cache_scales)

    return plant


def _scaled_on_read(k_scale: float, v_scale: float) -> Plant:
    def edit(run: Pass, layer: int) -> Pass:
        def attend(plan: Any, q: Tensor, k_cache: Tensor, v_cache: Tensor, *others: Any) -> Any:
            k, v = (
                (cache.float() * scale).to(cache.dtype) for cache, scale in ((k_cache, k_scale), (v_cache, v_scale))
            )
            return run.backend.run(plan, q, k, v, *others)

        backend: Any = SimpleNamespace(run=attend)
        return replace(run, backend=backend)

    return with_pass("mixer", edit)


# fmt: off
FAULTS = (
    LayerFault("awq-nibble-order", MISREAD, "AWQ's nibbles are read in order",
               "llama-awq", 1, "o_proj", _misread("mixer.o_proj", _nibbles_in_order)),
    LayerFault("gptq-zero-points", MISREAD, "GPTQ's zero points are used as stored, 1 too small",
               "qwen2-gptq", 0, "down_proj", _misread("mlp.down_proj", _zeros_as_stored)),
    LayerFault("gptq-order-lost", MISREAD, "the weights are sorted by g_idx, but the inputs are not",
               "qwen2-gptq", 1, "qkv_proj", _misread("mixer.qkv_proj", lambda _: {"order": None})),
    LayerFault("fused-scales-shared", MISREAD, "all of a fused projection uses its first block's scales",
               "qwen3-fp8-block", 1, "gate_up_proj", _misread("mlp.gate_up_proj", _first_scales)),
    LayerFault("block-scales-transposed", MISREAD, "the grid of block scales is transposed",
               "qwen3-fp8-block", 0, "down_proj", _misread("mlp.down_proj", _blocks_transposed)),
    LayerFault("expert-scales-shared", MISREAD, "every expert uses the first one's scales",
               "qwen3_moe-int8-block", 1, "experts",
               _misread_experts(lambda weight: {"scales": weight.scales[:1].expand_as(weight.scales)})),
    LayerFault("mxfp4-nibble-order", MISREAD, "MXFP4's high nibble is read first",
               "gpt_oss-mxfp4", 0, "experts", _misread_experts(_high_nibble_first)),
    LayerFault("kv-scales-not-loaded", KV_SCALE, "an fp8 cache ignores the calibrated scales",
               "llama-fp8-channel", 0, "cache_write", _with_cache_scales(lambda k, v: (k / k, v / v)), "e4m3"),
    LayerFault("kv-scales-swapped", KV_SCALE, "keys and values have each other's scale",
               "qwen3-fp8-block", 1, "cache_write", _with_cache_scales(lambda k, v: (v, k)), "e4m3"),
    LayerFault("kv-scales-beside-bf16", KV_SCALE, "attention applies the calibrated scales to a bf16 cache",
               "llama-fp8-channel", 1, "attention", _scaled_on_read(0.009, 0.037)),
    LayerFault("kv-scales-absent", KV_SCALE, "with no calibrated scales, an fp8 cache is read with a placeholder of -1",
               "llama", 1, "attention", _scaled_on_read(-1, -1), "e4m3"),
)
# fmt: on
