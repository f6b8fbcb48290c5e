"""Faults in one layer's mixture of experts. `trueup verify` must name that layer, and the operation, in bf16."""

from typing import Any

import torch
from torch import Tensor

from trueup.engine_faults import EngineFault
from trueup.engine_faults.layers import Blocks, LayerFault, Plant, _with_op
from trueup.faults import moe_route
from trueup_engine.ops import portable


def _with_setting(member: str, **settings: Any) -> Plant:
    return lambda blocks, layer: getattr(blocks[layer].mlp, member).settings.update(settings)


def _dealt_in_turn(blocks: Blocks, layer: int) -> None:
    tensors = blocks[layer].mlp.experts.tensors
    dealt = torch.arange(len(tensors["up"])).view(2, -1).T.flatten()
    tensors.update({name: tensor[dealt] for name, tensor in tensors.items()})


def _rounded_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return portable.linear(x, weight, bias).bfloat16().float()


def _shared_twice(blocks: Blocks, layer: int) -> None:
    shared = blocks[layer].mlp.shared
    blocks[layer].mlp.shared = lambda hidden, run: 2 * shared(hidden, run)


_CHOICE, _OPTION = "Expert choice or map", "Option silently dropped"

# fmt: off
EXPERT_FAULTS = (
    LayerFault("experts-permuted", _CHOICE, "experts are loaded in turn, and looked up in runs",
               "qwen3_moe", 1, "experts", _dealt_in_turn),
    LayerFault("barred-experts-score-zero", _CHOICE, "experts outside the top groups beat those with negative merits",
               "deepseek_v3", 1, "expert_choice", _with_op("mlp", moe_route=moe_route.BarredExpertsScoreZero)),
    LayerFault("groups-by-their-best", _CHOICE, "a group is scored by its best expert, not by two",
               "deepseek_v3", 1, "expert_choice", _with_setting("router", group_top=1)),
    LayerFault("not-renormalised", _OPTION, "norm_topk_prob is ignored",
               "qwen3_moe", 0, "expert_weights", _with_setting("router", renormalise=False)),
    LayerFault("router-in-bf16", "Precision lost", "the router's logits are rounded to bf16",
               "qwen3_moe", 1, "router", _with_op("mlp", router_logits=_rounded_logits)),
    LayerFault("shared-expert-twice", "Replicated tensor summed as partial", "the shared expert is added twice",
               "deepseek_v3", 1, "expert_sum", _shared_twice),
)
# fmt: on
FAULTS = tuple(EngineFault(fault.name, fault.kind, fault.description, fault.detect) for fault in EXPERT_FAULTS)
