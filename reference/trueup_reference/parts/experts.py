"""A mixture of experts (Shazeer et al., 2017): each token goes through a few of many MLPs, which a router chooses."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from trueup_reference.calls import Pass
from trueup_reference.operations import gated_activation, linear, sigmoid
from trueup_reference.parts.core import Linear, Part, Shapes, shapes_of

NEVER_ZERO = 1e-20  # added to the sum by which weights are renormalised


def router_scores(logits: np.ndarray, scoring: str) -> np.ndarray:
    logits = np.asarray(logits, np.float64)
    if scoring == "sigmoid":
        return sigmoid(logits)
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def group_scores(merits: np.ndarray, groups: int, group_top: int) -> np.ndarray:
    """[tokens, groups]: the sum of the `group_top` best merits in each run of consecutive experts."""
    return np.sort(np.stack(np.split(merits, groups, axis=1), axis=1))[..., -group_top:].sum(-1)


def expert_choice(
    logits: np.ndarray,  # [tokens, experts]
    top_k: int,
    scoring: str = "softmax",
    bias: np.ndarray | None = None,  # [experts]
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 1,
) -> np.ndarray:
    """[tokens, top_k]: the best experts within the best groups (DeepSeek-AI, 2024). Of equals the lower id wins."""
    merits = router_scores(logits, scoring) + (0 if bias is None else bias)
    ranks = np.argsort(np.argsort(-group_scores(merits, groups, group_top), kind="stable"))
    allowed = np.repeat(ranks < top_groups, merits.shape[1] // groups, axis=1)
    return np.argsort(-np.where(allowed, merits, -np.inf), kind="stable")[:, :top_k]


def expert_weights(
    logits: np.ndarray, ids: np.ndarray, scoring: str = "softmax", renormalise: bool = False, scale: float = 1.0
) -> np.ndarray:
    """[tokens, top_k]. The bias has no part in them. An id that is no expert's has the score 0."""
    is_chosen = ids[..., None] == np.arange(logits.shape[1])
    chosen = np.where(is_chosen, router_scores(logits, scoring)[:, None], 0).sum(-1)
    return scale * (chosen / (chosen.sum(-1, keepdims=True) + NEVER_ZERO) if renormalise else chosen)


def expert_activation(x: np.ndarray, activation: str, alpha: float = 1.702, limit: float = 7.0) -> np.ndarray:
    """x is [tokens, width] for "relu2" (So et al., 2021). For the others it holds the gate, then what it multiplies."""
    if activation == "relu2":
        return np.maximum(x, 0) ** 2
    if activation != "clamped_swiglu":
        return gated_activation(x, activation)
    gate, up = np.split(x, 2, axis=-1)
    gate = np.minimum(gate, limit)
    return gate * sigmoid(alpha * gate) * (np.clip(up, -limit, limit) + 1)


@dataclass(frozen=True)
class PerExpert:
    """Like an array [experts, ...], of which only the experts in use are ever read."""

    experts: int
    read: Callable[[int], np.ndarray]

    def __len__(self) -> int:
        return self.experts

    def __getitem__(self, expert: int) -> np.ndarray:
        return self.read(expert)


Stack = np.ndarray | PerExpert


def mix_experts(
    x: np.ndarray,  # [tokens, hidden]
    ids: np.ndarray,  # [tokens, top_k]; -1 adds nothing
    weights: np.ndarray,  # [tokens, top_k]
    up: Stack,  # [experts, width or 2 * width, hidden]
    down: Stack,  # [experts, hidden, width]
    up_bias: Stack | None = None,
    down_bias: Stack | None = None,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    weigh_input: bool = False,
    between: Callable[[np.ndarray], np.ndarray] = np.asarray,  # for an observer to round the second product's input
) -> np.ndarray:
    """The sum of weight * expert(x) over each token's experts, or of expert(weight * x)."""
    out = np.zeros(x.shape)
    for expert in range(len(up)):
        tokens, slots = np.nonzero(ids == expert)
        if len(tokens):
            weight = weights[tokens, slots, None].astype(np.float64)
            before, after = (weight, 1.0) if weigh_input else (1.0, weight)
            raised = linear(before * x[tokens], up[expert], None if up_bias is None else up_bias[expert])
            opened = between(expert_activation(raised, activation, alpha, limit))
            np.add.at(
                out, tokens, after * linear(opened, down[expert], None if down_bias is None else down_bias[expert])
            )
    return out


KINDS = MappingProxyType(
    {"router": linear, "expert_choice": expert_choice, "expert_weights": expert_weights, "experts": mix_experts}
)


