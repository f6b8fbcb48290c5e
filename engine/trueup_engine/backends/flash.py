"""The `triton` backend: paged flash attention with load-balanced split-KV. On a CPU it runs under the interpreter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from trueup_engine import kernels
from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.backends.sharing import LEAST_KEYS, LEVELS, Span, shared_spans, shares_pages
from trueup_engine.backends.tiling import (
    Chip,
    Tiling,
    gpu_tilings,
    interpreter_tiling,
    invariant_tiling,
    operand_dtype,
    power_of_two,
)
from trueup_engine.backends.visibility import Visibility, first_seen, outside_contract
from trueup_engine.backends.work import Share, Work
from trueup_engine.kernels.ops import DETERMINISTIC_OPS, TRITON_OPS

WIDEST_HEAD = 1024
_FEW_REQUESTS = 32


@dataclass(frozen=True)
class Launch:
    tiling: Tiling
    items: Tensor  # `Work` describes this table, the pieces and the merges


@dataclass(frozen=True)
class FlashPlan:
    spec: AttentionSpec
    chip: Chip | None  # None under the interpreter
    page_table: Tensor
    tree_mask: Tensor | None
    lows: Tensor  # [tokens]; see `Visibility`
    highs: Tensor
    launches: Sequence[Launch]
    pieces: Tensor
    merges: Tensor
    partial_out: Tensor  # float32 [partial results, kv_heads, dv]
    partial_lse: Tensor  # float32 [partial results, kv_heads], in base 2


class TritonBackend(Backend):
    name = "triton"
    capturable = True
    plans_ahead = True
    follows = True
    ops = TRITON_OPS

    def __init__(self, chip: Chip | None = None, *, invariant: bool = False) -> None:
        """Tiles suit the device that each layer is on, unless `chip` names another. For `invariant`, see below."""
        self.chip = chip
        self.invariant = invariant

    def deterministic(self) -> "TritonBackend":
        """It has one tiling, sums keys in segments at fixed positions, and reads a shared prefix for each request."""
        backend = TritonBackend(self.chip, invariant=True)
        backend.ops = DETERMINISTIC_OPS
        return backend

    def _chip(self, spec: AttentionSpec) -> Chip | None:
        return self.chip or (Chip.of(spec.device) if spec.device.type == "cuda" else None)

    def unsupported(self, spec: AttentionSpec) -> list[str]:
        reasons = outside_contract(spec) + kernels.unavailable(spec.device)
        if max(spec.dk, spec.dv) > WIDEST_HEAD:
            reasons.append(f"heads are wider than {WIDEST_HEAD}")
        if (chip := self._chip(spec)) and not chip.holds(spec):
            reasons.append("the smallest tile of such heads exceeds this GPU's shared memory")
        compiles_e4m3 = spec.kv_dtype == torch.float8_e4m3fn and spec.device.type == "cuda"
        if compiles_e4m3 and torch.cuda.get_device_capability(spec.device) < (8, 9):
            reasons.append("Triton has e4m3 only from compute capability 8.9")
        return reasons

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> FlashPlan:
        seen = Visibility.of(spec, batch)
        chip = self._chip(spec)
        if chip and buffers.static and _repeats(spec, batch):
            tilings, work = _share_out_again(spec, chip, batch, self.invariant)
        else:
            tilings, work = _share_out(spec, chip, batch, seen, buffers.static, self.invariant)

        tables = seen.low, seen.high, batch.page_table, work.pieces, work.merges, *work.items
        shapes = (batch.tokens,), (batch.tokens,), *[table.shape for table in tables[2:]]
        lows, highs, page_table, pieces, merges, *items = buffers.upload_each("work", tables, np.int32, shapes)
        partial_shape = (max(1, work.partials), spec.kv_heads)
        partial_out = buffers.scratch("partial_out", (*partial_shape, spec.dv), torch.float32)
        partial_lse = buffers.scratch("partial_lse", partial_shape, torch.float32)
        launches = list(map(Launch, tilings, items))
        tree_mask = None if batch.tree_mask is None else buffers.upload("tree_mask", batch.tree_mask.view(np.uint8))
        return FlashPlan(
            spec, chip, page_table, tree_mask, lows, highs, launches, pieces, merges, partial_out, partial_lse
        )

    def follow(self, plan: FlashPlan, positions: Tensor) -> None:
        torch.add(positions, 1, out=plan.highs)
        if plan.spec.window or plan.spec.chunk:
            plan.lows.copy_(first_seen(plan.spec, positions))

    def run(
        self,
        plan: FlashPlan,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        sinks: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        spec, attention = plan.spec, kernels.load("attention", q.device)
        out = q.new_empty(q.shape[0], spec.q_heads, spec.dv)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if spec.return_lse else None
        group, k_strides, v_strides = spec.q_heads // spec.kv_heads, k_cache.stride(), v_cache.stride()
        unit = math.gcd(64, *k_strides[:2], *v_strides[:2])
        reach = max(cache.shape[0] * cache.stride(0) + spec.page_size * cache.stride(1) for cache in (k_cache, v_cache))
        aliased = (v_cache.data_ptr(), v_strides) == (k_cache.data_ptr(), k_strides) and spec.dv <= spec.dk
        page_shift = (spec.page_size - 1).bit_length()
        page_magic = -(-(1 << 31 + page_shift) // spec.page_size)  # exact for dividends below 2^31
        even = v_strides[3] == 1 and not any(size % 2 for size in (unit, v_strides[2], v_cache.data_ptr()))
        in_pairs = spec.kv_dtype.itemsize == 1 and spec.dtype.itemsize == 2 and spec.dv % 32 == 0 and even
        per_head, options = (sinks, k_scale, v_scale), kernels.launch_options(q.device)
        absent = plan.partial_lse  # an absent tensor is a flag and a stand-in, not one more compiled variant
        results = (out, absent if lse is None else lse, plan.partial_out, plan.partial_lse)
        for launch in plan.launches:
            v_in_k = aliased and spec.dv % launch.tiling.part == 0
            tiling = launch.tiling.fitted(spec, plan.chip, v_in_k) if plan.chip else launch.tiling
            attention.attend[(launch.items.shape[0] * spec.kv_heads,)](
                q, k_cache, v_cache, *results,
                launch.items, plan.pieces if len(plan.pieces) else launch.items,
                plan.lows, plan.highs, plan.page_table, plan.tree_mask,
                *(absent if tensor is None else tensor.contiguous() for tensor in per_head),
                *q.stride(),
                k_strides[0] // unit, k_strides[1] // unit, *k_strides[2:],
                v_strides[0] // unit, v_strides[1] // unit, *v_strides[2:],
                plan.page_table.shape[1], 0 if plan.tree_mask is None else plan.tree_mask.shape[1],
                spec.kv_heads, group, spec.page_size, page_magic, page_shift,
                float(spec.scale), float(spec.softcap or 0),
                *(int(tensor is not None) for tensor in (*per_head, lse)),
                DK=spec.dk, DV=spec.dv, OPERAND=getattr(attention.tl, str(operand_dtype(spec)).removeprefix("torch.")),
                CAPPED=spec.softcap is not None, TREE=plan.tree_mask is not None,
                UNIT=unit, OFFSET=attention.tl.uint32 if reach < unit << 32 else attention.tl.int64,
                SAME_STRIDES=k_strides == v_strides, V_IN_K=v_in_k,
                ROWS=tiling.rows, KEYS=tiling.keys, PART=tiling.part, APART=tiling.apart, SEGMENT=tiling.segment,
                WAITS=tiling.waits and options["EARLY"], AHEAD=tiling.ahead and options["EARLY"],
                PAIRED=in_pairs and tiling.rows < 64 and not v_in_k,
                num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers, **options,
            )  # fmt: skip
        if merges := len(plan.merges):
            rows, splits, channels = _merge_block(spec, plan)
            grid = (-(-merges // rows), spec.kv_heads, -(-spec.dv // channels))
            kernels.load("partials", q.device).merge_splits[grid](
                *results, plan.merges, merges, spec.kv_heads, group, int(lse is not None),
                DV=spec.dv, ROWS=rows, SPLITS=splits, CHANNELS=channels, IN_ORDER=self.invariant, **options,
            )  # fmt: skip
        return out, lse


def _merge_block(spec: AttentionSpec, plan: FlashPlan) -> tuple[int, int, int]:
    """Rows, splits and channels for one program. Few rows come in many splits."""
    if plan.chip is None:
        return min(power_of_two(len(plan.merges)), 128), 4, power_of_two(spec.dv)
    rows_each = len(plan.merges) * spec.kv_heads * -(-spec.dv // 128) / plan.chip.multiprocessors
    return (1, 32, 128) if rows_each <= 2 else (4, 8, 128) if rows_each <= 32 else (16, 4, 128)


def _repeats(spec: AttentionSpec, batch: Ragged) -> bool:
    """Whether the work is likely to be that of the step before, but for where each request's keys end."""
    whole = spec.causal and spec.window is None and spec.chunk is None and batch.tree_mask is None
    return whole and len(batch.q_lens) <= _FEW_REQUESTS and not shares_pages(batch, spec.page_size)


