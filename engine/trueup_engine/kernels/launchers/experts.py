"""Launches routing and the experts' products. Every grid and tile follows from shapes alone."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueup_engine.kernels import interpreter, launch_options, load
from trueup_engine.kernels.expert_tiles import (
    FEW_TOKENS,
    Stream,
    Tile,
    choose_stream,
    choose_tile,
    one_tile,
    suits_gluon,
)
from trueup_engine.kernels.launchers import expert_vectors, hopper_experts
from trueup_engine.kernels.launchers.quantised import aligned, group_of
from trueup_engine.ops.experts import require_activation, require_scoring
from trueup_engine.ops.quantised import BITS, Matrix
from trueup_engine.powers import power_of_two


def moe_route(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 1,
    renormalise: bool = False,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """As `ops.experts.moe_route`."""
    require_scoring(scoring)
    kernels, (tokens, experts) = load("experts", logits.device), logits.shape
    ids, weights = logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k)
    if tokens:
        logits, groups = _rows(logits), groups if top_groups < groups else 1
        rows, size = min(256, power_of_two(tokens)) if interpreter.is_on() else 1, experts // groups
        kernels.route[-(-tokens // rows),](
            logits, _packed(bias), ids, weights, tokens, logits.stride(0), groups, size, top_k, top_groups, group_top,
            int(renormalise), float(scale), scoring == "softmax", rows, power_of_two(groups), power_of_two(size, 32),
            power_of_two(top_k, 8), num_warps=1, **launch_options(logits.device),
        )  # fmt: skip
    return ids, weights


class Pairs(NamedTuple):
    """Which tokens each expert has."""

    ids: Tensor  # int32 [tokens, top_k]
    queues: Tensor | None  # int32 [experts, tokens]; None for a few tokens
    counts: Tensor | None  # int32 [experts]
    invariant: bool = False
    plan: hopper_experts.Plan | None = None


@dataclass(frozen=True)
class ExpertProduct:
    invariant: bool = False  # one tile serves any batch, so that a token's result ignores the others

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        up: Matrix,
        down: Matrix,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str = "silu",
        alpha: float = 1.702,
        limit: float = 7.0,
        weigh_input: bool = False,
    ) -> Tensor:
        """As `ops.experts.moe_experts`."""
        require_activation(activation)
        if not len(x):
            return x.new_empty(x.shape)
        x, ids, weights, experts = _rows(x), ids.int().contiguous(), weights.contiguous(), up.shape[0]
        before, after = (weights, None) if weigh_input else (None, weights)
        raising, down_bias = (_packed(up_bias), before, activation, alpha, limit), _packed(down_bias)
        gluon = not self.invariant and suits_gluon(x, up) and suits_gluon(x, down)
        if gluon and expert_vectors.has_vectors(up, down, *ids.shape):
            opened = expert_vectors.by_vectors(ids, x, up, *raising)
            return expert_vectors.by_vectors(ids, opened, down, down_bias, after)
        pairs = find_pairs(ids, experts, self.invariant, choose_stream(up, down, ids.numel()) if gluon else None)
        return add_pairs(project(pairs, project(pairs, x, up, *raising), down, down_bias), ids, after, experts)


moe_experts = ExpertProduct()


def invariant_router_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The router as the only expert."""
    pairs = find_pairs(x.new_zeros(len(x), 1, dtype=torch.int32), 1, invariant=True)
    return project(pairs, _rows(x), weight[None], bias, dtype=torch.float32)


def find_pairs(ids: Tensor, experts: int, invariant: bool = False, stream: Stream | None = None) -> Pairs:
    tokens, top_k = ids.shape
    too_many_programs = interpreter.is_on() and ids.numel() > 2 * experts
    if tokens <= FEW_TOKENS and not (invariant or stream or too_many_programs):
        return Pairs(ids, None, None)
    queues, counts = ids.new_empty(experts, tokens), ids.new_empty(experts)
    at_once, warps = (128, 4) if tokens <= 512 else (2048, 16)
    load("experts", ids.device).queue_pairs[experts,](
        ids, queues, counts, tokens, top_k, at_once, power_of_two(top_k), num_warps=warps, **launch_options(ids.device)
    )
    return Pairs(ids, queues, counts, invariant, stream and hopper_experts.make_plan(ids, queues, counts, stream))