@dataclass(frozen=True)
class Router:
    """A softmax over only the chosen logits is a softmax that is renormalised."""

    name: str
    hidden: int
    experts: int
    top_k: int
    scoring: str = "softmax"  # or "sigmoid"
    renormalise: bool = False
    scale: float = 1.0
    bias: bool = False  # of the logits
    choice_bias: str | None = None  # the tensor in this module that is added to the scores, for the choice alone
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1  # how many of a group's best experts make up its score

    def shapes(self) -> Shapes:
        choice: Shapes = {f"{self.name}.{self.choice_bias}": (self.experts,)} if self.choice_bias else {}
        return Linear(self.name, self.hidden, self.experts, self.bias).shapes() | choice

    def __call__(self, run: Pass, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the weights."""
        logits = run(self.name, "router", {"x": x}, ("weight", "bias") if self.bias else ("weight",))
        bias = {"bias": run.weight(f"{self.name}.{self.choice_bias}")} if self.choice_bias else {}
        rule = {name: getattr(self, name) for name in ("top_k", "scoring", "groups", "top_groups", "group_top")}
        ids = run("expert_choice", "expert_choice", {"logits": logits}, bias, **rule)
        rule = {name: getattr(self, name) for name in ("scoring", "renormalise", "scale")}
        return ids, run("expert_weights", "expert_weights", {"logits": logits, "ids": ids}, **rule)


@dataclass(frozen=True)
class Experts:
    """On disk they are `name`.N.<projection>.weight, or else two tensors for all, with the input dimension first.

    Those are `name`.gate_up_proj, whose gate comes first ("fused") or in the even columns ("interleaved"), and
    `name`.down_proj. Only they can have biases.
    """

    name: str
    experts: int
    hidden: int
    width: int
    activation: str = "silu"
    layout: Literal["separate", "fused", "interleaved"] = "separate"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # with "relu2" there is no gate
    bias: bool = False
    alpha: float = 1.702  # this and the next are of "clamped_swiglu"
    limit: float = 7.0
    weigh_input: bool = False

    def shapes(self) -> Shapes:
        count, hidden, width = self.experts, self.hidden, self.width
        if self.layout == "separate":
            *ups, down = self.projections
            each = dict.fromkeys(ups, (width, hidden)) | {down: (hidden, width)}
            return {f"{self.name}.{n}.{leaf}.weight": shape for n in range(count) for leaf, shape in each.items()}
        shapes: Shapes = {"gate_up_proj": (count, hidden, 2 * width), "down_proj": (count, width, hidden)}
        if self.bias:
            shapes |= {"gate_up_proj_bias": (count, 2 * width), "down_proj_bias": (count, hidden)}
        return {f"{self.name}.{leaf}": shape for leaf, shape in shapes.items()}

    def __call__(self, run: Pass, x: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        settings = {name: getattr(self, name) for name in ("activation", "alpha", "limit", "weigh_input")}
        tensors = self._separate(run) if self.layout == "separate" else self._fused(run)
        return run("experts", "experts", {"x": x, "ids": ids, "weights": weights}, tensors, **settings)

    def _separate(self, run: Pass) -> dict[str, Any]:
        def stacked(leaves: tuple[str, ...]) -> PerExpert:
            return PerExpert(
                self.experts, lambda n: np.concatenate([run.weight(f"{self.name}.{n}.{x}.weight") for x in leaves])
            )

        return {"up": stacked(self.projections[:-1]), "down": stacked(self.projections[-1:])}

    def _fused(self, run: Pass) -> dict[str, Any]:
        columns = np.arange(2 * self.width)
        if self.layout == "interleaved":
            columns = np.concatenate([columns[0::2], columns[1::2]])
        up, down = f"{self.name}.gate_up_proj", f"{self.name}.down_proj"
        tensors = {"up": PerExpert(self.experts, lambda n: run.weight(up)[n].T[columns]), "down": run.weight(down).mT}
        if self.bias:
            tensors |= {"up_bias": run.weight(f"{up}_bias")[:, columns], "down_bias": run.weight(f"{down}_bias")}
        return tensors


@dataclass(frozen=True)
class Mixture:
    router: Router
    experts: Experts
    shared: Part | None = None  # every token goes through it
    shared_gate: Linear | None = None  # one output, whose sigmoid multiplies the shared expert's

    def shapes(self) -> Shapes:
        return self.router.shapes() | self.experts.shapes() | shapes_of(self.shared, self.shared_gate)

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        routed = self.experts(run, x, *self.router(run, x))
        if self.shared is None:
            return routed
        shared = self.shared(run, x)
        if self.shared_gate:
            shared = run("shared_gated", "gate", {"x": shared, "gate": self.shared_gate(run, x)})
        return run("expert_sum", "sum", {"x": routed, "y": shared})
