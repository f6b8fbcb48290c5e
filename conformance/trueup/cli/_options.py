"""Options that several commands share."""

import math
from typing import Annotated

import typer


def _seconds(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and 0 < value <= 86_400):
        raise typer.BadParameter("give a number of seconds above 0, and at most 86400")
    return value


Precision = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A rounding that the kernel makes by design: scores16, sinks16, tf32 or fp8."),
]
Timeout = Annotated[
    float | None,
    typer.Option(callback=_seconds, help="Seconds until a call counts as hung. [default: 30 on a CPU, else 300]"),
]
Budget = Annotated[
    float | None,
    typer.Option(callback=_seconds, help="Seconds of search per target. [default: 12, more for a slow kernel]"),
]
Seed = Annotated[int, typer.Option(min=0, help="Chooses the random cases. The edge cases are fixed.")]
