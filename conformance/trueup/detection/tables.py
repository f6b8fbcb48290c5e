"""A measurement as text. The tables are Markdown or plain, from the same rows."""

import shlex
from collections.abc import Iterator, Sequence

from trueup.detection.scores import COMPARED, OURS, RULES, Alarms, Catch, Measurement

Rows = list[list[str]]
NOT_APPLIED = "-"


def report(measurement: Measurement, markdown: bool) -> str:
    """In Markdown, each fault's own row is left out, so that the text can be quoted."""
    if not measurement.complete:  # the peers' rules come last, so a table would wrong them
        caught = sum(each.verdict == "caught" for each in measurement.catches)
        so_far = f"Interrupted: {caught} of the first {len(measurement.catches)} faults were caught."
        return "\n\n".join([so_far, *_failures(measurement)])
    tables = [] if markdown else [_table(_fault_rows(measurement.catches), markdown, left=(0, 1, 2, 5))]
    tables.append(_table(_summary_rows(measurement), markdown))
    if measurement.alarms:
        tables.append(_table(_alarm_rows(measurement), markdown))
    return "\n\n".join([*tables, *_remarks(measurement), *_failures(measurement)])


def _fault_rows(catches: Sequence[Catch]) -> Rows:
    rows = [["Fault", "Verdict", "By", "Cases", "Seconds", "Also caught by"]]
    for each in catches:
        rules = ", ".join(rule for rule in RULES if rule in each.rules) or "none"
        rows.append(
            [
                f"{each.fault.op}:{each.fault.name}",
                each.verdict,
                "/".join(filter(None, (each.suite, each.group))),
                str(each.cases),
                f"{each.seconds:.1f}",
                rules if each.fault.op == COMPARED else NOT_APPLIED,
            ]
        )
    return rows


def _summary_rows(measurement: Measurement) -> Rows:
    def row(label: str, catches: Sequence[Catch]) -> list[str]:
        compared = [each for each in catches if each.fault.op == COMPARED]
        theirs = [len(compared), *(sum(rule in each.rules for each in compared) for rule in RULES)]
        ours = [len(catches), sum(each.verdict == "caught" for each in catches)]
        return [label, *map(str, ours), *(str(count) if compared else NOT_APPLIED for count in theirs)]

    header = ["Kind of fault", "Planted", OURS, "In attention", *RULES]
    return [header, *(row(*each) for each in measurement.by_kind().items()), row("All", measurement.catches)]


def _alarm_rows(measurement: Measurement) -> Rows:
    def cell(alarms: Alarms, judge: str) -> str:
        return f"{alarms.raised[judge]:,} of {alarms.cases[judge]:,}" if alarms.cases[judge] else NOT_APPLIED

    rows = [["False alarms", OURS, "Most budget used", *RULES]]
    for op, alarms in measurement.alarms.items():
        rows.append([op, cell(alarms, OURS), f"{alarms.used:.0%}", *(cell(alarms, rule) for rule in RULES)])
    return rows


def _remarks(measurement: Measurement) -> Iterator[str]:
    if any(each.fault.op == COMPARED for each in measurement.catches):
        yield (
            "The peers' rules are for attention, so their columns count out of \"In attention\". They get trueup's"
            " shapes, options, junk, strides and call history, with Gaussian q, k and v. This scores rules, not those"
            " projects' suites, and trueup's inputs were designed with these faults in view."
        )
    if measurement.kinds_without_a_fault:
        yield f"Kinds with no planted fault yet: {'; '.join(measurement.kinds_without_a_fault)}."


def _failures(measurement: Measurement) -> Iterator[str]:
    for each in measurement.catches:
        if each.verdict != "caught":
            yield f"{each.verdict.upper()}: {each.fault.name}. {each.fault.description} {each.message}".strip()
    for alarms in measurement.alarms.values():
        yield from (f"FALSE ALARM: trueup replay {shlex.quote(example)}" for example in alarms.examples)


def _table(rows: Rows, markdown: bool, left: Sequence[int] = (0,)) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if markdown:
        rule = ["---" if index in left else "--:" for index in range(len(widths))]
        return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))
    aligned = (
        [f"{cell:{'<' if index in left else '>'}{widths[index]}}" for index, cell in enumerate(row)] for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in aligned)
