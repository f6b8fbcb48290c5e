"""The matrix and the closing summary, for a terminal of 80 columns."""

from collections.abc import Iterable, Sequence
from types import MappingProxyType

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from trueup.reports.matrix import Matrix, braced, folded, headline
from trueup.reports.report import Report
from trueup.results import Result
from trueup.words import cell_name, counted, one_line, some

MOST_LINES = 8  # under one heading
STYLES = MappingProxyType(
    {"fail": "bold red", "error": "bold red", "unmet": "bold red", "known": "yellow"}
    | {"pass": "green", "emulated": "cyan", "not run": "dim"}
)
LEGEND = "ok: passed on the device; emu: emulated; -: not run; %: most error budget used"


def print_summary(console: Console, results: Sequence[Result]) -> None:
    _print_matrix(console, Matrix(results))


def print_report(console: Console, report: Report) -> None:
    _print_matrix(console, report.matrix)
    for section in report.changes:
        style = "bold red" if section.gates else "bold yellow"
        _listed(
            console, f"{section.title} since the baseline: {len(section.changes):,}", style, _lines(section.changes)
        )
    _listed(console, "Results are missing", "bold red", report.gaps)
    _listed(console, "Notes", "bold", report.notes)
    style = "bold red" if report.status else "bold green"
    console.print(Text.assemble("\n", (f"{report.verdict}: ", style), one_line(report.grounds)))


def _print_matrix(console: Console, matrix: Matrix) -> None:
    if matrix.rows:
        console.print(_table(matrix))
        console.print(Text(LEGEND + "\n", "dim"))
    for title, ran, remark in (
        ("On device", matrix.device, ""),
        ("Emulated", matrix.emulated, "; not a pass on hardware"),
    ):
        tally = f"{ran.passed:,} of {counted(ran.items, 'item')} passed, {counted(ran.cases, 'case')}"
        text = f"{tally} ({one_line(', '.join(ran.hardware))}){remark}" if ran.items else "nothing"
        console.print(Text.assemble((f"{title}: ", "bold"), text))
    if not matrix.not_run():
        console.print(Text.assemble(("Not run: ", "bold"), "nothing"))
    for title, noun, reasons in (
        ("Not run", "item", matrix.not_run()),
        ("Declined", "case", matrix.declined()),
        ("Known failures", "item", matrix.known()),
    ):
        total = counted(sum(count for _, count in reasons), noun)
        _listed(console, f"{title}: {total}", "bold", [f"{count:,}: {reason}" for reason, count in reasons])
    _listed(console, "Known failures that now pass (remove them from the list)", "bold yellow", matrix.now_passing)
    _listed(console, "Required, but not run on the device", "bold red", list(map(cell_name, matrix.unmet)))
    for title, name in (("Errors", "error"), ("Failed", "fail")):
        entries = [(result.id, headline(result)) for result in matrix.by_state[name]]
        _listed(console, f"{title}: {counted(len(entries), 'item')}", "bold red", _lines(entries))


def _lines(entries: Iterable[tuple[str, str]]) -> list[str]:
    return [f"{some(braced(subjects, most=6))}: {text}" for subjects, text in folded(entries)]


def _table(matrix: Matrix) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    for heading in ("hardware", "backend", "layout"):
        table.add_column(heading, overflow="fold")
    for dtype in matrix.columns:
        table.add_column(Text(one_line(dtype, 20)), no_wrap=True)
    for row, cells in matrix.rows.items():
        labels = (
            Text(cell.label, STYLES[cell.state]) if (cell := cells.get(dtype)) else Text() for dtype in matrix.columns
        )
        table.add_row(*(Text(one_line(name, 120)) for name in row), *labels)
    return table


def _listed(console: Console, heading: str, style: str, lines: Sequence[str]) -> None:
    if not lines:
        return
    console.print(Text(heading, style))
    more = [f"and {len(lines) - MOST_LINES:,} more"] if len(lines) > MOST_LINES else []
    for line in (*lines[:MOST_LINES], *more):
        console.print(Padding(Text(one_line(line, 600)), (0, 0, 0, 2), expand=False))
