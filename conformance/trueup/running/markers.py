"""The names by which `-m` selects jobs."""

import pkgutil
import re
from collections.abc import Iterator
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

from trueup import suites
from trueup.bundled import bundled
from trueup.dtypes import TORCH_NAMES
from trueup.errors import CannotRun
from trueup.ops import operation_names
from trueup.running.jobs import Job, Settings
from trueup.running.matrix import read_matrix


def marker_names(job: Job) -> list[str]:
    cell = job.cell
    labels = cell.hardware, cell.target, cell.dtype, job.suite, TORCH_NAMES.get(cell.dtype, "float8")
    return [re.sub(r"\W", "_", label).lstrip("_") for label in labels]


def require_markers(expression: str, matrix: Path | None) -> None:
    """For pytest, an unknown name just selects nothing, which goes unseen beside an `or` or after a `not`."""
    words = [word for word in re.findall(r"[^\s()]+", expression) if word not in ("and", "or", "not")]
    known: set[str] = set()
    jobs = _sample_jobs(matrix)
    while not known.issuperset(words):
        if (job := next(jobs, None)) is None:
            unknown, names = next(word for word in words if word not in known), sorted(filter(None, known))
            close = get_close_matches(unknown.lower(), names, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the markers are {', '.join(names)}"
            raise CannotRun(f"-m names {unknown!r}, which is no marker; {advice}")
        known.update(marker_names(job))


def _sample_jobs(matrix: Path | None) -> Iterator[Job]:
    """Between them they have every marker, the cheapest first. Those of the built-in matrix count in any other."""
    cells = [cell for file in (bundled("ci") / "matrix.toml", matrix) if file for cell in read_matrix(file).cells]
    yield from (Job(cell, "", "") for cell in cells)
    yield from (Job(cells[0], op, "") for op in operation_names())
    for module in pkgutil.iter_modules(suites.__path__):
        if module.name.startswith("test_"):
            yield from import_module(f"{suites.__name__}.{module.name}").jobs(cells, Settings("quick", 0, Path()))