def _share_out_again(spec: AttentionSpec, chip: Chip, batch: Ragged, invariant: bool) -> tuple[list[Tiling], Work]:
    """`_share_out` for static buffers. With few requests the host sets the pace, so it is kept for a block of keys."""
    narrow, wide = [invariant_tiling(spec, chip)] * 2 if invariant else gpu_tilings(spec, chip)
    step, width = min(narrow.step, wide.step), batch.page_table.shape[1]
    rounded = tuple([min(keys + -keys % step, width * spec.page_size) for keys in batch.kv_lens.tolist()])
    tilings, work = _rounded_share(spec, chip, tuple(batch.q_lens.tolist()), rounded, batch.tokens, width, invariant)
    launches = [items.copy() for items in work.items]
    for items in launches:
        np.minimum(items[:, 4], batch.kv_lens[items[:, 0]], out=items[:, 4])
    return tilings, Work(launches, work.pieces, work.merges, work.partials)


@lru_cache(maxsize=8)
def _rounded_share(
    spec: AttentionSpec,
    chip: Chip,
    q_lens: tuple[int, ...],
    kv_lens: tuple[int, ...],
    tokens: int,
    width: int,
    invariant: bool,
) -> tuple[list[Tiling], Work]:
    """Its prefixes are too long, but only a tree's are read."""
    table = np.arange(len(q_lens) * width, dtype=np.int32).reshape(-1, width)
    batch = Ragged(np.array(q_lens, np.int32), np.array(kv_lens, np.int32), table, tokens)
    return _share_out(spec, chip, batch, Visibility.of(spec, batch), True, invariant)


