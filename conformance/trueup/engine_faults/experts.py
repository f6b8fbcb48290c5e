"""Faults in one layer's mixture of experts. `trueup verify` must name that layer, and the operation, in bf16."""

from typing import Any

import torch
from torch import Tensor

from trueup.detection.kinds import DROPPED, EXPERTS, PRECISION, SUMMED
from trueup.engine_faults.planting import Blocks, LayerFault, Plant, with_op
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


# fmt: off
FAULTS = (
    LayerFault("experts-permuted", EXPERTS, "experts are loaded in turn, and looked up in runs",
               "qwen3_moe", 1, "experts", _dealt_in_turn),
    LayerFault("barred-experts-score-zero", EXPERTS, "experts outside the top groups beat those with negative merits",
               "deepseek_v3", 1, "expert_choice", with_op("mlp", moe_route=moe_route.BarredExpertsScoreZero)),
    LayerFault("groups-by-their-best", EXPERTS, "a group is scored by its best expert, not by two",
               "deepseek_v3", 1, "expert_choice", _with_setting("router", group_top=1)),
    LayerFault("not-renormalised", DROPPED, "norm_topk_prob is ignored",
               "qwen3_moe", 0, "expert_weights", _with_setting("router", renormalise=False)),
    LayerFault("router-in-bf16", PRECISION, "the router's logits are rounded to bf16",
               "qwen3_moe", 1, "router", with_op("mlp", router_logits=_rounded_logits)),
    LayerFault("shared-expert-twice", SUMMED, "the shared expert is added twice",
               "deepseek_v3", 1, "expert_sum", _shared_twice),
)
# fmt: on