def project(
    pairs: Pairs,
    x: Tensor,  # a row for each token, or for each pair
    matrix: Matrix,
    bias: Tensor | None = None,
    weights: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
    limit: float = 1.0,
    tile: Tile | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A row for each pair. Those of skipped pairs are not written."""
    (tokens, top_k), (experts, rows, inputs), count = pairs.ids.shape, matrix.shape, pairs.ids.numel()
    runs = 1 if activation in (None, "relu2") else 2
    out = x.new_empty(count, rows // runs, dtype=dtype)
    if pairs.plan:
        hopper_experts.streamed(pairs.plan, x, matrix, bias, weights, out, activation, alpha, limit)
        return out
    tile = tile or (one_tile(x, matrix) if pairs.invariant else choose_tile(x, matrix, tokens, top_k))
    blocks = -(-rows // runs // (tile.rows // runs))
    if pairs.queues is None:
        tiles, span = count, power_of_two(top_k, 8)
    else:
        tiles, span = min(count, count // tile.tokens + experts), power_of_two(experts, 128)
    if isinstance(matrix, Tensor):
        words, scales, zeros, depth = matrix.contiguous(), None, None, tile.depth
        encoding, group, boxes = None, 0, _boxes(words, runs, tile)
    else:
        words, scales, zeros, depth = matrix.words, matrix.scales, matrix.zeros, 512 // BITS[matrix.encoding]
        encoding, group, boxes = matrix.encoding, group_of(matrix), None
    load("experts", x.device).grouped_matmul[tiles * blocks,](
        *pairs[:3], tokens, experts, top_k, blocks, x, words, boxes, scales, zeros, bias, weights, out, rows // runs,
        inputs, x.stride(0), count // len(x), words.stride(0), 0 if scales is None else scales.stride(0),
        float(alpha), float(limit), activation, encoding, group, tile.rows, depth, inputs % depth != 0,
        not isinstance(matrix, Tensor) and aligned(matrix), tile.stages, tile.tokens_first, tile.tokens, tile.short,
        span, num_warps=tile.warps, num_stages=tile.stages, **launch_options(x.device),
    )  # fmt: skip
    return out


def _boxes(matrix: Tensor, runs: int, tile: Tile) -> Any:
    """A descriptor whose boxes hold a tile's rows in the kernel's order, if it asks for one and the sizes allow."""
    _, rows, inputs = matrix.shape
    if not tile.boxed or rows % 16 or inputs % 8 or matrix.data_ptr() % 16:
        return None
    from triton.tools.tensor_descriptor import TensorDescriptor

    if runs == 1:
        return TensorDescriptor.from_tensor(matrix, [1, tile.rows, tile.depth])
    in_eights = matrix.unflatten(1, (2, -1, 8)).transpose(1, 2)
    return TensorDescriptor.from_tensor(in_eights, [1, tile.rows // 16, 2, 8, tile.depth])


def add_pairs(terms: Tensor, ids: Tensor, weights: Tensor | None, experts: int) -> Tensor:
    (tokens, top_k), hidden = ids.shape, terms.shape[1]
    rows, block, warps = (1, 256, 1) if tokens <= FEW_TOKENS else (1, 1024, 4)
    if interpreter.is_on():
        rows, block = min(64, power_of_two(tokens)), min(4096, power_of_two(hidden))
    out = terms.new_empty(tokens, hidden)
    load("experts", terms.device).add_pairs[-(-tokens // rows), -(-hidden // block)](
        terms, ids, weights, out, tokens, experts, top_k, hidden, rows, power_of_two(top_k), block, num_warps=warps,
        **launch_options(terms.device),
    )  # fmt: skip
    return out


def _rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def _packed(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


KERNELS = MappingProxyType({"moe_route": moe_route, "moe_experts": moe_experts})
