"""Ways to make an Ascend backend that uses torch_npu wrongly. It runs on the stand-in."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from trueup.stand_in.library import StandIn
from trueup.stand_in.memory import marking_uploads
from trueup_engine.backends import AttentionSpec, Backend
from trueup_engine.backends.ascend.atb import AtbBackend
from trueup_engine.backends.ascend.base import AscendBase
from trueup_engine.backends.ascend.fused import AscendBackend
from trueup_engine.graphs import HostArguments

Call = dict[str, Any]  # an op's arguments by name


class Miscalled(StandIn):
    """One op gets other arguments than the backend gave it, or its results are misread."""

    def __init__(self, op: str, edit: Callable[[Call], Call], read: Callable[[Any], Any]) -> None:
        super().__init__()
        self._op, self._edit, self._read = op, edit, read

    def call(self, name: str, keywords: Call) -> Any:
        return (
            self._read(super().call(name, self._edit(keywords))) if name == self._op else super().call(name, keywords)
        )


def miscalling(op: str, edit: Callable[[Call], Call] = dict, read: Callable = lambda x: x) -> Callable[[], Backend]:
    return lambda: (AtbBackend if op.startswith("_") else AscendBackend)(Miscalled(op, edit, read), "cpu")


def changing(op: str, name: str, change: Callable[[Any], Any]) -> Callable[[], Backend]:
    return miscalling(op, lambda call: call if call.get(name) is None else call | {name: change(call[name])})


def omitting(op: str, name: str) -> Callable[[], Backend]:
    return miscalling(op, lambda call: {key: value for key, value in call.items() if key != name})


def subclass(base: type[AscendBase] = AscendBackend, **overrides: Any) -> Callable[[], Backend]:
    return lambda: marking_uploads(type("Planted", (base,), overrides))(StandIn(), "cpu")


def overlooking(base: Any = AscendBackend, **harmless: Any) -> Callable[[], Backend]:
    """The backend accepts a layer as if it had these settings."""

    def unsupported(self: AscendBase, spec: AttentionSpec) -> list[str]:
        return base.unsupported(self, replace(spec, **harmless))

    return subclass(base, unsupported=unsupported)


def updating(edit: Callable[[HostArguments], HostArguments], base: Any = AscendBackend) -> Callable[[], Backend]:
    def host_arguments(self: AscendBase, plan: Any) -> HostArguments | None:
        arguments = base.host_arguments(self, plan)
        return arguments and edit(arguments)

    return subclass(base, host_arguments=host_arguments)


def with_npu(**overrides: Callable[[StandIn], Any]) -> Callable[[], Backend]:
    """The backend uses `torch.npu` wrongly."""

    def make() -> Backend:
        library = StandIn()
        vars(library.npu).update({name: override(library) for name, override in overrides.items()})
        return AscendBackend(library, "cpu")

    return make


def without_drafts(lengths: Call) -> Call:
    new = [end - start for start, end in pairwise([0, *lengths["actual_seq_qlen"]])]
    return lengths | {
        "actual_seq_kvlen": [keys - n + 1 for keys, n in zip(lengths["actual_seq_kvlen"], new, strict=True)]
    }
