"""The hardware matrix: which cells exist, and which of them each machine must run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from trueup.dtypes import ARITHMETIC, canonical
from trueup.errors import CannotRun
from trueup.hardware import HARDWARE
from trueup.results import SINGLE_RANK
from trueup.running.toml_files import checked, names, read_toml

DTYPES = (*ARITHMETIC, "fp8")
MOST_CELLS = 10_000
MOST_SHARDS = 256  # GitHub runs no more jobs of one matrix


@dataclass(frozen=True)
class Cell:
    hardware: str
    target: str  # a backend's name, or a label for a user's kernel
    dtype: str
    layout: str = SINGLE_RANK
    emulated: bool = field(default=False, compare=False)  # whether a CPU stands in when the hardware is absent

    def is_emulated_on(self, device: str) -> bool:
        return device.partition(":")[0] != self.hardware

    def matches(self, prefix: str) -> bool:
        return f"{self.hardware}-{self.target}-{self.dtype}-{self.layout}-".lower().startswith(f"{prefix}-".lower())


@dataclass(frozen=True)
class Machine:
    runner: tuple[str, ...]  # labels of its CI runner
    require: tuple[str, ...]  # prefixes of cell ids
    shards: int  # how many such runners share its jobs


@dataclass(frozen=True)
class Matrix:
    cells: tuple[Cell, ...]
    machines: dict[str, Machine]

    def required(self, machines: Iterable[str]) -> frozenset[Cell]:
        prefixes: list[str] = []
        for name in machines:
            if (machine := self.machines.get(name.strip().lower())) is None:
                raise CannotRun(f"cannot require {name!r}: the matrix has the machines {', '.join(self.machines)}")
            prefixes += machine.require
        return frozenset(cell for cell in self.cells if any(map(cell.matches, prefixes)))


def read_matrix(path: Path) -> Matrix:
    document = checked(read_toml(path), str(path), {"cells": list}, machines={})
    tables = (_cells(table, f"{path}: cells {number}") for number, table in enumerate(document["cells"], 1))
    if len(cells := list(islice(chain.from_iterable(tables), MOST_CELLS + 1))) > MOST_CELLS:
        raise CannotRun(f"{path} has more than the limit of {MOST_CELLS:,} cells")
    cells += _registered_cells({cell.target for cell in cells})
    machines = {}
    for name, table in document["machines"].items():
        where = f"{path}: machines.{name}"
        entry = checked(table, where, {"require": list}, runner=[], shards=1)
        if not 1 <= entry["shards"] <= MOST_SHARDS:
            raise CannotRun(f"{where}: shards must be at least 1, and at most {MOST_SHARDS}")
        machine = Machine(tuple(names(entry["runner"], where)), tuple(names(entry["require"], where)), entry["shards"])
        if unknown := [prefix for prefix in machine.require if not any(cell.matches(prefix) for cell in cells)]:
            raise CannotRun(f"{where} requires {unknown[0]!r}, which begins no cell's hardware-backend-dtype-layout")
        machines[name.strip().lower()] = machine
    return Matrix(tuple(dict.fromkeys(cells)), machines)


def check_layouts(matrix: Matrix, path: Path) -> None:
    """Not part of `read_matrix`, since the engine imports torch."""
    for layout in dict.fromkeys(cell.layout for cell in matrix.cells if cell.layout != SINGLE_RANK):
        from trueup_engine.errors import BadOption
        from trueup_engine.layout import Layout

        try:
            Layout.parse(layout)
        except BadOption as error:
            raise CannotRun(f"{path}: {error}") from None


def _cells(table: Any, where: str) -> Iterator[Cell]:
    required: dict[str, type] = {"hardware": str, "backends": list, "dtypes": list}
    entry = checked(table, where, required, layouts=[SINGLE_RANK], emulated=False)
    if (hardware := entry["hardware"].strip().lower()) not in HARDWARE:
        raise CannotRun(f"{where}: unknown hardware {entry['hardware']!r}; choose from {', '.join(HARDWARE)}")
    backends, spellings, layouts = (names(entry[key], where) for key in ("backends", "dtypes", "layouts"))
    try:
        dtypes = [name if name in DTYPES else "fp8" for name in map(canonical, spellings)]
    except CannotRun as error:
        raise CannotRun(f"{where}: {error}") from None
    for backend, dtype, layout in product(backends, dtypes, layouts):
        target = backend if ":" in backend else backend.lower()
        settings = "=".join(map(str.strip, layout.lower().split("="))).replace(",", " ").split()
        yield Cell(hardware, target, dtype, ",".join(settings), entry["emulated"])


def _registered_cells(listed: set[str]) -> list[Cell]:
    """Another package's backend gets a row on all hardware, unless the matrix lists it."""
    backends = sorted({entry.name for entry in entry_points(group="trueup.backends")} - listed)
    return [Cell(*cell) for cell in product(HARDWARE, backends, DTYPES)]
