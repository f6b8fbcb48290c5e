"""One self-contained HTML page, with no script."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from trueup import words
from trueup.reports import charts
from trueup.reports.matrix import braced, explanation, folded, state
from trueup.reports.report import Report, run_name

# results.json and junit.xml hold everything. The page stops at these, to open at once however much failed.
LIMITS = (("open", 6), ("failures", 200), ("entries", 200), ("rows", 300), ("items", 3000), ("charts", 24))


def render(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"share": words.share, "counted": words.counted, "cell_name": words.cell_name}
    templates.filters |= {"state": state, "explanation": explanation, "run_name": run_name, "thousands": "{:,}".format}
    templates.globals |= {
        "charts": charts,
        "braced": braced,
        "folded": folded,
        "some": words.some,
        "most": dict(LIMITS),
    }
    failures = report.failures
    first = {same[0].cell: index for index, same in reversed(list(enumerate(failures[: dict(LIMITS)["failures"]])))}
    page = templates.get_template("page.html")
    return page.render(report=report, matrix=report.matrix, failures=failures, first_failure=first)


def _printable(value: Any) -> Any:
    return words.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
