"""The `flash-attn` backend, on whichever build of FlashAttention is installed."""

from typing import Any

import torch
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.backends.flash import TritonBackend
from trueup_engine.backends.vendors import base
from trueup_engine.backends.vendors.base import LATENT, Inputs, VendorBackend, VendorPlan, is_mla, offsets
from trueup_engine.backends.vendors.flash_attn_builds import BUILDS, Build, Call, Tables


def find_build(version: int | None = None) -> Build:
    """The first of `BUILDS` that imports, and suits the GPU if there is one."""
    if version not in (None, 2, 3, 4):
        raise ValueError(f"the version of FlashAttention must be 2, 3 or 4, not {version!r}")
    reasons = []
    for kind in BUILDS:
        if version in (None, kind.version):
            try:
                build = kind()
            except Exception as error:  # a build for another torch or CUDA fails in many ways
                reasons.append(f"{kind.label}: {error}")
                continue
            if not torch.cuda.is_available() or base.generation(torch.device("cuda")) in kind.generations:
                return build
            reasons.append(f"{kind.label}: does not run on this GPU")
    raise ImportError("; ".join(reasons))


class FlashAttnBackend(VendorBackend):
    name = "flash-attn"

    def __init__(self, version: int | None = None) -> None:
        self.build = find_build(version)
        self.library = self.build.label
        self.kernel_has_sinks = self.build.has_sinks
        self.preferred_page_size = max(self.preferred_page_size, self.build.page_multiple)

    def limits(self, spec: AttentionSpec, gpu: int) -> list[str]:
        if spec.kv_dtype.itemsize == 1 and self.precision != "fp8":
            return ["with an fp8 cache it also rounds queries and weights to fp8; flash-attn-fp8 opts in to that"]
        return [f"{self.library} {reason}" for reason in self.build.limits(spec, gpu)]

    def kernel_has_scales(self, spec: AttentionSpec) -> bool:
        return spec.kv_dtype.itemsize == 1

    def prepare(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> Tables:
        return Tables(
            q_starts=buffers.upload("q_starts", offsets(batch.q_lens)),
            kv_starts=buffers.upload("kv_starts", offsets(batch.kv_lens)),
            kv_lens=buffers.upload("kv_lens", batch.kv_lens),
            page_table=buffers.upload("page_table", batch.page_table),
            most_queries=int(batch.q_lens.max()),
            # The kernels drop a window that is as long as this.
            most_keys=batch.page_table.shape[1] * spec.page_size if buffers.static else int(batch.kv_lens.max()),
        )

    def attend(self, plan: VendorPlan, inputs: Inputs, with_lse: bool) -> tuple[Tensor, Tensor]:
        spec, tables = plan.spec, plan.call
        q, k, v, qv, descales = inputs.q, inputs.k_cache, inputs.v_cache, None, None
        if self.kernel_has_scales(spec):
            largest = torch.finfo(spec.kv_dtype).max
            q = q.clamp(-largest, largest).to(spec.kv_dtype)
            ones = q.new_ones(spec.kv_heads, dtype=torch.float32)
            scales = (ones if scale is None else scale for scale in (None, inputs.k_scale, inputs.v_scale))
            descales = tuple(scale.expand(len(tables.kv_lens), -1) for scale in scales)
        if is_mla(spec):
            qv, q, v, k = q[..., :LATENT], q[..., LATENT:], k[..., :LATENT], k[..., LATENT:]
        return self.build.attend(Call(spec, tables, q, k, v, qv, inputs.sinks, descales))


class FlashAttnFp8Backend(FlashAttnBackend):
    """Also takes fp8 caches, and then multiplies in fp8."""

    name = "flash-attn-fp8"
    precision = "fp8"


class FlashAttnOrTriton(Backend):
    """The default where FA3 is installed: FA3 on Hopper, and Triton, which is also capturable, for all else."""

    name = "flash-attn+triton"
    capturable = True
    ops = TritonBackend.ops

    def __init__(self) -> None:
        self._preferred, self._other = FlashAttnBackend(3), TritonBackend()
        self.library = self._preferred.library
        self._chosen: dict[AttentionSpec, Backend] = {}

    def _choose(self, spec: AttentionSpec) -> Backend:
        if spec not in self._chosen:
            faster = base.generation(spec.device) == 9 and not self._preferred.unsupported(spec)
            self._chosen[spec] = self._preferred if faster else self._other
        return self._chosen[spec]

    def unsupported(self, spec: AttentionSpec) -> list[str]:
        return self._choose(spec).unsupported(spec)

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> Any:
        return self._choose(spec).plan(spec, batch, buffers)

    def run(self, plan: Any, *tensors: Any, **named: Any) -> tuple[Tensor, Tensor | None]:
        return self._choose(plan.spec).run(plan, *tensors, **named)
