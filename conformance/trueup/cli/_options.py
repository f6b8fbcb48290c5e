"""Options that several commands share."""

import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from trueup.files import at_home, require_writable

FAILURES = Path("trueup-failures")


def expanding_home(command: Callable[..., None]) -> Callable[..., None]:
    """A shell leaves the ~ in --out=~/results, and in quotes. Taken literally, it would make a folder of that name."""

    def expanded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(expanded, value))
        return at_home(value) if isinstance(value, Path) else value

    @functools.wraps(command)
    def with_paths(**arguments: Any) -> None:
        command(**{name: expanded(value) for name, value in arguments.items()})

    return with_paths


def check_failures_folder(folder: Path) -> None:
    """A verdict needs no reproducer, so a read-only working folder gets only a warning."""
    try:
        require_writable(folder)
    except OSError as error:
        if folder != FAILURES:
            raise
        print(f"trueup: {error}. A failure will get no script; --out chooses another folder", file=sys.stderr)


def _seconds(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and 0 < value <= 86_400):
        raise typer.BadParameter("give a number of seconds above 0, and at most 86400")
    return value


Precision = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A rounding that the kernel makes by design: scores16, sinks16, tf32 or fp8."),
]
ModelPrecision = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="A rounding made by design: scores16, sinks16, tf32 or fp8, and in another engine w8a8-fp8 or w8a8-int8.",
    ),
]
Timeout = Annotated[
    float | None,
    typer.Option(callback=_seconds, help="Seconds until a call counts as hung. [default: 30 on a CPU, else 300]"),
]
Budget = Annotated[
    float | None,
    typer.Option(callback=_seconds, help="Seconds of search per target. [default: 12, more for a slow kernel]"),
]
Json = Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the results here.")]
Reproducers = Annotated[Path, typer.Option(file_okay=False, help="The folder for reproducers.")]
Seed = Annotated[int, typer.Option(min=0, help="Chooses the random cases. The edge cases are fixed.")]
