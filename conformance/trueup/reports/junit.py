"""JUnit XML: one test case per item, and one for whatever else keeps the exit status from being 0."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from trueup.reports.matrix import explanation, grouped, state
from trueup.reports.report import Report
from trueup.results import Result
from trueup.words import cell_name, one_line, printable


def render(report: Report) -> bytes:
    cases = [*map(_item, report.matrix.results), *_gates(report)]
    root = Element("testsuites", _totals(cases), name="trueup")
    for name, same in grouped(cases, lambda case: case.attrib["classname"]).items():
        SubElement(root, "testsuite", _totals(same), name=name).extend(same)
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _totals(cases: list[Element]) -> dict[str, str]:
    kinds = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    counts = {name: str(sum(case.find(tag) is not None for case in cases)) for name, tag in kinds.items()}
    return {"tests": str(len(cases)), **counts, "time": f"{sum(float(case.attrib['time']) for case in cases):.3f}"}


def _case(suite: str, name: str, tag: str = "", message: str = "", body: str = "", seconds: float = 0.0) -> Element:
    case = Element("testcase", classname=one_line(f"trueup.{suite}"), name=one_line(name), time=f"{seconds:.3f}")
    if tag:
        SubElement(case, tag, message=one_line(message)).text = printable(body or message, 20_000)
    return case


def _item(result: Result) -> Element:
    tag, message = {
        "pass": ("", ""),
        "fail": ("failure", explanation(result)),
        "error": ("error", explanation(result)),
        "known": ("skipped", f"known failure: {result.known}"),
        "emulated": ("skipped", f"passed in emulation, which is not a pass on {result.hardware}"),
        "not run": ("skipped", f"not run: {explanation(result)}"),
    }[state(result)]
    body = "\n\n".join(
        "\n".join(filter(None, (finding.summary, finding.detail, finding.replay))) for finding in result.findings
    )
    return _case(result.suite, result.id, tag, message, body, result.seconds)


def _gates(report: Report) -> Iterator[Element]:
    for cell in report.matrix.unmet:
        yield _case("required", cell_name(cell), "error", "required, but not run on the device")
    for gap in report.gaps:
        yield _case("run", gap, "error", gap)
    for section in report.changes:
        for change in section.changes if section.gates else ():
            yield _case("baseline", f"{section.title}: {change.subject}", "failure", change.text)
