"""The operations of mixtures of experts, in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trueup_engine.ops.portable import gated_activation
from trueup_engine.ops.quantised import Matrix, dense

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "clamped_swiglu", "relu2")


def moe_route(
    logits: Tensor,  # float32 [tokens, experts]
    top_k: int,
    scoring: str = "softmax",  # or "sigmoid"
    bias: Tensor | None = None,  # float32 [experts], added to the scores for the choice alone
    groups: int = 1,  # equal runs of experts
    top_groups: int = 1,  # those that may be chosen from
    group_top: int = 1,  # a group's score is the sum of this many of its best
    renormalise: bool = False,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The chosen experts' ids, int32 [tokens, top_k] in any order, and their weights, float32.

    A weight is scale * score, divided by the sum of the chosen scores plus 1e-20 if `renormalise`.
    """
    require_scoring(scoring)
    scores = logits.softmax(-1) if scoring == "softmax" else _sigmoid(logits)
    # Scores saturate and underflow, so the logits rank them better where they can.
    merits = scores + bias if bias is not None else scores if group_top > 1 else logits
    if top_groups < groups:
        grouped = merits.unflatten(1, (groups, -1))
        best = grouped.topk(group_top).values.sum(-1).topk(top_groups).indices
        barred = grouped.new_ones(grouped.shape[:2], dtype=torch.bool).scatter_(1, best, False)
        merits = grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)
    ids = merits.topk(top_k).indices
    weights = scores.gather(1, ids)
    if renormalise:
        weights = weights / sum(weights.split(1, 1), 1e-20)  # in one order, whatever the batch
    return ids.int(), weights * scale


@dataclass(frozen=True)
class Products:
    """The operations that multiply, given those that they are made of."""

    linear: Callable[..., Tensor] = functional.linear
    gated: Callable[..., Tensor] = gated_activation

    def router_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`linear` with a float32 result, since rounded logits would tie."""
        return self.linear(x.float(), weight.float(), None if bias is None else bias.float())

    def moe_experts(
        self,
        x: Tensor,  # [tokens, hidden]
        ids: Tensor,  # int32 [tokens, top_k]; a token's are distinct, or -1, which is skipped
        weights: Tensor,  # float32 [tokens, top_k]
        up: Matrix,  # [experts, 2 * width, hidden], the gate's rows first; "relu2" has no gate
        down: Matrix,  # [experts, hidden, width]
        up_bias: Tensor | None = None,  # [experts, up's rows]
        down_bias: Tensor | None = None,  # [experts, hidden]
        activation: str = "silu",
        alpha: float = 1.702,  # this and the next are of "clamped_swiglu"
        limit: float = 7.0,
        weigh_input: bool = False,
    ) -> Tensor:
        """The sum of weight * expert(x) over each token's experts, or of expert(weight * x). [tokens, hidden].

        Only on a CPU does it look at the ids. Elsewhere that would wait for the device, so each expert takes all.
        """
        require_activation(activation)

        def weighted(expert: int, x: Tensor, weight: Tensor) -> Tensor:
            x = (x * weight).to(x.dtype) if weigh_input else x
            raised = self.linear(x, dense(up[expert], x.dtype), None if up_bias is None else up_bias[expert])
            opened = expert_activation(raised, activation, alpha, limit, self.gated)
            lowered = self.linear(
                opened, dense(down[expert], x.dtype), None if down_bias is None else down_bias[expert]
            )
            return lowered.float() if weigh_input else lowered * weight

        out = torch.zeros_like(x, dtype=torch.float32)
        if x.device.type == "cpu":
            ranked, order = ids.flatten().sort(stable=True)
            present, counts = (each.tolist() for each in ranked.unique_consecutive(return_counts=True))
            runs = (order // ids.shape[1]).split(counts), weights.flatten()[order, None].split(counts)
            for expert, tokens, weight in zip(present, *runs, strict=True):
                if expert >= 0:
                    out.index_add_(0, tokens, weighted(expert, x[tokens], weight))
        else:
            for expert in range(up.shape[0]):
                chosen = ids == expert
                weight = weights.where(chosen, 0).sum(1, keepdim=True)
                out += weighted(expert, x, weight).where(chosen.any(1, keepdim=True), 0)
        return out.to(x.dtype)


moe_experts = Products().moe_experts


def expert_activation(
    x: Tensor, activation: str, alpha: float, limit: float, gated: Callable[..., Tensor] = gated_activation
) -> Tensor:
    if activation == "relu2":
        return x.relu().square()
    if activation != "clamped_swiglu":
        return gated(x, activation)
    gate, up = x.float().chunk(2, -1)
    gate = gate.clamp(max=limit)
    return (gate * _sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)).to(x.dtype)


def _sigmoid(x: Tensor) -> Tensor:
    """torch's own rounds the last few elements of a tensor otherwise, so a row would depend on its batch."""
    return 1 / (1 + (-x).exp())


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not x.is_cuda or x.dtype == torch.float32:
        return Products().router_logits(x, weight, bias)
    out = torch.mm(x, weight.T, out_dtype=torch.float32)
    return out if bias is None else out.add_(bias)


def require_scoring(scoring: str) -> None:
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"unknown scoring {scoring!r}: choose softmax or sigmoid")


def require_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}: choose from {', '.join(ACTIVATIONS)}")


@dataclass(frozen=True)
class ExpertOps:
    """Their fields of `Ops`."""

    router_logits: Callable[..., Tensor] = router_logits
    moe_route: Callable[..., tuple[Tensor, Tensor]] = moe_route
    moe_experts: Callable[..., Tensor] = moe_experts
