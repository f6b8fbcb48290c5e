"""The `ascend` backend, on `npu_fused_infer_attention_score_v2`.

The op takes ragged queries (layout TND) for few head sizes. For the others they are padded to a rectangle (BSND).
The pool is [pages, page_size, kv_heads, d], which the op reads in place as [pages, page_size, kv_heads * d].
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trueup_engine.backends.ascend.base import AscendBase, is_latent
from trueup_engine.backends.ascend.requests import Requests
from trueup_engine.backends.base import AttentionSpec, Buffers, Ragged
from trueup_engine.graphs import HostArguments
from trueup_engine.powers import power_of_two
from trueup_engine.runs import enumerate_runs

MASK_SIDE = 2048  # of the causal template, whatever the lengths
MOST_REQUESTS = 4096
MOST_ELEMENTS = 2**31 - 1  # of a cache
ROPE = 64  # MLA's channels that go in tensors of their own
UNMASKED, CAUSAL, BAND = 0, 3, 4  # sparse modes; both masks are anchored at the last key


@dataclass(frozen=True)
class Call:
    rows: Tensor | None  # int64, the rows of q: [tokens] for TND, [requests, queries] for BSND. None for all, in TND
    pages: Tensor | None  # int64, the pages to copy into a cache of the call's own
    table: Tensor
    lengths: dict[str, list[int]]


@dataclass(frozen=True)
class FusedPlan:
    spec: AttentionSpec
    options: dict[str, Any]
    calls: list[Call]
    order: Tensor | None  # int64 [tokens]: each token's place in the calls' joined outputs
    replayable: bool


def has_rope_inputs(spec: AttentionSpec) -> bool:
    """MLA, absorbed or expanded. Paged keys and values must be equally wide, so the keys' last channels go apart."""
    return is_latent(spec) or (spec.dk, spec.dv) == (128 + ROPE, 128)


def needs_lse(spec: AttentionSpec) -> bool:
    return spec.return_lse or spec.has_sinks


def layout_for(spec: AttentionSpec) -> str:
    """TND only where the vendor's documents agree that it works."""
    if is_latent(spec):
        return "BSND" if needs_lse(spec) else "TND"
    if spec.q_heads == spec.kv_heads:
        return "TND" if spec.dv in (64, 128) else "BSND"
    return "TND" if spec.dv == 128 and spec.dtype == torch.bfloat16 else "BSND"


