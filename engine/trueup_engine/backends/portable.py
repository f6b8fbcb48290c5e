"""The `torch` backend: float32 matrix products over tiles of bounded size, on any device.

A *piece* is a run of one request's queries. Pieces of like shape form a *stack*, padded to one shape with copies of
their own last query and last key, so that nothing is read that the request may not read.

In deterministic mode each piece is a stack of its own, and all tiles have one shape. A query and a key have the places
in them that their positions give, so a query meets the same arithmetic however its request is cut up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.backends.visibility import Visibility, outside_contract
from trueup_engine.ops import Ops, invariant
from trueup_engine.ops.experts import Products
from trueup_engine.runs import enumerate_runs

ROWS_PER_PIECE = 256  # queries x group size
CPU_TILE_ELEMENTS = 1 << 20  # scores, keys and values of one tile; about what the caches of a core hold
DEVICE_TILE_ELEMENTS = 1 << 26
FREE_PADDING = 1 << 16  # elements of padding that cost no more than another tile's calls
KEPT_ELEMENTS = 1 << 23  # a plan keeps its masks and slots up to this size; beyond it each layer rebuilds them
MOST_BAGGED_ROWS, MOST_BAGGED_KEYS = 4, 1 << 10  # a bag reads its values anew for each row, and adds them in turn
FIXED_QUERIES, FIXED_KEYS = 8, 256  # the tile of deterministic mode


@dataclass(frozen=True)
class Tile:
    """A stack against some of its keys."""

    slots: Tensor  # [keys * pieces]; keys come first, so the gathered cache folds into a batch of matrices as it lies
    hidden: Tensor | None  # bool [pieces, 1, queries, 1, keys]
    bags: Tensor | None  # [pieces * q_heads, keys]: slot * kv_heads + head, so that a CPU decodes without a gather


@dataclass(frozen=True)
class Stack:
    request: np.ndarray  # [pieces]
    token: np.ndarray  # [pieces, queries]
    start: np.ndarray  # [pieces], the span of key indices
    stop: np.ndarray
    columns: range  # of the tiles, counted from `start`; its step is the width of one
    tokens: Tensor | slice  # `token`, flat
    own: slice | None = None  # in deterministic mode, the queries that are not padding
    tiles: Sequence[Tile] | None = None


@dataclass(frozen=True)
class TorchPlan:
    spec: AttentionSpec
    batch: Ragged
    visibility: Visibility
    page_table: Tensor
    stacks: Sequence[Stack] = ()


class TorchBackend(Backend):
    name = "torch"

    def unsupported(self, spec: AttentionSpec) -> list[str]:
        return outside_contract(spec)

    def deterministic(self) -> Backend:
        return DeterministicTorchBackend()

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> TorchPlan:
        plan = TorchPlan(spec, batch, Visibility.of(spec, batch), buffers.upload("page_table", batch.page_table))
        stacks = list(self._stacks(plan))
        if sum(stack.token.size * (stack.columns.stop - stack.columns.start) for stack in stacks) <= KEPT_ELEMENTS:
            stacks = [replace(stack, tiles=list(_tiles(plan, stack))) for stack in stacks]
        return replace(plan, stacks=stacks)

    def run(
        self,
        plan: TorchPlan,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        sinks: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        spec = plan.spec
        out = q.new_zeros(q.shape[0], spec.q_heads, spec.dv)
        lse = q.new_zeros(q.shape[:2], dtype=torch.float32) if spec.return_lse else None
        factor = spec.scale if k_scale is None else spec.scale * k_scale.view(-1, 1, 1, 1)
        for stack in plan.stacks:
            pieces, queries = stack.token.shape
            rows = q[stack.tokens].reshape(pieces, queries, spec.kv_heads, -1, spec.dk).transpose(1, 2).float() * factor
            part, part_lse = _attend(plan, stack, rows, k_cache, v_cache, sinks)
            if v_scale is not None:
                part *= v_scale.view(-1, 1, 1, 1)
            _put(out, stack, part)
            if lse is not None and part_lse is not None:
                _put(lse, stack, part_lse)
        return out, lse

    def _stacks(self, plan: TorchPlan) -> Iterator[Stack]:
        return _fitted_stacks(plan)


class DeterministicTorchBackend(TorchBackend):
    ops = Ops(
        rmsnorm=invariant.rmsnorm,
        gated_activation=invariant.gated_activation,
        linear=invariant.linear,
        sample=invariant.sample,
        router_logits=Products(invariant.linear).router_logits,
        moe_experts=Products(invariant.linear, invariant.gated_activation).moe_experts,
    )

    def deterministic(self) -> Backend:
        return self

    def _stacks(self, plan: TorchPlan) -> Iterator[Stack]:
        seen, batch = plan.visibility, plan.batch
        for request in np.flatnonzero(batch.q_lens)[:, None]:
            prefix, first, count = (int(each[request[0]]) for each in (seen.prefix, seen.first_token, batch.q_lens))
            for nth in range(-(prefix % FIXED_QUERIES), count, FIXED_QUERIES):
                token = first + np.arange(nth, nth + FIXED_QUERIES).clip(0, count - 1)[None]
                start, stop = seen.key_span(batch, request, token[:, 0], token[:, -1])
                low, high = int(start[0]), int(stop[0])
                columns = range(-(low % FIXED_KEYS), high + -high % FIXED_KEYS - low, FIXED_KEYS)
                tokens = _uploaded(token[0], plan.spec)
                yield Stack(request, token, start, stop, columns, tokens, slice(max(0, -nth), count - nth))


def _uploaded(values: np.ndarray, spec: AttentionSpec) -> Tensor:
    """CUDA takes its own copy of pageable memory, so the host need not wait for the device."""
    return torch.from_numpy(values).to(spec.device, non_blocking=spec.device.type == "cuda")


def _put(results: Tensor, stack: Stack, part: Tensor) -> None:
    """From [pieces, kv_heads, queries, group, ...]."""
    rows = part.transpose(1, 2).reshape(-1, *results.shape[1:]).to(results.dtype)
    if stack.own is None:
        results[stack.tokens] = rows
    else:
        own = stack.token[0, stack.own]
        results[own[0] : own[-1] + 1] = rows[stack.own]


def _fitted_stacks(plan: TorchPlan) -> Iterator[Stack]:
    spec, batch = plan.spec, plan.batch
    queries_per_piece = max(1, ROWS_PER_PIECE * spec.kv_heads // spec.q_heads)
    request, nth = enumerate_runs(-(-batch.q_lens // queries_per_piece))
    first = plan.visibility.first_token[request] + nth * queries_per_piece
    queries = np.minimum(batch.q_lens[request] - nth * queries_per_piece, queries_per_piece)
    start, stop = plan.visibility.key_span(batch, request, first, first + queries - 1)
    limit = CPU_TILE_ELEMENTS if spec.device.type == "cpu" else DEVICE_TILE_ELEMENTS

    # Largest first; a stack takes the pieces that follow while they fit and their padding stays cheap.
    per_key = queries * spec.q_heads + spec.kv_heads * (spec.dk + spec.dv)
    waiting = np.lexsort((start - stop, -queries))
    while len(waiting):
        near = waiting[: limit // per_key[waiting[0]] + 1]
        keys = stop[near] - start[near]
        padded = np.arange(1, len(near) + 1) * np.maximum.accumulate(keys) * per_key[near[0]]
        fits = (padded <= limit) & (padded <= 1.25 * np.cumsum(keys * per_key[near]) + FREE_PADDING)
        chosen, waiting = np.split(waiting, [max(1, int(np.logical_and.accumulate(fits).sum()))])
        chosen = np.sort(chosen)
        token = first[chosen, None] + np.minimum(np.arange(queries[chosen].max()), queries[chosen, None] - 1)
        flat = token.ravel()
        in_order = (np.diff(flat) == 1).all()
        tokens = slice(int(flat[0]), int(flat[-1]) + 1) if in_order else _uploaded(flat, spec)
        keys_per_tile = max(256, int(limit // (len(chosen) * per_key[chosen].max())))
        columns = range(0, int((stop - start)[chosen].max()), keys_per_tile)
        yield Stack(request[chosen], token, start[chosen], stop[chosen], columns, tokens)


def _tiles(plan: TorchPlan, stack: Stack) -> Iterator[Tile]:
    spec, seen, tree_mask = plan.spec, plan.visibility, plan.batch.tree_mask
    low, high = seen.low[stack.token][..., None], seen.high[stack.token][..., None]
    for offset in stack.columns:
        padded = stack.start[:, None] + np.arange(offset, min(offset + stack.columns.step, stack.columns.stop))
        key = padded.clip(stack.start[:, None], stack.stop[:, None] - 1)  # [pieces, keys]
        hidden = None
        if tree_mask is not None:
            new = key - seen.prefix[stack.request, None]
            column = np.maximum(new, 0)
            position = np.where(new < 0, key, seen.high[seen.first_token[stack.request, None] + column] - 1)[:, None]
            allowed = (new < 0)[:, None] | tree_mask[stack.token[..., None], column[:, None]]
            hidden = (position < low) | (position >= high) | ~allowed | (padded != key)[:, None]
        elif (padded[:, None, :1] < low).any() or (padded[:, None, -1:] >= high).any():
            hidden = (padded[:, None] < low) | (padded[:, None] >= high)
        column, within = np.divmod(key.T, spec.page_size)
        entry = column + stack.request * plan.page_table.shape[1]
        entries, offsets = _uploaded(np.stack([entry.ravel(), within.ravel()]), spec)
        slots = offsets.add(plan.page_table.take(entries), alpha=spec.page_size)
        mask = None if hidden is None else _uploaded(hidden[:, None, :, None], spec)
        yield Tile(slots, mask, _bags(spec, slots.view(-1, len(key)).T) if stack.token.shape[1] == 1 else None)


def _bags(spec: AttentionSpec, slots: Tensor) -> Tensor | None:
    """From [pieces, keys]. None where a gather and a product do better."""
    group, keys = spec.q_heads // spec.kv_heads, slots.shape[1]
    if (
        spec.device.type != "cpu"
        or spec.kv_dtype != torch.float32
        or group > MOST_BAGGED_ROWS
        or keys > MOST_BAGGED_KEYS
    ):
        return None
    return (slots[:, None] * spec.kv_heads + torch.arange(spec.q_heads)[:, None] // group).reshape(-1, keys)


def _gather(cache: Tensor, slots: Tensor, matrices: int) -> Tensor:
    """Float32 [pieces * kv_heads, keys, d]."""
    page_size, width = cache.shape[1], cache.shape[3]
    stored = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    if cache.stride(0) == page_size * cache.stride(1):
        rows = stored.flatten(0, 1).index_select(0, slots)
    else:
        rows = stored[slots // page_size, slots % page_size]
    return rows.view(cache.dtype).float().reshape(-1, matrices, width).transpose(0, 1)


def _attend(
    plan: TorchPlan, stack: Stack, rows: Tensor, k_cache: Tensor, v_cache: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """For scaled `rows` [pieces, kv_heads, queries, group, dk]: the output and the LSE, with those leading axes."""
    spec, shape = plan.spec, (*rows.shape[:-1], -1)
    matrices = shape[0] * shape[1]
    rows = rows.reshape(matrices, -1, spec.dk)

    def scores_of(tile: Tile) -> Tensor:
        scores = torch.bmm(rows, _gather(k_cache, tile.slots, matrices).mT).view(shape)
        if spec.softcap is not None:
            scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
        return scores if tile.hidden is None else scores.masked_fill_(tile.hidden, -torch.inf)

    def weighted(weights: Tensor, tile: Tile) -> Tensor:
        if tile.bags is not None and v_cache.is_contiguous():
            values, factors = v_cache.view(-1, spec.dv), weights.view(tile.bags.shape)
            return functional.embedding_bag(tile.bags, values, mode="sum", per_sample_weights=factors).view(shape)
        return torch.bmm(weights.view(*rows.shape[:2], -1), _gather(v_cache, tile.slots, matrices)).view(shape)

    if stack.tiles and len(stack.tiles) == 1 and stack.own is None and sinks is None and not spec.return_lse:
        return weighted(scores_of(stack.tiles[0]).softmax(-1), stack.tiles[0]), None

    # The peak starts finite, so that a tile with nothing visible adds zeros.
    peak = rows.new_full((*shape[:-1], 1), torch.finfo(torch.float32).min)
    total, out = torch.zeros_like(peak), rows.new_zeros(*shape[:-1], spec.dv)
    if sinks is not None:
        sinks = sinks.reshape(spec.kv_heads, 1, -1, 1)
        peak = peak.maximum(sinks)
        total = (sinks - peak).exp_()
    for tile in stack.tiles or _tiles(plan, stack):
        scores = scores_of(tile)
        earlier, peak = peak, peak.maximum(scores.amax(-1, keepdim=True))
        weights, decay = scores.sub_(peak).exp_(), (earlier - peak).exp_()
        total = weights.sum(-1, keepdim=True).addcmul_(total, decay)
        out = weighted(weights, tile).addcmul_(out, decay)
    return out.div_(total), total.log_().add_(peak)
