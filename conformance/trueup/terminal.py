"""One result, for a person at a terminal. Users' words go through `Text`, never through markup."""

import textwrap

from rich.console import Console
from rich.text import Text

from trueup.results import Result
from trueup.words import counted, one_line, printable


def print_result(console: Console, result: Result) -> None:
    def indented(text: str, style: str = "", *, prose: bool = True) -> None:
        """Commands, tracebacks and logs keep their lines whole."""
        text = printable(text)
        if prose and console.is_terminal:
            text = textwrap.fill(text, min(console.width, 120) - 2, break_on_hyphens=False)
        console.print(Text(textwrap.indent(text, "  "), style), soft_wrap=True)

    colour = {"pass": "green", "unsupported": "yellow"}.get(result.verdict, "red")
    headline = Text.assemble((result.verdict.upper(), f"bold {colour}"), " ", one_line(result.target))
    console.print(headline, soft_wrap=True)
    if result.reason:
        indented(result.reason, prose=False)
    if result.cases:
        indented(_coverage(result))
    for reason, count in result.declined().most_common(5):
        indented(f"declined {count:,}: {reason}", "yellow")
    for note in result.notes:
        indented(f"note: {note}", "yellow")
    for finding in result.findings:
        console.print()
        indented(finding.summary, "bold")
        if finding.detail:
            indented("\n".join(finding.detail.strip().splitlines()[-12:]), "dim", prose=False)
        for label, text in (("replay", finding.replay), ("script", finding.reproducer)):
            if text:
                indented(f"{label}: {text}", prose=False)


def _coverage(result: Result) -> str:
    judged = [record for record in result.records if record.verdict in ("pass", "fail")]
    failed = sum(record.verdict == "fail" for record in judged)
    place = f"emulated on {result.hardware}" if result.ran == "emulated" else f"on {result.hardware}"
    cases = counted(len(judged), "case")
    if result.suite == "dump":
        cases, place = counted(len(judged), "tensor"), "from the dump"
    parts = [f"{cases} in {result.dtype.replace(',', ', ')} {place}, {result.seconds:.1f} s"]
    if result.suite == "attention":
        parts.append(f"up to {max(record.size for record in judged):,} keys")
    parts.append(f"{failed:,} failed" if failed else f"at most {result.used:.0%} of the error budget used")
    if result.precision:
        parts.append(f"declared precision: {', '.join(result.precision)}")
    return "; ".join(parts)
