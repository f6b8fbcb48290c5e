"""Between backends and plain functions with the attention kernel contract, in both directions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged

REQUIRED = ("q", "k_cache", "v_cache", "page_table", "q_lens", "kv_lens", "scale")


@dataclass(frozen=True)
class FunctionPlan:
    live_tokens: int
    arguments: dict[str, Any]


class FunctionBackend(Backend):
    """A contract function as a backend. It supports the features whose parameters it names, and sees no padding."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function = function
        self.name = name or str(getattr(function, "__name__", function))
        self.precision = getattr(function, "precision", "")
        signature = inspect.signature(function)
        try:
            signature.bind_partial(**dict.fromkeys(REQUIRED))
        except TypeError as error:
            raise ValueError(f"{self.name} must take {', '.join(REQUIRED)} by keyword: {error}") from None
        self.named = frozenset(signature.parameters).union(REQUIRED)

    def unsupported(self, spec: AttentionSpec) -> list[str]:
        scaled = spec.has_kv_scales or spec.kv_dtype.itemsize == 1
        needed = {
            "causal": not spec.causal,
            "window": spec.window is not None,
            "chunk": spec.chunk is not None,
            "softcap": spec.softcap is not None,
            "sinks": spec.has_sinks,
            "k_scale": scaled,
            "v_scale": scaled,
            "tree_mask": spec.has_tree_mask,
            "return_lse": spec.return_lse,
            "cross": spec.cross,
        }
        return [f"{self.name} has no parameter {name!r}" for name in needed if needed[name] and name not in self.named]

    def plan(self, spec: AttentionSpec, batch: Ragged, buffers: Buffers) -> FunctionPlan:
        live_tokens = int(batch.q_lens.sum())
        requests = int(batch.kv_lens.nonzero()[0].max(initial=-1)) + 1
        arguments = {name: getattr(spec, name) for name in ("scale", "causal", "window", "chunk", "softcap", "cross")}
        for name in ("page_table", "q_lens", "kv_lens"):
            arguments[name] = buffers.upload(name, getattr(batch, name))[:requests]
        tree_mask = None if batch.tree_mask is None else buffers.upload("tree_mask", batch.tree_mask)[:live_tokens]
        return FunctionPlan(live_tokens, arguments | {"tree_mask": tree_mask, "return_lse": spec.return_lse})

    def run(
        self,
        plan: FunctionPlan,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        sinks: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return_lse = plan.arguments["return_lse"]
        out = q.new_zeros(*q.shape[:2], v_cache.shape[-1])
        lse = q.new_zeros(q.shape[:2], dtype=torch.float32) if return_lse else None
        if live := plan.live_tokens:
            arguments = dict(plan.arguments, q=q[:live], k_cache=k_cache, v_cache=v_cache)
            arguments.update(sinks=sinks, k_scale=k_scale, v_scale=v_scale)
            result = self.function(**{name: value for name, value in arguments.items() if name in self.named})
            if lse is None:
                out[:live] = result
            else:
                out[:live], lse[:live] = result
        return out, lse


def as_function(backend: Backend) -> Callable[..., Any]:
    """A backend as a contract function, which plans on every call and declines what the backend does not support."""

    def attention(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        page_table: Tensor,
        q_lens: Tensor,
        kv_lens: Tensor,
        scale: float,
        causal: bool = True,
        window: int | None = None,
        chunk: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        tree_mask: Tensor | None = None,
        return_lse: bool = False,
        cross: bool = False,
    ) -> Any:
        spec = AttentionSpec(
            q_heads=q.shape[1],
            kv_heads=k_cache.shape[2],
            dk=q.shape[2],
            dv=v_cache.shape[3],
            page_size=k_cache.shape[1],
            dtype=q.dtype,
            kv_dtype=k_cache.dtype,
            device=q.device,
            scale=scale,
            causal=causal,
            window=window,
            chunk=chunk,
            softcap=softcap,
            has_sinks=sinks is not None,
            has_kv_scales=k_scale is not None or v_scale is not None,
            has_tree_mask=tree_mask is not None,
            return_lse=return_lse,
            cross=cross,
        )
        if reasons := backend.unsupported(spec):
            raise NotImplementedError("; ".join(reasons))
        host_mask = None if tree_mask is None else tree_mask.cpu().numpy()
        lengths = q_lens.cpu().numpy(), kv_lens.cpu().numpy()
        batch = Ragged(*lengths, page_table.cpu().numpy(), len(q), host_mask, len(k_cache))
        plan = backend.plan(spec, batch, Buffers(q.device))
        out, lse = backend.run(plan, q, k_cache, v_cache, sinks, k_scale, v_scale)
        return (out, lse) if return_lse else out

    attention.__name__ = backend.name
    attention.precision = backend.precision  # type: ignore[attr-defined]
    return attention
