"""Faults in sinks, chunks, Llama 4's scaling and fused projections. Each is found as those of layers.py are."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueup.detection.kinds import CONSTANT, DROPPED, STRIDE, WEIGHTS, WINDOW
from trueup.engine_faults.planting import Blocks, LayerFault, Plant, with_arguments, with_attention, with_op
from trueup_engine.ops import portable


def _with_spec(**changes: Any) -> Plant:
    def plant(blocks: Blocks, layer: int) -> None:
        blocks[layer].mixer.spec = replace(blocks[layer].mixer.spec, **changes)

    return plant


def _with_sinks(change: Any) -> Plant:
    def plant(blocks: Blocks, layer: int) -> None:
        blocks[layer].mixer.sinks = change(blocks[layer].mixer.sinks)

    return plant


def _misread(sinks: Tensor) -> Tensor:
    """Pairs of bf16 values as one float32 each, and zeros past their end."""
    return torch.cat([sinks.bfloat16().view(torch.float32), sinks.new_zeros(len(sinks) // 2)])


def _rope_everywhere(blocks: Blocks, layer: int) -> None:
    mixer, turning = blocks[layer].mixer, blocks[layer - 1].mixer
    mixer.spec, mixer.inv_freq = replace(mixer.spec, rope=turning.spec.rope), turning.inv_freq


def _no_unit_norms(blocks: Blocks, layer: int) -> None:
    blocks[layer].mixer.unit_norms = []


def _last_channels(q: Tensor, k: Tensor, **others: Any) -> tuple[Tensor, ...]:
    half = q.shape[-1] // 2
    return tuple(each.roll(half, -1) for each in portable.rope(q.roll(half, -1), k.roll(half, -1), **others))


def _grouped_rows(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """Four query heads and two KV heads of 32 channels, taken as (q, q, k, v) twice."""
    return portable.linear(x, weight, bias).view(len(x), 8, -1)[:, [0, 1, 4, 5, 2, 6, 3, 7]].flatten(1)


# fmt: off
FAULTS = (
    LayerFault("sinks-dropped", DROPPED, "attention is not given its sinks",
               "gpt_oss", 1, "attention", _with_sinks(lambda sinks: torch.full_like(sinks, -torch.inf))),
    LayerFault("sinks-scaled", DROPPED, "the softmax scale is applied to the sinks too",
               "gpt_oss", 0, "attention", _with_sinks(lambda sinks: sinks / 8)),
    LayerFault("sinks-in-bf16", STRIDE, "sinks that are stored in bf16 are read as float32",
               "gpt_oss", 1, "attention", _with_sinks(_misread)),
    LayerFault("sinks-by-kv-head", STRIDE, "each query head takes the sink at its KV head's index",
               "gpt_oss", 0, "attention", _with_sinks(lambda sinks: sinks[torch.arange(len(sinks)) // 2])),
    LayerFault("window-without-query", WINDOW, "the window is passed less one to a kernel that counts the query",
               "gpt_oss", 0, "attention", with_attention(lambda window, **_: {"window": window - 1})),
    LayerFault("chunk-as-window", WINDOW, "a chunked layer slides a window of the chunk's size",
               "llama4", 0, "attention", with_attention(lambda chunk, **_: {"chunk": None, "window": chunk})),
    LayerFault("chunk-ignored", DROPPED, "a chunked layer sees all keys",
               "llama4", 0, "attention", with_attention(lambda **_: {"chunk": None})),
    LayerFault("temperature-dropped", DROPPED, "queries do not grow with their position",
               "llama4", 1, "temperature", _with_spec(temperature=None)),
    LayerFault("temperature-late", CONSTANT, "the temperature rises every 7 positions, not every 6",
               "llama4", 1, "temperature", _with_spec(temperature=(7, 0.3))),
    LayerFault("rope-in-every-layer", DROPPED, "a layer without RoPE is rotated like the others",
               "llama4", 1, "temperature", _rope_everywhere),
    LayerFault("rope-halves", CONSTANT, "Llama 4's RoPE pairs the halves of a head, as Llama 3's does",
               "llama4", 0, "rope", with_arguments("mixer", "rope", lambda **_: {"interleaved": False})),
    LayerFault("unit-norm-skipped", DROPPED, "queries and keys are not normalised after RoPE",
               "llama4", 0, "q_norm", _no_unit_norms),
    LayerFault("partial-rope-at-end", CONSTANT, "partial RoPE turns a head's last channels, not its first",
               "glm4_moe", 1, "rope", with_op("mixer", rope=_last_channels)),
    LayerFault("fused-qkv-by-group", WEIGHTS, "fused QKV rows are taken as grouped by KV head",
               "bailing_moe", 1, "qkv_proj", with_op("mixer.qkv_proj", linear=_grouped_rows)),
)
# fmt: on
