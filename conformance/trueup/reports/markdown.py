"""Markdown for a pull request. Users' words go in code spans, where they can neither format, link nor mention."""

import re
from collections.abc import Iterable, Iterator, Sequence

from trueup.reports.matrix import Matrix, alike, braced, explanation, folded
from trueup.reports.report import Report
from trueup.results import Result
from trueup.words import cell_name, counted, one_line, some

MOST_ENTRIES, MOST_ROWS = 10, 80
LONGEST = 60_000  # GitHub refuses a comment of more than 65,536 characters
LEGEND = (
    "ok: passed on the device. emu: emulated, which is not a pass on that hardware. -: not run."
    " UNMET: required, but not run on the device. Percentages are the largest share of the error budget used."
)


def render(report: Report) -> str:
    text = "\n".join(_lines(report)) + "\n"
    if len(text) > LONGEST:
        return text[:LONGEST].rpartition("\n")[0] + "\n\nCut short: see report.html.\n"
    return text


def _code(text: str, longest: int = 400) -> str:
    text = one_line(text, longest)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{text}{pad}{fence}" if text else ""


def _escaped(sentence: str) -> str:
    """For our own sentences, which may name a device."""
    return re.sub(r"[\\`*_\[\]<>&#~|$]", r"\\\g<0>", one_line(sentence, 1000))


def _lines(report: Report) -> Iterator[str]:
    matrix = report.matrix
    yield f"## trueup: {report.verdict}\n"
    yield f"{_escaped(report.grounds)} Exit status {report.status}."
    yield from _listed("Results are missing", list(map(_escaped, report.gaps)))
    for section in report.changes:
        entries = [f"{_names(subjects)}: {_code(text)}" for subjects, text in folded(section.changes)]
        yield from _listed(section.title, entries)
    yield from _table(matrix)
    yield from _listed("Failures", list(map(_failure, alike(matrix.by_state["fail"]))))
    yield from _listed("Errors", list(map(_failure, alike(matrix.by_state["error"]))))
    yield from _listed("Required, but not run on the device", [_code(cell_name(cell)) for cell in matrix.unmet])
    yield from _listed("Known failures that now pass", list(map(_code, matrix.now_passing)))
    for title, noun, reasons in (
        ("Known failures", "item", matrix.known()),
        ("Not run", "item", matrix.not_run()),
        ("Declined", "case", matrix.declined()),
    ):
        yield from _listed(title, [f"{counted(count, noun)}: {_code(reason)}" for reason, count in reasons])
    yield from _listed("Notes", list(map(_escaped, report.notes)))


def _names(names: Iterable[str]) -> str:
    return some(list(map(_code, braced(names, most=12))), most=5)


def _failure(same: Sequence[Result]) -> str:
    result = same[0]
    replay = next((finding.replay for finding in result.findings), "")
    where = " (emulated)" if result.ran == "emulated" else ""
    command = f"\n\n  {_code(replay, 2000)}" if replay else ""
    return f"{_names(each.id for each in same)}{where}: {_code(explanation(result), 800)}{command}"


def _listed(title: str, entries: Sequence[str]) -> Iterator[str]:
    if entries:
        yield f"\n### {title}\n"
        yield from (f"- {entry}" for entry in entries[:MOST_ENTRIES])
    if len(entries) > MOST_ENTRIES:
        yield f"- and {len(entries) - MOST_ENTRIES:,} more in report.html"


def _table(matrix: Matrix) -> Iterator[str]:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    if not matrix.rows:
        return
    yield "\n### Matrix\n"
    yield line(("hardware", "backend", "layout", *map(_code, matrix.columns)))
    yield line(["---"] * (3 + len(matrix.columns)))
    for row, cells in list(matrix.rows.items())[:MOST_ROWS]:
        labels = (cells[dtype].label if dtype in cells else "" for dtype in matrix.columns)
        yield line((*map(_code, row), *(f"**{label}**" if label[:1].isupper() else label for label in labels)))
    if len(matrix.rows) > MOST_ROWS:
        yield f"\n{counted(len(matrix.rows) - MOST_ROWS, 'more row')} in report.html."
    yield f"\n{LEGEND}"
