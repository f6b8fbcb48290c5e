"""The `ascend-atb` backend, on the ops of the ATB library, which come with the NNAL package.

`_npu_flash_attention_qlens` serves causal prompts. All else goes to the paged ops, which take one query per request:
there each token is a request of its own, with the keys up to its position. Draft tokens are replayed that way too.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trueup_engine.backends.ascend.base import FIRST_950, AscendBase, is_latent
from trueup_engine.backends.base import AttentionSpec, Buffers, Ragged
from trueup_engine.graphs import HostArguments
from trueup_engine.runs import enumerate_runs

MASK_SIDE = 128  # of the causal template, whatever the lengths
MOST_REQUESTS = 8192
MOST_PAGE_ELEMENTS = 16384  # of one head


@dataclass(frozen=True)
class AtbPlan:
    spec: AttentionSpec
    rows: int  # the leading rows of q that are computed
    table: Tensor
    context_lens: Tensor  # int32, on the host
    seq_len: Tensor | None = None  # likewise; None for one query per request
    mask: Tensor | None = None
    replayable: bool = False


class AtbBackend(AscendBase):
    name = "ascend-atb"

    def limits(self, spec: AttentionSpec) -> dict[str, bool]:
        if self.chip >= FIRST_950:  # before any op is tried
            return {"the ATB ops are not all there on Ascend 950": True}
        plain_heads = spec.dk == spec.dv <= 576 and spec.dk % 16 == 0
        most = 128 if is_latent(spec) else min(128, MOST_PAGE_ELEMENTS // spec.dk)
        return {
            f"the ATB ops need the NNAL package: {self._missing_library}": bool(self._missing_library),
            "the ATB ops have no window": spec.window is not None,
            "the ATB ops have no sinks": spec.has_sinks,
            "the ATB ops give no LSE": spec.return_lse,
            "the head size must be a multiple of 16 up to 576, or MLA's 576/512": not (plain_heads or is_latent(spec)),
            "the page size must be a multiple of 16 up to 128, and times the head size at most 16,384": (
                spec.page_size % 16 != 0 or spec.page_size > most
            ),
        }

    @cached_property
    def _missing_library(self) -> str:
        """Without NNAL the functions exist all the same, and only a call tells."""
        k, v, k_cache, v_cache = (
            torch.zeros(shape, dtype=torch.float16, device=self.device_type)
            for shape in ((1, 1, 128), (1, 1, 128), (1, 128, 1, 128), (1, 128, 1, 128))
        )
        try:
            self.store(k, v, k_cache, v_cache, torch.zeros(1, dtype=torch.int32, device=self.device_type))
        except OSError as error:
            return str(error)
        return ""

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> AtbPlan:
        rows = int(batch.q_lens.sum())
        if batch.q_lens.max(initial=0) > 1 and spec.causal and spec.dk <= 128 and not buffers.static:
            live = batch.q_lens > 0
            table = buffers.upload("table", batch.page_table[live])
            mask = self.mask(spec.dtype).to(buffers.device)
            return AtbPlan(spec, rows, table, _on_host(batch.kv_lens[live]), _on_host(batch.q_lens[live]), mask)
        owner, nth = enumerate_runs(batch.q_lens)
        keys = batch.kv_lens[owner] - (batch.q_lens[owner] - nth - 1) * spec.causal
        if buffers.static:  # a padding row reads one key of the last request, which is junk if that is padding too
            padding = (0, batch.tokens - rows)
            owner, keys = np.pad(owner, padding, constant_values=-1), np.pad(keys, padding, constant_values=1)
        # torch_npu cannot give a captured MLA call new lengths.
        replayable = buffers.static and len(keys) <= MOST_REQUESTS and not is_latent(spec)
        table = buffers.upload("table", batch.page_table[owner])
        return AtbPlan(spec, len(keys), table, _on_host(keys), replayable=replayable)

    def mask(self, dtype: torch.dtype) -> Tensor:
        """In bf16 a key is hidden by +1, which the kernel multiplies by a large negative number."""
        hidden = 1.0 if dtype == torch.bfloat16 else -torch.inf
        return torch.full((MASK_SIDE, MASK_SIDE), hidden, dtype=dtype).triu(1)

    def host_arguments(self, plan: AtbPlan) -> HostArguments | None:
        return [{"context_lens": plan.context_lens}] if plan.replayable else None

    def run(
        self,
        plan: AtbPlan,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        sinks: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        spec, atb = plan.spec, self.torch_npu
        q, out = q.contiguous(), q.new_empty(*q.shape[:2], spec.dv)
        shared = {"key_cache": k_cache.contiguous(), "num_heads": spec.q_heads, "num_kv_heads": spec.kv_heads}
        shared |= {"scale_value": spec.scale}
        shared |= {"mla_vheadsize": spec.dv} if is_latent(spec) else {"value_cache": v_cache.contiguous()}
        if plan.seq_len is not None:
            atb._npu_flash_attention_qlens(
                query=q[: plan.rows].flatten(1),
                block_table=plan.table,
                mask=plan.mask,
                seq_len=plan.seq_len,
                context_lens=plan.context_lens,
                out=out[: plan.rows].flatten(1),
                **shared,
            )
            return out, None
        paged = atb._npu_paged_attention_mla if is_latent(spec) else atb._npu_paged_attention
        for start in range(0, plan.rows, MOST_REQUESTS):
            part = slice(start, min(start + MOST_REQUESTS, plan.rows))
            paged(
                query=q[part],
                block_table=plan.table[part],
                context_lens=plan.context_lens[part],
                out=out[part],
                **shared,
            )
        return out, None

    def store(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
        self.torch_npu._npu_reshape_and_cache(
            key=k, value=v, key_cache=k_cache, value_cache=v_cache, slot_indices=slots.int()
        )


def _on_host(lengths: np.ndarray) -> Tensor:
    return torch.from_numpy(lengths.astype(np.int32))
