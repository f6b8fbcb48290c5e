"""The `triton` backend: paged flash attention with load-balanced split-KV. On a CPU it runs under the interpreter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from trueup_engine import kernels
from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.backends.tiling import Chip, Tiling, gpu_tilings, interpreter_tiling, operand_dtype, power_of_two
from trueup_engine.backends.visibility import Visibility, outside_contract
from trueup_engine.backends.work import Work
from trueup_engine.kernels.ops import TRITON_OPS

WIDEST_HEAD = 1024


@dataclass(frozen=True)
class Launch:
    """The requests that share a tiling. `Work` describes the tables."""

    tiling: Tiling
    items: Tensor
    merges: Tensor
    partial_out: Tensor  # float32 [partial rows, kv_heads, dv]
    partial_lse: Tensor  # float32 [partial rows, kv_heads], in base 2


@dataclass(frozen=True)
class FlashPlan:
    spec: AttentionSpec
    chip: Chip | None  # None under the interpreter
    page_table: Tensor
    tree_mask: Tensor | None
    lows: Tensor  # [tokens]; see `Visibility`
    highs: Tensor
    launches: Sequence[Launch]


class TritonBackend(Backend):
    name = "triton"
    capturable = True
    plans_ahead = True
    ops = TRITON_OPS

    def __init__(self, chip: Chip | None = None) -> None:
        """Tiles suit the device that each layer is on, unless `chip` names another."""
        self.chip = chip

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
        shares = _share_out(spec, chip, batch, seen, buffers.static)

        # One upload for all the tables, each on a 16-byte boundary.
        tables = [seen.low, seen.high] + [table for _, work in shares for table in (work.items, work.merges)]
        sizes = [batch.tokens] * 2 + [table.size for table in tables[2:]]
        ends = [0, *accumulate(-(-size // 4) * 4 for size in sizes)]
        packed = np.zeros(ends[-1], np.int32)
        for table, start in zip(tables, ends, strict=False):
            packed[start : start + table.size] = table.ravel()
        uploaded = buffers.upload("work", packed)
        lows, highs, *parts = (uploaded[start : start + size] for start, size in zip(ends, sizes, strict=False))

        # Launches follow one another, so they share their scratch.
        partial_shape = (max([1] + [work.partial_rows for _, work in shares]), spec.kv_heads)
        partial_out = buffers.scratch("partial_out", (*partial_shape, spec.dv), torch.float32)
        partial_lse = buffers.scratch("partial_lse", partial_shape, torch.float32)
        launches = [
            Launch(tiling, items.view(work.items.shape), merges.view(work.merges.shape), partial_out, partial_lse)
            for (tiling, work), items, merges in zip(shares, parts[::2], parts[1::2], strict=True)
        ]
        tree_mask = None if batch.tree_mask is None else buffers.upload("tree_mask", batch.tree_mask.view(np.uint8))
        page_table = buffers.upload("page_table", batch.page_table)
        return FlashPlan(spec, chip, page_table, tree_mask, lows, highs, launches)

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
        per_head, options = (sinks, k_scale, v_scale), kernels.launch_options(q.device)
        for launch in plan.launches:
            v_in_k = aliased and spec.dv % launch.tiling.part == 0
            tiling = launch.tiling.fitted(spec, plan.chip, v_in_k) if plan.chip else launch.tiling
            absent = launch.partial_lse  # an absent tensor is a flag and a stand-in, not one more compiled variant
            results = (out, absent if lse is None else lse, launch.partial_out, launch.partial_lse)
            attention.attend[(launch.items.shape[0] * spec.kv_heads,)](
                q, k_cache, v_cache, *results,
                launch.items, plan.lows, plan.highs, plan.page_table, plan.tree_mask,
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
                ROWS=tiling.rows, KEYS=tiling.keys, PART=tiling.part, APART=tiling.apart,
                num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers, **options,
            )  # fmt: skip
            if merges := launch.merges.shape[0]:
                rows, splits, channels = _merge_block(spec, plan.chip, tiling)
                attention.merge_splits[(-(-merges // rows), spec.kv_heads, -(-spec.dv // channels))](
                    *results, launch.merges, merges, spec.kv_heads, group, int(lse is not None),
                    DV=spec.dv, ROWS=rows, SPLITS=splits, CHANNELS=channels, **options,
                )  # fmt: skip
        return out, lse


def _merge_block(spec: AttentionSpec, chip: Chip | None, tiling: Tiling) -> tuple[int, int, int]:
    """Rows, splits and channels for one program. Narrow tiles leave few rows, in many splits."""
    if chip is None:
        return tiling.rows, 4, power_of_two(spec.dv)
    return (1, 32, 128) if tiling.rows == 16 else (16, 4, 128)


def _share_out(
    spec: AttentionSpec, chip: Chip | None, batch: Ragged, seen: Visibility, static: bool
) -> list[tuple[Tiling, Work]]:
    """The work of each launch. If `static`, the tilings and the tables' sizes follow from shapes alone."""
    group = spec.q_heads // spec.kv_heads
    requests, all_rows = min(len(batch.q_lens), batch.tokens), batch.tokens * group
    if not requests:
        return []
    request_rows = batch.q_lens.astype(np.int64) * group
    most_keys = batch.page_table.shape[1] * spec.page_size if static else int(batch.kv_lens.max())
    if chip is None:
        narrow = interpreter_tiling(spec, group, most_keys)
        wide = interpreter_tiling(spec, all_rows if static else int(request_rows.max()), most_keys)
    else:
        narrow, wide = gpu_tilings(spec, chip)

    # Either tiling can run any request, so a graph whose shapes suggest decoding leaves out the wide one.
    if narrow == wide or group > narrow.rows:
        classes = [(wide, request_rows)]
    elif static and all_rows <= requests * narrow.rows:
        classes = [(narrow, request_rows)]
    else:
        is_narrow = request_rows <= narrow.rows
        classes = [(wide, request_rows * ~is_narrow), (narrow, request_rows * is_narrow)]
    shares = []
    for tiling, rows in classes:
        if static or rows.any():
            lanes = max(1, tiling.programs * (chip.multiprocessors if chip else 1) // spec.kv_heads)
            work = Work.of(batch, seen, rows, group, tiling, lanes)
            if static:
                tiles = (all_rows + requests * (tiling.rows - math.gcd(group, tiling.rows))) // tiling.rows
                work = work.padded(tiles, all_rows, most_keys, tiling, lanes)
            shares.append((tiling, work))
    return shares
