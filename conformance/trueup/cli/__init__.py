"""The `trueup` command. Each public module here holds one subcommand, named `command`, and imports its work lazily."""

import os
import pkgutil
from importlib import import_module
from typing import Annotated

import typer

from trueup.cli._options import expanding_home
from trueup.leftovers import lasting_folder
from trueup.stopping import as_command


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"trueup {version('trueup')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Does this LLM inference code compute the right numbers, and if not, where does it go wrong?\n\n"
        "Exit status: 0 conforms, 1 does not, 2 could not run.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for module in pkgutil.iter_modules(__path__):
        if module.name.startswith("_"):
            continue
        command = import_module(f"{__name__}.{module.name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=module.name)
        else:
            app.command(module.name)(expanding_home(command))
    return app


def main() -> None:
    with as_command():
        for variable in ("HYPOTHESIS_STORAGE_DIRECTORY", "PYTEST_DEBUG_TEMPROOT"):  # both would leave their files
            os.environ.setdefault(variable, lasting_folder())
        build_app()(prog_name="trueup")
