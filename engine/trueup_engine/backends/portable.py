"""The `torch` backend: float32 matrix products over tiles of bounded size, on any device.

A *piece* is a run of one request's queries. Pieces of like shape form a *stack*, padded to one shape with copies of
their own last query and last key, so that nothing is read that the request may not read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.backends.visibility import Visibility, enumerate_runs, outside_contract

ROWS_PER_PIECE = 256  # queries x group size
CPU_TILE_ELEMENTS = 1 << 20  # scores, keys and values of one tile; about what the caches of a core hold
DEVICE_TILE_ELEMENTS = 1 << 26
FREE_PADDING = 1 << 16  # elements of padding that cost no more than another tile's calls
KEPT_ELEMENTS = 1 << 23  # a plan keeps its masks and slots up to this size; beyond it each layer rebuilds them


@dataclass(frozen=True)
class Tile:
    """A stack against some of its keys."""

    slots: Tensor  # [keys * pieces]; keys come first, so the gathered cache folds into a batch of matrices as it lies
    hidden: Tensor | None  # bool [pieces, 1, queries, 1, keys]


@dataclass(frozen=True)
class Stack:
    request: np.ndarray  # [pieces]
    token: np.ndarray  # [pieces, queries]
    start: np.ndarray  # [pieces], the span of key indices
    stop: np.ndarray
    keys_per_tile: int
    tokens: Tensor | slice  # `token`, flat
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

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> TorchPlan:
        plan = TorchPlan(spec, batch, Visibility.of(spec, batch), buffers.upload("page_table", batch.page_table))
        stacks = list(_stacks(plan))
        if sum(stack.token.size * (stack.stop - stack.start).max() for stack in stacks) <= KEPT_ELEMENTS:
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
            out[stack.tokens] = part.transpose(1, 2).reshape(-1, spec.q_heads, spec.dv).to(q.dtype)
            if lse is not None and part_lse is not None:
                lse[stack.tokens] = part_lse.transpose(1, 2).reshape(-1, spec.q_heads)
        return out, lse


def _stacks(plan: TorchPlan) -> Iterator[Stack]:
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
        tokens = slice(int(flat[0]), int(flat[-1]) + 1) if in_order else torch.from_numpy(flat).to(spec.device)
        keys_per_tile = max(256, int(limit // (len(chosen) * per_key[chosen].max())))
        yield Stack(request[chosen], token, start[chosen], stop[chosen], keys_per_tile, tokens)


def _tiles(plan: TorchPlan, stack: Stack) -> Iterator[Tile]:
    spec, seen, tree_mask = plan.spec, plan.visibility, plan.batch.tree_mask
    low, high = seen.low[stack.token][..., None], seen.high[stack.token][..., None]
    longest = int((stack.stop - stack.start).max())
    for offset in range(0, longest, stack.keys_per_tile):
        padded = stack.start[:, None] + np.arange(offset, min(offset + stack.keys_per_tile, longest))
        key = np.minimum(padded, stack.stop[:, None] - 1)  # [pieces, keys]
        hidden = None
        if tree_mask is not None:
            new = key - seen.prefix[stack.request, None]
            column = np.maximum(new, 0)
            position = np.where(new < 0, key, seen.high[seen.first_token[stack.request, None] + column] - 1)[:, None]
            allowed = (new < 0)[:, None] | tree_mask[stack.token[..., None], column[:, None]]
            hidden = (position < low) | (position >= high) | ~allowed | (padded > key)[:, None]
        elif (padded[:, None, :1] < low).any() or (padded[:, None, -1:] >= high).any():
            hidden = (padded[:, None] < low) | (padded[:, None] >= high)
        column, within = np.divmod(key.T, spec.page_size)
        entry = column + stack.request * plan.page_table.shape[1]
        entries, offsets = torch.from_numpy(np.stack([entry.ravel(), within.ravel()])).to(spec.device)
        slots = offsets.add(plan.page_table.take(entries), alpha=spec.page_size)
        yield Tile(slots, None if hidden is None else torch.from_numpy(hidden[:, None, :, None]).to(spec.device))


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
        return torch.bmm(weights.view(*rows.shape[:2], -1), _gather(v_cache, tile.slots, matrices)).view(shape)

    if stack.tiles is not None and len(stack.tiles) == 1 and sinks is None and not spec.return_lse:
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
