from pathlib import Path
from typing import Annotated

import typer

from trueup.bundled import bundled
from trueup.cli._options import Json, expanding_home

MOST_SHOWN = 5  # findings of one target
Folder = Annotated[Path | None, typer.Option(file_okay=False, help="The goldens. [default: those that trueup ships]")]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="An operation or a model; repeatable.")]

command = typer.Typer(help="Stored inputs, answers and budgets.", no_args_is_help=True, rich_markup_mode=None)


@command.command()
@expanding_home
def check(
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1 or npu. On a CPU, Triton is interpreted.")] = "cpu",
    backend: Annotated[
        list[str] | None,
        typer.Option(help="A backend, reference, or FILE.py:FUNC; repeatable. [default: reference and every backend]"),
    ] = None,
    only: Only = None,
    folder: Folder = None,
    timeout: Annotated[int, typer.Option(min=1, max=86_400, help="Seconds for one operation or model.")] = 900,
    json: Json = None,
) -> None:
    """Hold the reference and every backend that runs here to the stored answers."""
    from dataclasses import replace

    from rich.console import Console
    from rich.text import Text

    from trueup.cli._verdicts import Verdicts
    from trueup.goldens.checking import check_goldens, check_status

    verdicts = Verdicts(json, "golden", 0)
    status = Console(stderr=True).status("loading")
    checked = check_goldens(
        folder or bundled("golden"),
        device,
        backend or (),
        only or (),
        timeout,
        lambda request: status.update(Text(f"{request.target}: {request.name}")),
    )
    while True:
        with status:
            if (result := next(checked, None)) is None:
                break
        more = [f"showing {MOST_SHOWN} of {len(result.findings)} failures"] * (len(result.findings) > MOST_SHOWN)
        verdicts.add(result, complete=False, shown=replace(result, findings=result.findings[:MOST_SHOWN], notes=more))
    verdicts.save(complete=True)
    raise typer.Exit(check_status(verdicts.results, named=bool(backend)))


@command.command()
@expanding_home
def update(
    only: Only = None,
    folder: Folder = None,
    yes: Annotated[bool, typer.Option("--yes", help="Write without asking.")] = False,
) -> None:
    """Make the goldens afresh, show what changed and why, and write them if you agree."""
    from collections import Counter

    from trueup.errors import CannotRun
    from trueup.files import require_writable
    from trueup.goldens.updating import plan_update

    require_writable(folder or bundled("golden"))
    planned = plan_update(folder or bundled("golden"), only or ())
    if not planned.changes:
        typer.echo("The goldens are up to date.")
        return
    for change in planned.changes:
        typer.echo(f"{change.what:<8} {change.case}\n         {change.why}")
    counts = Counter(change.what for change in planned.changes)
    typer.echo("Changes: " + ", ".join(f"{count} {what}" for what, count in counts.items()))
    try:
        if not yes:
            typer.confirm(f"Write them to {planned.old.folder}?", abort=True)
    except typer.Abort:
        raise CannotRun("nothing was written; --yes writes without asking") from None
    planned.write()
    typer.echo(f"Wrote {planned.old.folder}.")
