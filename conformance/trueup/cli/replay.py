from pathlib import Path
from typing import Annotated

import typer

from trueup.cli._options import Precision, Timeout


def command(
    case: Annotated[str, typer.Argument(help="A reproducer script, TARGET::CASE_ID, or a case id alone.")],
    target: Annotated[str | None, typer.Option(help="Run it on this target. [default: its own, or torch]")] = None,
    device: Annotated[str | None, typer.Option(help="Run it on this device. [default: its own, or cpu]")] = None,
    precision: Precision = None,
    timeout: Timeout = None,
    in_process: Annotated[bool, typer.Option("--in-process", help="No worker process, for a debugger.")] = False,
) -> None:
    """Rerun one stored failure or case id."""
    from dataclasses import replace

    from trueup.case_ids import parse_case
    from trueup.harness.subject import Subject
    from trueup.precision import parse_precision
    from trueup.replaying import replay
    from trueup.reproducers import Reproducer

    if case.endswith(".py"):
        reproducer = Reproducer.read(Path(case))
    else:
        own_target, _, identifier = case.strip().rpartition("::")
        reproducer = Reproducer(Subject(own_target or "torch", parse_case(identifier).op), identifier)
    subject = reproducer.subject
    if target:
        subject = Subject(target, subject.op, subject.device)
    declared = subject.precision | parse_precision(precision or ())
    subject = replace(subject, device=device or subject.device, precision=declared)
    raise typer.Exit(replay(replace(reproducer, subject=subject), in_process=in_process, timeout=timeout))
