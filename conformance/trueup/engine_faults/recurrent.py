"""Faults in recurrent layers and in the slots that they are given. `trueup verify` must name the place, in bf16."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueup.detection.kinds import DROPPED, PHASE, SNAPSHOT, STALE
from trueup.engine_faults.planting import Change, LayerFault, Plant, with_op, with_pass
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
)
# fmt: on
