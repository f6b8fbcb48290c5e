"""Faults in recurrent layers and in the slots that they are given. `trueup verify` must name the place, in bf16."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueup.detection.kinds import DROPPED, PHASE, SNAPSHOT, STALE, UNEVEN
from trueup.engine_faults import wrap
from trueup.engine_faults.planting import Change, LayerFault, ModelFault, Plant, with_op, with_pass
from trueup.tiny import FAMILIES
from trueup_engine.layers import Pass
from trueup_engine.ops import recurrent


def _with_arguments(op: str, change: Change) -> Plant:
    return with_op("mixer", **{op: lambda **given: getattr(recurrent, op)(**given | change(**given))})


def _reading(slots: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Plant:
    """`slots` gets the lengths, the read slots and the write slots, and gives other slots to read."""

    def edit(run: Pass, layer: int) -> Pass:
        assert run.sequences
        return replace(run, sequences=run.sequences._replace(read_slots=slots(*run.sequences)))

    return with_pass("mixer", edit)


def _in_place(**given: Any) -> Tensor:
    out, state, read = recurrent.delta_rule(**given), given["state"], given["read_slots"]
    state[read[read > 0]] = state[given["write_slots"][read > 0]]
    return out


def _dirty_if_single(lengths: Tensor, read: Tensor, write: Tensor) -> Tensor:
    return torch.where((lengths == 1) & (read == 0), write, read)


def _zeros_for_prompts(q_lens: Tensor, read_slots: Tensor, **_: Any) -> dict[str, Any]:
    return {"read_slots": read_slots * (q_lens <= 1)}


def _neighbours_when_decoding(read_slots: Tensor, single_tokens: bool, **_: Any) -> dict[str, Any]:
    return {"read_slots": read_slots.roll(1)} if single_tokens else {}


def _first_channels_decay(a: Tensor, dt_bias: Tensor, **_: Any) -> dict[str, Any]:
    return {"a": a[..., 0], "dt_bias": dt_bias[:, 0], "per_channel": False}


def _no_multipliers(blocks: dict[int, Any], layer: int) -> None:
    blocks[layer].mixer.ssm.factors = 1.0


def _snapshots_off_the_grid(engine: Any) -> None:
    cache = engine.cache

    def reserve(real: Callable[..., int], *arguments: Any, **named: Any) -> int:
        cache.prefix_cache = False  # so the chunk is not cut at a page's end
        reserved, cache.prefix_cache = real(*arguments, **named), True
        return reserved

    def advance(real: Callable[..., None], lease: Any, *arguments: Any, **named: Any) -> None:
        real(lease, *arguments, **named)
        if cache.page_size <= lease.computed <= len(lease.tokens):
            cache.states.publish(lease.states.slots[0], lease.path[-1])

    wrap(cache, "reserve", reserve)
    wrap(cache, "advance", advance)


def _latent_layers_by_model_index(engine: Any) -> None:
    caches = list(engine.runner.caches.values())
    engine.runner.caches = {layer: caches[min(layer, len(caches) - 1)] for layer in engine.runner.caches}


_KIMI = FAMILIES["kimi_linear"].config["linear_attn_config"]
_TWO_LATENT_LAYERS = {"num_hidden_layers": 3, "linear_attn_config": _KIMI | {"full_attn_layers": [2, 3]}}

# fmt: off
FAULTS = (
    LayerFault("snapshot-overwritten", SNAPSHOT, "a step also updates the state that it read, which is a snapshot",
               "qwen3_next", 0, "delta_rule", with_op("mixer", delta_rule=_in_place)),
    LayerFault("conv-history-lost", SNAPSHOT, "each chunk of a prompt starts its convolution from zeros",
               "kimi_linear", 0, "causal_conv", _with_arguments("causal_conv", _zeros_for_prompts)),
    LayerFault("one-token-on-a-dirty-slot", PHASE, "a prompt of one token is taken for decoding, and finds old state",
               "nemotron_h", 3, "causal_conv", _reading(_dirty_if_single)),
    LayerFault("stale-state-slots", STALE, "a decoding request reads another's state",
               "falcon_h1", 1, "mamba2", _with_arguments("mamba2", _neighbours_when_decoding)),
    LayerFault("one-decay-per-head", DROPPED, "KDA's channels all decay alike",
               "kimi_linear", 0, "delta_rule", _with_arguments("delta_rule", _first_channels_decay)),
    LayerFault("skip-term-dropped", DROPPED, "Mamba's D is not loaded",
               "nemotron_h", 0, "mamba2", _with_arguments("mamba2", lambda D, **_: {"D": 0 * D})),
    LayerFault("gate-after-the-norm", DROPPED, "mamba_norm_before_gate is ignored",
               "falcon_h1", 0, "gated_norm", _with_arguments("gated_norm", lambda **_: {"gate_first": False})),
    LayerFault("ssm-multipliers-dropped", DROPPED, "Falcon-H1's ssm_multipliers are not applied",
               "falcon_h1", 1, "ssm_scale", _no_multipliers),
    ModelFault("snapshot-off-the-grid", SNAPSHOT, "the state after a chunk is filed under the chunk's last full page",
               "qwen3_next", "layer 0, causal_conv", _snapshots_off_the_grid, 40),
    ModelFault("hybrid-pool-by-layer-number", UNEVEN,
               "beside linear layers, latent ones index their pool by the model's layer numbers, so two share a cache",
               "kimi_linear", "layer 1, attention", _latent_layers_by_model_index, settings=_TWO_LATENT_LAYERS),
)
# fmt: on