def _share_out(
    spec: AttentionSpec, chip: Chip | None, batch: Ragged, seen: Visibility, static: bool, invariant: bool
) -> tuple[list[Tiling], Work]:
    """The launches and their work. If `static`, the tilings and the tables' sizes follow from shapes alone."""
    group = spec.q_heads // spec.kv_heads
    requests, all_rows = min(len(batch.q_lens), batch.tokens), batch.tokens * group
    request_rows = batch.q_lens.astype(np.int64) * group
    most_keys = batch.page_table.shape[1] * spec.page_size if static else int(batch.kv_lens.max(initial=0))
    if invariant:
        narrow = wide = invariant_tiling(spec, chip)
    elif chip is None:
        narrow = interpreter_tiling(spec, group, most_keys)
        wide = interpreter_tiling(spec, all_rows if static else int(request_rows.max(initial=0)), most_keys)
    else:
        narrow, wide = gpu_tilings(spec, chip)
    if group > narrow.rows or narrow == wide:
        narrow = wide

    # Either tiling can run any request, so a graph whose shapes suggest decoding gives the wide one none.
    all_narrow = narrow is wide or (static and all_rows <= requests * narrow.rows)
    is_narrow = request_rows <= (all_rows if all_narrow else narrow.rows)
    may_share = not invariant and requests > 1 and most_keys > LEAST_KEYS
    sharing_rows = min(all_rows, requests * narrow.rows) * may_share
    # A span with more rows than this goes to wide tiles. Their launch costs a decoding graph 1.5 µs even when idle, so
    # it is left out where a narrow tile gathers four requests.
    most_narrow = max(narrow.rows, wide.rows // 2)
    if narrow is wide or (all_narrow and (all_rows < wide.rows or 4 * group <= narrow.rows)):
        most_narrow = all_rows

    def tiling_of(sharers: np.ndarray) -> Tiling:
        return narrow if request_rows[sharers].sum() <= most_narrow else wide

    spans: list[Span] = []
    if may_share:
        shareable = seen.open_prefix(batch) * (request_rows <= narrow.rows)
        spans = shared_spans(
            batch.page_table,
            spec.page_size,
            shareable,
            lambda sharers: -(-int(request_rows[sharers].sum()) // tiling_of(sharers).rows),
        )

    shares, most_tiles = [], []
    for tiling in (narrow,) if narrow is wide else (wide, narrow):
        rows = request_rows * (is_narrow if tiling is narrow else ~is_narrow)
        own_spans = [span for span in spans if tiling_of(span.requests) is tiling]
        tiles = (all_rows + requests * (tiling.rows - math.gcd(group, tiling.rows))) // tiling.rows
        if tiling is narrow:
            tiles += LEVELS * sharing_rows // tiling.rows + requests // 2 * may_share
        else:
            # A span's wide tiles are over half full on average.
            spanning = LEVELS * (sharing_rows // (tiling.rows // 2)) * (sharing_rows > most_narrow)
            tiles = tiles * (not all_narrow) + spanning
        if tiles if static else own_spans or rows.any():
            lanes = max(1, tiling.programs * (chip.multiprocessors if chip else 1) // spec.kv_heads)
            shares.append(Share(tiling, lanes, rows, own_spans))
            most_tiles.append(tiles)
    work = Work.of(batch, seen, group, shares)
    if static:
        work = work.padded(shares, most_tiles, all_rows, sharing_rows, most_keys)
    return [share.tiling for share in shares], work
