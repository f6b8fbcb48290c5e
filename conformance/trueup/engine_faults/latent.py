"""Faults in latent and sparse attention. `trueup verify` must name the layer and the operation, in bf16."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trueup.detection.kinds import BASE_TWO, CONSTANT, DROPPED, KEY_CHOICE, KV_SCALE, ORIGIN, PRECISION, STALE
from trueup.engine_faults import wrap
from trueup.engine_faults.planting import Blocks, LayerFault, Plant, with_arguments, with_op, with_pass
from trueup_engine.layers import Pass
from trueup_engine.ops import sparse
from trueup_engine.parts.latent import LatentPlan

# With 96 tokens, the long prompt's second step finds a whole chunk of prefix.
LatentFault = partial(LayerFault, tokens=96)


def _with_plan(edit: Callable[[LatentPlan], LatentPlan]) -> Plant:
    def edited(run: Pass, layer: int) -> Pass:
        return replace(run, layers={layer: replace(run.layers[layer], plan=edit(run.layers[layer].plan))})

    return with_pass("mixer", edited)


def _rescaled(absorbed: float, expanded: float) -> Plant:
    def times(plan: Any, factor: float) -> Any:
        return plan and replace(plan, arguments=plan.arguments | {"scale": factor * plan.arguments["scale"]})

    def edit(plan: LatentPlan) -> LatentPlan:
        expansions = [
            replace(each, pieces=[(pages, times(own, expanded)) for pages, own in each.pieces])
            for each in plan.expansions
        ]
        return replace(plan, absorbed=times(plan.absorbed, absorbed), expansions=expansions)

    return _with_plan(edit)


def _without_chunks(plan: LatentPlan) -> LatentPlan:
    return replace(plan, expansions=[replace(each, pieces=each.pieces[:1]) for each in plan.expansions])


def _in_base_two(lse_a: Tensor, lse_b: Tensor, **_: Any) -> dict[str, Tensor]:
    return {"lse_a": lse_a / math.log(2), "lse_b": lse_b / math.log(2)}


def _rope_part_through(dtype: torch.dtype) -> Plant:
    return with_arguments("mixer", "cache_write", lambda v, **_: {"v": v.to(dtype).to(v.dtype)})


def _latents_expanded_from_fp8(blocks: Blocks, layer: int) -> None:
    wrap(blocks[layer].mixer, "expand", lambda real, cache, *rest: real(cache.to(torch.float8_e4m3fn), *rest))


def _rope_part_left_in_bf16(v: Tensor, v_cache: Tensor, **_: Any) -> dict[str, Tensor]:
    as_stored = v.contiguous().view(v_cache.dtype)[..., : v.shape[-1]]
    return {"v": as_stored.to(v.dtype).nan_to_num()}


def _latents_expanded_as_bytes(blocks: Blocks, layer: int) -> None:
    wrap(blocks[layer].mixer, "expand", lambda real, cache, *rest: real(cache.view(torch.uint8), *rest))


def _paired(part: str, *, interleaved: bool) -> Plant:
    def plant(blocks: Blocks, layer: int) -> None:
        mixer = blocks[layer].mixer
        (mixer.indexer if part == "indexer" else mixer).rotate.options["interleaved"] = interleaved

    return plant


def _no_norm_bias(blocks: Blocks, layer: int) -> None:
    blocks[layer].mixer.indexer.k_norm.bias = None


def _indexing(change: Callable[..., dict[str, Any]]) -> Plant:
    return with_op("mixer", index_topk=lambda **given: sparse.index_topk(**given | change(**given)))


def _one_key_short(top_k: int, **given: Any) -> Tensor:
    return torch.nn.functional.pad(sparse.index_topk(top_k=top_k - 1, **given), (0, 1), value=-1)


def _index_keys_only_for_prompts(run: Pass, layer: int) -> Pass:
    return replace(run, ops=replace(run.ops, cache_write=lambda **_: None)) if run.single_tokens else run


def _stale_index_keys(blocks: Blocks, layer: int) -> None:
    """The indexer reads a copy of its cache that only steps with a prompt refresh."""
    kept: dict[str, Tensor] = {}

    def cache(k_cache: Tensor, requests: Tensor, lengths: Tensor, **_: Any) -> dict[str, Tensor]:
        live = requests[lengths > 0]
        if len(live.unique()) < len(live):
            kept["k_cache"] = k_cache.clone()
        return kept

    _indexing(cache)(blocks, layer)


def _latest_keys(chosen: Tensor, **given: Any) -> Tensor:
    window = chosen.amax(1, keepdim=True) - torch.arange(chosen.shape[1], dtype=chosen.dtype)
    return sparse.sparse_attention(chosen=window.clamp(min=-1), **given)


_UNSHARPENED = (1 + 0.05 * math.log(16)) ** -2  # for the tiny checkpoints' YaRN
_V3, _V32 = "deepseek_v3", "deepseek_v32"

# fmt: off
FAULTS = (
    LatentFault("mla-absorbed-scale", CONSTANT, "the softmax scale is 5% too large, on the absorbed route only",
                _V3, 1, "attention", _rescaled(1.05, 1)),
    LatentFault("mla-expanded-scale", CONSTANT, "the softmax scale is 5% too large, on the expanded route only",
                _V3, 0, "attention", _rescaled(1, 1.05)),
    LatentFault("mla-mscale-dropped", CONSTANT, "YaRN's mscale_all_dim is left out of the softmax scale",
                _V3, 1, "attention", _rescaled(_UNSHARPENED, _UNSHARPENED)),
    LatentFault("mla-scale-of-the-latent", CONSTANT, "the absorbed route derives its scale from the cache's width",
                _V3, 0, "attention", _rescaled(math.sqrt(64 / 80), 1)),
    LatentFault("mla-rope-layout", CONSTANT, "the rotary parts are paired in halves",
                _V3, 1, "rope", _paired("mixer", interleaved=False)),
    LatentFault("mla-merge-in-base-2", BASE_TWO, "the chunks of a prefix are merged by LSEs in base 2",
                _V3, 1, "attention", with_arguments("mixer", "merge_states", _in_base_two)),
    LatentFault("mla-prefix-lost", ORIGIN, "the chunks of a prefix are left out",
                _V3, 0, "attention", _with_plan(_without_chunks)),
    LatentFault("mla-rope-part-in-e5m2", PRECISION, "the rotary keys reach an e4m3 cache through e5m2",
                _V3, 1, "cache_write", _rope_part_through(torch.float8_e5m2), kv_dtype="e4m3"),
    LatentFault("mla-latents-in-fp8", PRECISION, "a bf16 cache passes through e4m3 before it is expanded",
                _V3, 1, "attention", _latents_expanded_from_fp8),
    LatentFault("mla-rope-part-not-cast", KV_SCALE, "the rotary keys' bf16 bytes are copied into an e4m3 cache",
                _V3, 0, "cache_write", with_arguments("mixer", "cache_write", _rope_part_left_in_bf16), "e4m3"),
    LatentFault("mla-latents-as-bytes", KV_SCALE, "an e4m3 cache is expanded as the uint8 in which it is kept",
                _V3, 0, "attention", _latents_expanded_as_bytes, "e4m3"),
    LatentFault("index-rope-layout", CONSTANT, "the indexer pairs neighbouring channels, as the attention does",
                _V32, 0, "index_rope", _paired("indexer", interleaved=True)),
    LatentFault("index-norm-bias", DROPPED, "the bias of the indexer's LayerNorm is not loaded",
                _V32, 1, "index_k_norm", _no_norm_bias),
    LatentFault("index-weights-ignored", KEY_CHOICE, "all of the indexer's heads count alike",
                _V32, 1, "index_topk", _indexing(lambda weights, **_: {"weights": torch.ones_like(weights)})),
    LatentFault("index-one-key-short", KEY_CHOICE, "one key too few is chosen",
                _V32, 0, "index_topk", with_op("mixer", index_topk=_one_key_short)),
    LatentFault("index-keys-not-stored", KEY_CHOICE, "decoding steps do not write the index cache",
                _V32, 1, "cache_write", with_pass("mixer.indexer", _index_keys_only_for_prompts)),
    LatentFault("index-cache-stale", STALE, "decoding steps score an old copy of the index cache",
                _V32, 1, "index_topk", _stale_index_keys),
    LatentFault("sparse-choice-ignored", KEY_CHOICE, "attention reads a window of keys, not the chosen ones",
                _V32, 0, "attention", with_op("mixer", sparse_attention=_latest_keys)),
)
# fmt: on
