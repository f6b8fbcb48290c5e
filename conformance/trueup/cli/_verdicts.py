"""The end of a command that gives one verdict."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import typer

from trueup.cli._options import check_failures_folder
from trueup.results import Result, exit_status


def conclude(judge: Callable[..., Result], profile: str, seed: int, json: Path | None, out: Path) -> NoReturn:
    """`judge` takes `on_stage`, and calls it with what it is doing."""
    from rich.console import Console
    from rich.text import Text

    from trueup.environment import describe_environment
    from trueup.result_files import write_results
    from trueup.terminal import print_result

    environment = describe_environment(seed, profile, None) if json else None
    if json:  # an unwritable path fails before the work, and no stale verdict survives
        write_results(json, [], environment, complete=False)
    check_failures_folder(out)
    with Console(stderr=True).status(Text("starting")) as status:
        result = judge(on_stage=lambda activity: status.update(Text(activity)))
    try:  # neither a closed pipe nor a full disk may cost both
        if json:
            write_results(json, [result], environment)
    finally:
        print_result(Console(stderr=result.verdict == "error", highlight=False), result)
    raise typer.Exit(exit_status([result]))
