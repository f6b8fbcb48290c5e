"""NPUGraph on the CPU: a list of calls that keeps tensors by address, and host values as they were at capture."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trueup.stand_in._kernel import require

HOST_ARGUMENTS = ("actual_seq_qlen", "actual_seq_kvlen", "seq_len", "context_lens")
_WAITING = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal")


@dataclass
class _Node:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: Any
    updatable: bool = False

    def run(self) -> None:
        results = self.function(*self.arguments, **self.keywords)
        for kept, new in zip(tree_leaves(self.results), tree_leaves(results), strict=True):
            if isinstance(kept, Tensor) and kept.data_ptr() != new.data_ptr():
                kept.copy_(new)


class Stream:
    """The order of the work, which here is all done at once."""

    def __init__(self) -> None:
        self.capture: Capture | None = None
        self.replays = 0
        self.awaited = 0  # how many of them the host has waited for


class Event:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._replays = stream, 0

    def record(self) -> None:
        self._replays = self._stream.replays

    def synchronize(self) -> None:
        self._stream.awaited = max(self._stream.awaited, self._replays)


class Capture(TorchDispatchMode):
    """Unlike a real capture, it also runs each call, to learn the shapes."""

    def __init__(self, auto_dispatch: bool) -> None:
        super().__init__()
        self.auto_dispatch = auto_dispatch
        self.nodes: list[_Node] = []
        self._inside_op = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler, which takes seconds, only to switch it off

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if not self._inside_op:
            require(func.overloadpacket.__name__ not in _WAITING, f"{func} waits for the device during a capture")
            self.nodes.append(_Node(func, args, kwargs or {}, results))
        return results

    def op(self, function: Callable[..., Any], keywords: dict[str, Any], updatable: bool) -> Any:
        """One of the vendor's ops, as one node."""
        self._inside_op = True
        try:
            frozen = {name: deepcopy(value) if name in HOST_ARGUMENTS else value for name, value in keywords.items()}
            results = function(**frozen)
        finally:
            self._inside_op = False
        self.nodes.append(_Node(function, (), frozen, results, updatable and self.auto_dispatch))
        return results


class Graph:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._capture = Capture(auto_dispatch=False)
        self._updated = False
        self._last_replay = 0

    @contextmanager
    def capturing(self, pool: object = None, auto_dispatch_capture: bool = False) -> Iterator[None]:
        self._capture = self._stream.capture = Capture(auto_dispatch_capture)
        try:
            with self._capture:
                yield
        finally:
            self._stream.capture = None

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        require(self._capture.auto_dispatch, "update needs a capture with auto_dispatch_capture=True")
        require(self._last_replay <= self._stream.awaited, "update races with this graph's last replay")
        nodes = [node for node in self._capture.nodes if node.updatable]
        inputs = cpu_update_input * len(nodes) if len(cpu_update_input) == 1 else cpu_update_input
        require(len(inputs) == len(nodes), f"{len(nodes)} ops wait for an update, not {len(inputs)}")
        for node, changes in zip(nodes, inputs, strict=True):
            # A name that the op was not given is ignored silently.
            node.keywords |= {name: deepcopy(value) for name, value in changes.items() if name in node.keywords}
        self._updated = True

    def replay(self) -> None:
        nodes = self._capture.nodes
        require(self._updated or not any(node.updatable for node in nodes), "a replay without an update would hang")
        with torch.inference_mode():
            for node in nodes:
                node.run()
        self._stream.replays += 1
        self._updated, self._last_replay = False, self._stream.replays
