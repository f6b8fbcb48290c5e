"""How commands show their verdicts, and write them to `--json`."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import typer

from trueup.cli._options import check_failures_folder
from trueup.results import Result, exit_status


class Verdicts:
    """It empties the file at once, so that an unwritable path fails before the work, and no stale verdict survives."""

    def __init__(self, json: Path | None, profile: str, seed: int) -> None:
        from trueup.environment import describe_environment

        self.results: list[Result] = []
        self._json, self._environment = json, describe_environment(seed, profile, None) if json else None
        self.save(complete=False)

    def add(self, result: Result, *, complete: bool, shown: Result | None = None) -> None:
        from rich.console import Console

        from trueup.terminal import print_result

        self.results.append(result)
        try:  # neither a closed pipe nor a full disk may cost both
            self.save(complete=complete)
        finally:
            print_result(Console(stderr=result.verdict == "error", highlight=False), shown or result)

    def save(self, *, complete: bool) -> None:
        from trueup.result_files import write_results

        if self._json:
            write_results(self._json, self.results, self._environment, complete)


def conclude(judge: Callable[..., Result], profile: str, seed: int, json: Path | None, out: Path) -> NoReturn:
    """For one verdict. `judge` takes `on_stage`, and calls it with what it is doing."""
    from rich.console import Console
    from rich.text import Text

    verdicts = Verdicts(json, profile, seed)
    check_failures_folder(out)
    with Console(stderr=True).status(Text("starting")) as status:
        result = judge(on_stage=lambda activity: status.update(Text(activity)))
    verdicts.add(result, complete=True)
    raise typer.Exit(exit_status([result]))
