"""One result, for a person at a terminal. Users' words go through `Text`, never through markup."""

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from trueup.results import Result

VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "unsupported": "bold yellow", "error": "bold red"}


def print_result(console: Console, result: Result) -> None:
    def indented(text: str, style: str = "") -> None:
        console.print(Padding(Text(text, style), (0, 0, 0, 2), expand=False))

    console.print(Text.assemble((result.verdict.upper(), VERDICT_STYLES[result.verdict]), " ", result.target))
    if result.reason:
        console.print(Text(f"  {result.reason}"), soft_wrap=True)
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
            indented("\n".join(finding.detail.strip().splitlines()[-12:]), "dim")
        for label, text in (("replay", finding.replay), ("script", finding.reproducer)):
            if text:
                console.print(Text(f"  {label}: {text}"), soft_wrap=True)


def _coverage(result: Result) -> str:
    judged = [record for record in result.records if record.verdict in ("pass", "fail")]
    failed = sum(record.verdict == "fail" for record in judged)
    place = f"emulated on {result.hardware}" if result.ran == "emulated" else f"on {result.hardware}"
    cases = f"{len(judged):,} case{'s' * (len(judged) > 1)}"
    parts = [f"{cases} in {result.dtype.replace(',', ', ')} {place}, {result.seconds:.1f} s"]
    if result.suite == "attention":
        parts.append(f"up to {max(record.size for record in judged):,} keys")
    parts.append(f"{failed:,} failed" if failed else f"at most {result.used:.0%} of the error budget used")
    if result.precision:
        parts.append(f"declared precision: {', '.join(result.precision)}")
    return "; ".join(parts)
