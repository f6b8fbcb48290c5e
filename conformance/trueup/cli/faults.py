import os
from pathlib import Path
from typing import Annotated

import typer

MOST_JOBS = 16  # by default; each holds up to about 1 GB


def command(
    op: Annotated[list[str] | None, typer.Option(help="An operation, or engine; repeatable. [default: all]")] = None,
    match: Annotated[
        str, typer.Option(metavar="TEXT", help="Only faults with this in their name, kind or description.")
    ] = "",
    honest_cases: Annotated[
        int,
        typer.Option(min=0, max=10**8, metavar="N", help="Random cases for each operation's honest implementations."),
    ] = 200,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=256, help="Processes. [default: the cores, at most 16]")
    ] = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write every detail here.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print only the summary, as Markdown.")] = False,
) -> None:
    """Measure the detection rate on planted faults, and false alarms."""
    from json import dumps

    from rich.console import Console

    from trueup.detection.measuring import measure
    from trueup.detection.tables import report
    from trueup.files import write_atomically

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the processes already fill the cores
    if json:
        write_atomically(json, "{}\n")  # an unwritable path fails before the work, and no stale figure survives
    console, stages = Console(stderr=True), set[str]()
    with console.status("loading") as status:

        def progress(stage: str, done: int, total: int | None) -> None:
            status.update(f"{stage}: {done:,}" + (f" of {total:,}" if total else ""))
            if not console.is_terminal and stage not in stages:
                stages.add(stage)
                console.print(f"{stage} ...")

        measurement = measure(op or (), match, honest_cases, jobs or min(os.cpu_count() or 1, MOST_JOBS), progress)
    try:
        if json:
            write_atomically(json, dumps(measurement, default=vars, indent=1) + "\n")
    finally:
        typer.echo(report(measurement, markdown))
    raise typer.Exit(measurement.status)
