"""Runs as a page, as Markdown and as JUnit XML. Nothing here imports torch."""

from pathlib import Path

from trueup.files import write_atomically
from trueup.reports.report import Report
from trueup.result_files import HTML, JUNIT, MARKDOWN, Run


def write_reports(runs: list[Run], folder: Path | str, baseline: list[Run] | None = None) -> int:
    """Returns the exit status. A lone shard is judged by itself, since the others run elsewhere."""
    report = Report(runs, baseline, all_shards=len(runs) > 1)
    write_report(report, Path(folder))
    return report.status


def write_report(report: Report, folder: Path) -> None:
    from trueup.reports import junit, markdown, page

    for name, module in ((HTML, page), (JUNIT, junit), (MARKDOWN, markdown)):
        write_atomically(folder / name, module.render(report))