class AscendBackend(AscendBase):
    name = "ascend"
    least_window_queries = 2  # in a rectangle with one query per request, the op ignores the band
    _mask: Tensor | None = None

    def limits(self, spec: AttentionSpec) -> dict[str, bool]:
        mla = has_rope_inputs(spec)
        step = 16 if mla or layout_for(spec) == "TND" else 128
        pages_fit = spec.page_size % step == 0 and spec.page_size <= 512
        plain_heads = spec.dk == spec.dv <= 512 and spec.dk % 16 == 0
        heads_fit = spec.q_heads <= min(256, 128 if is_latent(spec) else 64 * spec.kv_heads)
        return {
            f"with these heads, the page size must be a multiple of {step} up to 512": not pages_fit,
            "the head size must be a multiple of 16 up to 512, or MLA's 576/512 or 192/128": not (mla or plain_heads),
            "at most 256 query heads, and 64 for each KV head (128 in MLA)": not heads_fit,
            "a token's keys must be under 65,536 elements": spec.kv_heads * spec.dv > 65535,
        }

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> FusedPlan:
        options = self.options(spec, buffers.device)
        requests = Requests.of(batch, spec.page_size).in_window(spec.window)
        ragged = options["input_layout"] == "TND"
        least_queries = 1 if spec.window is None else self.least_window_queries
        pool, addressable = batch.pool_pages or 0, MOST_ELEMENTS // (spec.page_size * spec.kv_heads * spec.dk)
        copied = has_rope_inputs(spec) or pool > addressable
        # The op wants a cache with as many pages as the requests have together, even where they share some.
        most_pages = min(pool or addressable, addressable)

        padded = requests.with_dummies(batch.tokens if ragged else 0)
        depth = batch.tokens // len(padded)
        fills = _follow_on(padded, requests, batch.tokens) if ragged else padded.q_lens.max() <= depth
        fits = len(padded) <= MOST_REQUESTS and padded.pages.sum() <= most_pages
        # Padding rows store their keys in one page, and a slot must not be named twice.
        distinct_slots = batch.tokens - batch.q_lens.sum() <= spec.page_size
        if replayable := bool(buffers.static and fills and fits and distinct_slots and not copied):
            parts = [padded]
        else:
            buffers, depth = Buffers(buffers.device), 1
            live = requests[requests.q_lens > 0]
            # Requests share a rectangle if their query counts are within a factor of two.
            size = np.zeros(len(live)) if ragged else np.ceil(np.log2(live.q_lens))
            parts = [part for each in np.unique(size) for part in live[size == each].split(MOST_REQUESTS, most_pages)]

        calls, order, offset = [], np.zeros(batch.tokens, np.int64), 0
        whole = ragged and len(parts) == 1 and parts[0].q_lens.sum() == batch.tokens
        for part in parts:
            owner, nth = enumerate_runs(part.q_lens)
            rows, place = part.first[owner] + nth, np.arange(len(owner))
            if not ragged:
                queries = max(int(part.q_lens.max()), depth, least_queries)
                real = batch.q_lens[owner] > 0 if replayable else slice(None)
                order[rows[real]] = (offset + owner * queries + nth)[real]
                rows = np.minimum(part.first[:, None] + np.arange(queries), batch.tokens - 1)
            elif not whole:
                order[rows] = offset + place
            offset += rows.size
            calls.append(self._call(part, None if whole else rows, buffers, ragged=ragged, copied=copied))
        return FusedPlan(spec, options, calls, None if whole else buffers.upload("order", order), replayable)

    def options(self, spec: AttentionSpec, device: torch.device) -> dict[str, Any]:
        """The op's keywords that are the same in every step."""
        options = {
            "input_layout": layout_for(spec),
            "num_query_heads": power_of_two(spec.q_heads) if is_latent(spec) else spec.q_heads,
            "num_key_value_heads": spec.kv_heads,
            "softmax_scale": spec.scale,
            "block_size": spec.page_size,
            "return_softmax_lse": needs_lse(spec),
            "sparse_mode": UNMASKED,
        }
        if spec.causal:
            if self._mask is None or self._mask.device != device:
                self._mask = torch.ones(MASK_SIDE, MASK_SIDE, dtype=torch.bool).triu(1).to(device)  # True hides
            options |= {"sparse_mode": CAUSAL, "atten_mask": self._mask}
        if spec.window is not None:
            options |= {"sparse_mode": BAND, "pre_tokens": spec.window - 1, "next_tokens": 0}
        return options

    def _call(self, part: Requests, rows: np.ndarray | None, buffers: Buffers, *, ragged: bool, copied: bool) -> Call:
        table, pages = part.table, None
        if copied:
            used = np.arange(table.shape[1]) < part.pages[:, None]
            pages = buffers.upload("pages", table[used].astype(np.int64))
            table = np.where(used, used.cumsum().reshape(used.shape) - 1, 0)
        lengths = {
            "actual_seq_qlen": (part.q_lens.cumsum() if ragged else part.q_lens).tolist(),
            "actual_seq_kvlen": part.kv_lens.tolist(),  # never cumulative in a paged cache
        }
        on_device = None if rows is None else buffers.upload("rows", rows.astype(np.int64))
        return Call(on_device, pages, buffers.upload("table", table.astype(np.int32)), lengths)

    def host_arguments(self, plan: FusedPlan) -> HostArguments | None:
        return [call.lengths for call in plan.calls] if plan.replayable else None

    def run(
        self,
        plan: FusedPlan,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        sinks: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        spec = plan.spec
        if not plan.calls:
            lse = q.new_zeros(q.shape[:2], dtype=torch.float32)
            return q.new_zeros(*q.shape[:2], spec.dv), lse if spec.return_lse else None
        if extra_heads := plan.options["num_query_heads"] - spec.q_heads:
            q = functional.pad(q, (0, 0, 0, extra_heads))
        outs, lses = zip(*(self._attend(plan, call, q, k_cache, v_cache) for call in plan.calls), strict=True)

        def joined(parts: tuple[Tensor, ...]) -> Tensor:
            both = parts[0] if len(parts) == 1 else torch.cat(parts)
            return (both if plan.order is None else both.index_select(0, plan.order))[:, : spec.q_heads]

        if not needs_lse(spec):
            return joined(outs), None
        out, lse = joined(outs), joined(lses)
        if sinks is not None:
            # The op's own sinks are rounded to bf16, and exist in few shapes.
            out, lse = (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype), torch.logaddexp(lse, sinks)
        return out, lse if spec.return_lse else None

    def _attend(self, plan: FusedPlan, call: Call, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output [rows, heads, dv], and if it is needed the LSE [rows, heads]."""
        spec, options, rope = plan.spec, plan.options, {}
        if call.rows is not None:
            q = q.index_select(0, call.rows.flatten()).unflatten(0, call.rows.shape)
        if q.ndim == 4 and q.shape[1] == 1:
            # The op then ignores sparse_mode, and may take the template for a full mask. The last query needs neither.
            options = options | {"sparse_mode": UNMASKED, "atten_mask": None}
        if call.pages is not None:
            k = k.index_select(0, call.pages)
            v = v if is_latent(spec) else v.index_select(0, call.pages)
        if has_rope_inputs(spec):
            rope = {"query_rope": q[..., -ROPE:].contiguous(), "key_rope": k[..., -ROPE:].contiguous().flatten(2)}
            q, k = q[..., :-ROPE], k[..., :-ROPE]
        key = k.contiguous().flatten(2)
        value = key if is_latent(spec) else v.contiguous().flatten(2)
        out, lse = self.torch_npu.npu_fused_infer_attention_score_v2(
            q.contiguous(), key, value, block_table=call.table, **rope, **call.lengths, **options
        )
        if needs_lse(spec):
            lse = lse[..., 0] if out.ndim == 3 else lse[..., 0].transpose(1, 2).flatten(0, 1)
        return out.flatten(0, -3), lse

    def store(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
        self.torch_npu.npu_scatter_pa_kv_cache(k, v, k_cache, v_cache, slots, cache_mode="Norm")


def _follow_on(padded: Requests, requests: Requests, tokens: int) -> bool:
    """Whether the padded requests take up all rows, the real ones still at their own, and have room for their keys."""
    in_place = (padded.q_lens.cumsum() - padded.q_lens == requests.first)[requests.q_lens > 0].all()
    return bool(in_place and padded.q_lens.sum() == tokens and padded.pages.max() <= padded.table.shape[1])
