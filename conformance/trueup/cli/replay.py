from typing import Annotated

import typer

from trueup.cli._options import Precision, Timeout
from trueup.files import at_home


def command(
    case: Annotated[str, typer.Argument(help="A reproducer script, TARGET::CASE_ID, or a case id alone.")],
    target: Annotated[str | None, typer.Option(help="Run it on this target. [default: its own, or torch]")] = None,
    device: Annotated[str | None, typer.Option(help="Run it on this device. [default: its own, or cpu]")] = None,
    precision: Precision = None,
    timeout: Timeout = None,
    in_process: Annotated[bool, typer.Option("--in-process", help="No worker process, for a debugger.")] = False,
) -> None:
    """Rerun one stored failure or case id."""
    from trueup.errors import CannotRun
    from trueup.reproducers import VERSION, read_reproducer, replay

    if case.lower().endswith(".py"):
        failure = read_reproducer(at_home(case))
    else:
        own_target, _, identifier = case.strip().rpartition("::")
        failure = {"version": VERSION, "kind": "kernel", "target": own_target or "torch", "case": identifier}
    given = {"target": target, "device": device, "precision": precision, "timeout": timeout}
    changes = {name: value for name, value in given.items() if value}
    if changes and failure.get("kind") != "kernel":
        raise CannotRun(f"--{min(changes)} applies only to a kernel's case; edit the script instead")
    if target:
        failure |= {"directory": ".", "precision": []}
    raise typer.Exit(replay(failure | changes, in_process=in_process))
