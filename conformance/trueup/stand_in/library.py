"""The stand-in, under the names of `torch_npu`."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

from trueup.stand_in import atb, fused, rowwise
from trueup.stand_in.graph import Event, Graph, Stream

A2 = 220
OPS: MappingProxyType[str, Callable[..., Any]] = MappingProxyType(
    {
        "npu_fused_infer_attention_score_v2": fused.fused_attention,
        "npu_rms_norm": rowwise.rms_norm,
        "npu_add_rms_norm": rowwise.add_rms_norm,
        "npu_swiglu": rowwise.swiglu,
        "npu_scatter_pa_kv_cache": rowwise.scatter_pa_kv_cache,
        "_npu_paged_attention": atb.paged_attention,
        "_npu_paged_attention_mla": atb.paged_attention_mla,
        "_npu_flash_attention_qlens": atb.flash_attention_qlens,
        "_npu_reshape_and_cache": rowwise.reshape_and_cache,
    }
)
UPDATABLE = ("npu_fused_infer_attention_score_v2", "_npu_paged_attention")


class StandIn:
    def __init__(self, *, chip: int = A2, nnal: bool = True) -> None:
        self.calls: Counter[str] = Counter()  # outside graphs
        self.stream = Stream()
        self._nnal = nnal
        self.npu = SimpleNamespace(
            NPUGraph=partial(Graph, self.stream),
            Event=partial(Event, self.stream),
            graph=Graph.capturing,
            graph_pool_handle=object,
            _backends=SimpleNamespace(get_soc_version=lambda: chip),
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            raise AttributeError(f"the stand-in for torch_npu has no {name}")
        return lambda *arguments, **keywords: self.call(name, _by_name(name, arguments) | keywords)

    def call(self, name: str, keywords: dict[str, Any]) -> Any:
        if name.startswith("_") and not self._nnal:
            raise OSError("libatb.so cannot be opened")
        if self.stream.capture:
            return self.stream.capture.op(OPS[name], keywords, name in UPDATABLE)
        self.calls[name] += 1
        return OPS[name](**keywords)


def _by_name(name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return inspect.signature(OPS[name]).bind_partial(*arguments).arguments
