"""What the adapters share: a batch in the form that every vendor takes, and the options that their kernels lack."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.backends.flash import TritonBackend
from trueup_engine.backends.visibility import Visibility, outside_contract

LATENT = 512  # of MLA's 576 key channels, the leading ones are also the values


def generation(device: torch.device) -> int:
    """The major compute capability: 9 is Hopper. 0 for anything but an NVIDIA GPU."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def is_mla(spec: AttentionSpec) -> bool:
    return (spec.kv_heads, spec.dk, spec.dv) == (1, 576, LATENT)


def applicable(limits: dict[str, Any]) -> list[str]:
    return [reason for reason, applies in limits.items() if applies]


def offsets(counts: np.ndarray) -> np.ndarray:
    """int32 [len(counts) + 1]: where each run starts, and where the last one ends."""
    return np.concatenate([[0], counts.cumsum()]).astype(np.int32)


def without_gaps(spec: AttentionSpec, batch: Ragged, *, by_token: bool) -> Ragged:
    """The same work with no empty request, and each padding row as a request of one key.

    Every row then sees a key, so the LSE of an empty row, on which the libraries disagree, never arises. `by_token`
    makes each token a request of its own. All shapes then follow from the batch's, whatever its lengths.
    """
    seen = Visibility.of(spec, batch)
    if by_token:
        owners = np.repeat(np.arange(len(batch.q_lens)), batch.q_lens)
        q_lens, kv_lens = np.ones(len(owners), np.int32), seen.high
    else:
        owners = batch.q_lens.nonzero()[0]
        q_lens, kv_lens = batch.q_lens[owners], batch.kv_lens[owners]
    padding = np.ones(batch.tokens - len(seen.high), np.int32)
    table = np.zeros((len(owners) + len(padding), max(1, batch.page_table.shape[1])), np.int32)
    table[: len(owners), : batch.page_table.shape[1]] = batch.page_table[owners]
    q_lens, kv_lens = (np.concatenate([lengths, padding], dtype=np.int32) for lengths in (q_lens, kv_lens))
    return Ragged(q_lens, kv_lens, table, batch.tokens)


@dataclass(frozen=True)
class VendorPlan:
    spec: AttentionSpec
    call: Any  # the adapter's own; None if there are no tokens


@dataclass(frozen=True)
class Inputs:
    """`Backend.run`'s tensors. The last three are None unless the kernel applies them itself."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    sinks: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None


class VendorBackend(Backend):
    capturable = True
    ops = TritonBackend.ops
    kernel_has_sinks = False

    @abstractmethod
    def limits(self, spec: AttentionSpec, gpu: int) -> list[str]:
        """Why the library cannot run such a layer on a GPU of this `generation`."""

    @abstractmethod
    def prepare(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> Any:
        """`plan`, for a batch that is `without_gaps`."""

    @abstractmethod
    def attend(self, plan: VendorPlan, inputs: Inputs, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        """The output, and if asked the natural LSE [tokens, q_heads]."""

    def kernel_has_scales(self, spec: AttentionSpec) -> bool:
        return False

    def needs_single_tokens(self, spec: AttentionSpec) -> bool:
        return False

    def unsupported(self, spec: AttentionSpec) -> list[str]:
        if (gpu := generation(spec.device)) < 8:
            return ["it needs an NVIDIA GPU of compute capability 8.0 or later"]
        common = {
            "it has no float32 kernels": torch.float32 in (spec.dtype, spec.kv_dtype),
            "a 16-bit cache must have the queries' dtype": spec.kv_dtype.itemsize == spec.dtype.itemsize == 2
            and spec.kv_dtype != spec.dtype,
            "chunked attention is not implemented": spec.chunk is not None,
            "tree masks are not implemented": spec.has_tree_mask,
            # The kernels take a row's maximum before they scale.
            "the scale must be positive": not 0 < spec.scale < math.inf,
        }
        return outside_contract(spec) + applicable(common) + self.limits(spec, gpu)

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> VendorPlan:
        batch = without_gaps(spec, batch, by_token=buffers.static or self.needs_single_tokens(spec))
        return VendorPlan(spec, self.prepare(spec, batch, buffers) if batch.tokens else None)

    def run(
        self,
        plan: VendorPlan,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        sinks: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        spec = plan.spec
        if plan.call is None:
            no_lse = q.new_empty(0, spec.q_heads, dtype=torch.float32) if spec.return_lse else None
            return q.new_empty(0, spec.q_heads, spec.dv), no_lse
        own_sinks, sinks = (sinks, None) if self.kernel_has_sinks else (None, sinks)
        own_scales: tuple[Tensor | None, Tensor | None] = None, None
        if self.kernel_has_scales(spec):
            own_scales, k_scale, v_scale = (k_scale, v_scale), None, None
        if k_scale is not None:
            q = (q * _by_query_head(k_scale, spec)).to(spec.dtype)
        # A slice of a fused QKV tensor is read in place. The kernels' 16-byte loads take few other layouts.
        if q.stride()[1:] != (spec.dk, 1) or q.stride(0) % 8 or q.storage_offset() % 8 or not q.stride(0):
            q = q.clone(memory_format=torch.contiguous_format)
        inputs = Inputs(q, k_cache, v_cache, own_sinks, *own_scales)
        out, lse = self.attend(plan, inputs, spec.return_lse or sinks is not None)

        # The factors are float32, so the output is rounded only once more.
        if sinks is not None:
            assert lse is not None
            out, lse = out * (lse - sinks).sigmoid()[..., None], torch.logaddexp(lse, sinks)
        if v_scale is not None:
            out = out * _by_query_head(v_scale, spec)
        return out.to(spec.dtype), lse if spec.return_lse else None


def _by_query_head(scales: Tensor, spec: AttentionSpec) -> Tensor:
    """[kv_heads] as [q_heads, 1]."""
    return scales[:, None].expand(-1, spec.q_heads // spec.kv_heads).reshape(-1, 1)
