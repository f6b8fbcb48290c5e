import gc
from pathlib import Path
from typing import Annotated

import typer

from trueup.errors import CannotRun


def command(
    runs: Annotated[list[Path], typer.Argument(help="Folders from --out, or files from --json.")],
    baseline: Annotated[
        list[Path] | None, typer.Option(help="An earlier run or merged report to compare with; repeatable.")
    ] = None,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the report.")] = Path("trueup-merged"),
    strict: Annotated[bool, typer.Option("--strict", help="Also exit with 1 for a grown error or a slowdown.")] = False,
) -> None:
    """Merge runs into one matrix, and find what got worse since a baseline."""
    from rich.console import Console
    from rich.text import Text

    from trueup.files import require_writable
    from trueup.reports import write_report
    from trueup.reports.report import Report
    from trueup.reports.terminal import print_report
    from trueup.result_files import HTML, RESULTS, Run, holds_merged_runs, read_runs, results_file, write_merged

    def read(paths: list[Path]) -> list[Run]:
        files = {results_file(path).resolve(): path for path in paths}  # a run named twice counts once
        return [run for path in files.values() for run in read_runs(path)]

    if strict and not baseline:
        raise CannotRun("--strict judges changes, so it needs a --baseline")
    require_writable(out)
    gc.disable()  # records hold no cycles, and looking for them takes a third of the time
    try:
        report, merged = Report(read(runs), read(baseline) if baseline else None, strict=strict), out / RESULTS
    finally:
        gc.enable()
    if merged.exists():
        if any(merged.samefile(results_file(path)) for path in (*runs, *(baseline or ()))):
            raise CannotRun(f"{merged} is an input, and would be overwritten; choose another folder with --out")
        if not holds_merged_runs(merged):
            raise CannotRun(f"{merged} is not an earlier report's, and would be lost; choose another folder with --out")
    write_merged(merged, report.runs)
    write_report(report, out)
    console = Console(highlight=False)
    print_report(console, report)
    console.print(Text(f"Report: {out / HTML}"), soft_wrap=True)
    raise typer.Exit(report.status)
