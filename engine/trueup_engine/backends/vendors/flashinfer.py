"""The `flashinfer` backend: its paged prefill, decode and MLA wrappers."""

import math
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Buffers, Ragged
from trueup_engine.backends.vendors import base
from trueup_engine.backends.vendors.base import LATENT, Inputs, VendorBackend, VendorPlan, applicable, is_mla, offsets

WORKSPACE_BYTES = 128 << 20
HEAD_SIZES = (64, 128, 256)


def _in_pairs(spec: AttentionSpec) -> bool:
    """The kernels need heads of at least 64, so two KV heads of 32 are read as one."""
    return spec.dk == spec.dv == 32 and spec.kv_heads % 2 == 0


class FlashInferBackend(VendorBackend):
    name = "flashinfer"

    def __init__(self) -> None:
        self.flashinfer = import_module("flashinfer")
        self.library = f"FlashInfer {self.flashinfer.__version__}"
        self._workspaces: dict[Any, Tensor] = {}  # scratch for one kernel at a time, so a stream's plans share it
        self._captured: WeakKeyDictionary[Buffers, Any] = WeakKeyDictionary()  # a graph reads its wrapper's memory

    def limits(self, spec: AttentionSpec, gpu: int) -> list[str]:
        if not is_mla(spec):
            fits = _in_pairs(spec) or (spec.dk == spec.dv and spec.dk in HEAD_SIZES)
            return [] if fits else [f"FlashInfer has no paged kernel for heads of {spec.dk}/{spec.dv}"]
        takes_fp8 = (gpu, spec.dtype, spec.kv_dtype) == (9, torch.bfloat16, torch.float8_e4m3fn)
        limits = {
            "FlashInfer's MLA has no window or softcap": spec.window is not None or spec.softcap is not None,
            "FlashInfer's MLA takes fp8 only as e4m3, with bf16 queries, on Hopper": spec.kv_dtype.itemsize == 1
            and not takes_fp8,
        }
        return applicable(limits)

    def needs_single_tokens(self, spec: AttentionSpec) -> bool:
        # Its MLA refuses some causal batches in which a tile of 128 rows ends inside a token's heads.
        return is_mla(spec) and 128 % spec.q_heads != 0

    def prepare(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> Any:
        """A planned wrapper. The options go in here, because they select what is compiled."""
        pages = -(-batch.kv_lens // spec.page_size)
        in_use = np.arange(batch.page_table.shape[1]) < pages[:, None]
        last_page_lens = (batch.kv_lens - 1) % spec.page_size + 1
        tables = offsets(batch.q_lens), offsets(pages), batch.page_table[in_use], last_page_lens, batch.kv_lens
        q_starts, page_starts, page_ids, last_lens, kv_lens = map(torch.from_numpy, tables)
        decoding = len(batch.q_lens) == batch.tokens
        wrapper = self._wrapper(spec, batch, buffers, decoding)

        options: dict[str, Any] = {"page_size": spec.page_size, "sm_scale": float(spec.scale)}
        options |= {"q_data_type": spec.dtype, "kv_data_type": spec.kv_dtype}
        if is_mla(spec):
            wrapper.plan(
                metadata=self.flashinfer.mla.MLAPlanMetadata.csr(q_starts, page_starts, page_ids, kv_lens),
                num_heads=spec.q_heads, head_dim_ckv=LATENT, head_dim_kpe=spec.dk - LATENT, causal=spec.causal,
                lse_mode="base2", **options,
            )  # fmt: skip
        else:
            kv_heads, width = (spec.kv_heads // 2, 64) if _in_pairs(spec) else (spec.kv_heads, spec.dk)
            options |= {"num_qo_heads": spec.q_heads, "num_kv_heads": kv_heads, "logits_soft_cap": spec.softcap}
            options["window_left"] = -1 if spec.window is None else spec.window - 1
            if decoding:
                wrapper.plan(page_starts, page_ids, last_lens, head_dim=width, **options)
            else:
                wrapper.plan(
                    q_starts, page_starts, page_ids, last_lens, head_dim_qk=width, causal=spec.causal, **options
                )
        # The plan is still being copied from pinned memory, which the next one would overwrite.
        torch.get_device_module(spec.device).synchronize(spec.device)
        return wrapper

    def _wrapper(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers, decoding: bool) -> Any:
        if buffers in self._captured:
            return self._captured[buffers]
        stream = torch.get_device_module(spec.device).current_stream(spec.device)
        if stream not in self._workspaces:
            self._workspaces[stream] = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=spec.device)
        library, workspace = self.flashinfer, self._workspaces[stream]
        hopper, requests = base.generation(spec.device) == 9, len(batch.q_lens)

        def for_graph(**sizes: int) -> dict[str, Any]:
            if not buffers.static:
                return {}
            kept = {name: buffers.scratch(name, (size,), torch.int32) for name, size in sizes.items()}
            return {"use_cuda_graph": True, **kept}

        if is_mla(spec):
            graph = for_graph(
                qo_indptr=requests + 1, kv_indptr=requests + 1, kv_indices=batch.page_table.size, kv_len_arr=requests
            )
            wrapper = library.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3" if hopper else "fa2", **graph)
        elif decoding:  # as every batch is in static buffers
            graph = for_graph(
                paged_kv_indptr_buffer=requests + 1,
                paged_kv_indices_buffer=batch.page_table.size,
                paged_kv_last_page_len_buffer=requests,
            )
            wrapper = library.BatchDecodeWithPagedKVCacheWrapper(
                workspace, use_tensor_cores=True, backend="fa2", **graph
            )
        else:
            # Only the fa2 kernels widen an fp8 cache to the queries' type.
            kernels = "fa3" if hopper and spec.kv_dtype == spec.dtype else "fa2"
            wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=kernels)
        if buffers.static:
            self._captured[buffers] = wrapper
        return wrapper

    def attend(self, plan: VendorPlan, inputs: Inputs, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        spec, wrapper, q, k, v = plan.spec, plan.call, inputs.q, inputs.k_cache, inputs.v_cache
        if is_mla(spec):
            unscaled = {"ckv_scale": 1.0, "kpe_scale": 1.0} if spec.kv_dtype.itemsize == 1 else {}
            result = wrapper.run(query=q, kv_cache=k[:, :, 0], return_lse=True, **unscaled)
            with_lse = True  # it must match the plan
        else:
            if _in_pairs(spec):
                k, v = (cache.view(*cache.shape[:2], -1, 64) for cache in (k, v))
                wide = q.new_zeros(*q.shape[:2], 64)
                _own_halves(wide, spec).copy_(q.unflatten(1, (spec.kv_heads // 2, 2, -1)))
                q = wide
            result = wrapper.run(q, (k, v), return_lse=with_lse)
        out, lse = (result[0], result[1] * math.log(2)) if with_lse else (result, None)
        return _own_halves(out, spec).flatten(1, 3) if _in_pairs(spec) else out, lse


def _own_halves(wide: Tensor, spec: AttentionSpec) -> Tensor:
    """Of [tokens, q_heads, 64], the channels of each head's own KV head: a view [tokens, pairs, 2, group, 32]."""
    return wide.view(len(wide), spec.kv_heads // 2, 2, -1, 2, 32).diagonal(dim1=2, dim2=4).movedim(-1, 2)
