"""Capture and replay, for each kind of device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HostArguments = list[dict[str, Any]]  # by name, for each captured call that takes lengths from the host
Graph = Callable[[HostArguments], Tensor]  # replays; the result is valid until any graph of its maker is replayed


class Graphs(ABC):
    """Makes graphs that share their memory."""

    name: str

    @abstractmethod
    def capture(self, forward: Callable[[], Tensor]) -> Graph:
        """`forward` has run before, so its kernels are compiled."""


class Reruns(Graphs):
    """A CPU has no graphs. Calling the same closure again freezes its host values, as a capture would."""

    name = "static graph buffers"

    def capture(self, forward: Callable[[], Tensor]) -> Graph:
        return lambda _: forward()


class CudaGraphs(Graphs):
    name = "CUDA graphs"

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def capture(self, forward: Callable[[], Tensor]) -> Graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
            result = forward()

        def replay(_: HostArguments) -> Tensor:
            graph.replay()
            return result

        return replay


class NpuGraphs(Graphs):
    """Ascend's attention takes its lengths from the host, so each captured call waits until it is given new ones."""

    name = "NPU graphs"

    def __init__(self, npu: Any) -> None:
        """`npu` is the module `torch.npu`."""
        self._npu = npu
        self._memory = npu.graph_pool_handle()

    def capture(self, forward: Callable[[], Tensor]) -> Graph:
        graph, replayed = self._npu.NPUGraph(), self._npu.Event()
        with self._npu.graph(graph, pool=self._memory, auto_dispatch_capture=True):
            result = forward()

        def replay(arguments: HostArguments) -> Tensor:
            if arguments:
                replayed.synchronize()  # an update runs on another stream, and would rewrite the last replay's calls
                graph.update(cpu_update_input=arguments)
            graph.replay()
            replayed.record()
            return result

        return replay


def graphs_for(device: torch.device) -> Graphs:
    if device.type == "npu":
        return NpuGraphs(torch.get_device_module(device))
    return CudaGraphs() if device.type == "cuda" else Reruns()
