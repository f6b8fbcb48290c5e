"""A process as a member of a layout: it joins the others, loads its share, and does what it is asked."""

import gc
import os
import pickle
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from trueup_engine.errors import BadOption, EngineError, RankFailed
from trueup_engine.families import parse_config
from trueup_engine.kernels import interpreter
from trueup_engine.mesh import TRANSPORTS, Mesh
from trueup_engine.options import device_count
from trueup_engine.parallel.journal import Journal
from trueup_engine.parallel.links import Link
from trueup_engine.parallel.stage import Stage
from trueup_engine.parallel.wire import packed
from trueup_engine.rank import Setup


class Raised(RankFailed):
    """A rank's own error. Callers tell a kernel that declines, or lacks memory, from one that is broken by `cause`."""

    cause: Exception | None = None

    @classmethod
    def of(cls, error: Exception) -> "Raised":
        raised = cls(f"raised {type(error).__name__}: {error}", "".join(traceback.format_exception(error)))
        for kind in (NotImplementedError, MemoryError, torch.OutOfMemoryError):
            if isinstance(error, kind):
                raised.cause = kind(str(error))  # the error itself may not survive pickling
        return raised


def placed(setup: Setup, index: int, neighbours: int) -> Setup:
    """On the machine's device `index`, wrapping around. Ranks that outnumber the devices share them, over gloo."""
    device = setup.storage.device
    count = 1 if device.type == "cpu" else device_count(device.type)
    if device.type != "cpu":
        device = torch.device(device.type, index % count)
    transport = TRANSPORTS[device.type] if neighbours <= count else "gloo"
    storage = replace(setup.storage, device=device)
    return replace(setup, storage=storage, transport=transport, sharers=-(-neighbours // count))


class Member:
    """It can serve one engine after another."""

    def __init__(self) -> None:
        self.stage: Any = None
        self._groups: list[Any] = []
        self._parts: tuple[type[Stage], Setup, Mesh, Journal] | None = None

    def search(self, path: Sequence[str]) -> None:
        """Import from where the caller does, which may have changed since this process started."""
        sys.path[:] = path

    def interpreted(self) -> bool:
        return interpreter.has_run()

    def join(self, setup: Setup, rank: int, folder: Path | None, timeout: float, kind: type[Stage]) -> None:
        """The ranks meet through `folder`, or without one as torchrun's variables say."""
        device, ranks, patience = setup.storage.device, setup.layout.ranks, timedelta(seconds=timeout)
        if device.type != "cpu":
            torch.get_device_module(device).set_device(device)
        if folder:
            torch.set_num_threads(
                max(1, int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))) // ranks)
            )
            if ranks > len(os.sched_getaffinity(0)):  # a woken thread must not displace one that holds gloo's lock
                with suppress(OSError):  # only speed depends on it
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            store = distributed.FileStore(str(folder / "store"), ranks)
            distributed.init_process_group(setup.transport, store=store, rank=rank, world_size=ranks, timeout=patience)
        elif not distributed.is_initialized():
            distributed.init_process_group(setup.transport, timeout=patience)
        journal = Journal(folder and folder / f"journal{rank}")
        links: dict[tuple[int, ...], Link] = {}

        def connect(groups: Sequence[tuple[int, ...]]) -> Link:
            own = next(members for members in groups if rank in members)
            if own not in links:
                made = {members: distributed.new_group(members, patience, setup.transport) for members in groups}
                self._groups.append(made[own])
                manner = {"by_host": setup.transport == "gloo", "ordered": setup.deterministic}
                links[own] = Link(own, rank, made[own], journal, **manner)
            return links[own]

        self._parts = kind, setup, Mesh.of(setup.layout, rank, len(parse_config(setup.config).layers), connect), journal

    def side_group(self, timeout: float) -> Any:
        """All ranks, for Python objects."""
        self._groups.append(distributed.new_group(timeout=timedelta(seconds=timeout), backend="gloo"))
        return self._groups[-1]

    def load(self) -> None:
        assert self._parts
        kind, setup, mesh, journal = self._parts
        self.stage = kind(setup, mesh, journal)

    def leave(self, *, everything: bool) -> None:
        if not self._parts:
            return
        device = self._parts[1].storage.device
        self._parts[3].close()
        self.stage = self._parts = None
        gc.collect()  # graphs must go before the groups that they captured
        while self._groups:
            distributed.destroy_process_group(self._groups.pop())
        if everything:
            distributed.destroy_process_group()
        if device.type != "cpu":
            torch.get_device_module(device).empty_cache()

    def answer(self, method: str, *arguments: Any, **named: Any) -> Any:
        """The result of a method of this or of its stage, or the error to raise in the caller."""
        try:
            return getattr(self if hasattr(self, method) else self.stage, method)(*arguments, **named)
        except EngineError as error:
            return error
        except Exception as error:
            return Raised.of(error)


def serve(connection: Connection) -> None:
    member = Member()
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            method, arguments, named = pickle.loads(message)
        except Exception as error:
            answer: Any = BadOption(f"a rank cannot import what it was given: {type(error).__name__}: {error}")
        else:
            answer = member.answer(method, *arguments, **named)
        connection.send_bytes(packed(answer))
