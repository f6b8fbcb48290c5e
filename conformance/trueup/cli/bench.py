import ast
import runpy
import sys
from pathlib import Path

import typer

from trueup.bundled import bundled

command = typer.Typer(
    help="Time the engine or its kernels, beside whichever peers are installed.", no_args_is_help=True
)


def _offer(script: Path) -> None:
    """The script reads its own arguments, --help included. Importing it here would import torch."""
    summary = (ast.get_docstring(ast.parse(script.read_bytes())) or "").partition("\n")[0]
    settings = {"allow_extra_args": True, "ignore_unknown_options": True}

    @command.command(script.stem.replace("_", "-"), help=summary, context_settings=settings, add_help_option=False)
    def run(context: typer.Context) -> None:
        # In this process, so that a signal to the command reaches it.
        sys.argv[1:], sys.path[:0] = context.args, [str(script.parent)]
        runpy.run_path(str(script), run_name="__main__")


for _script in sorted(bundled("engine/benchmarks").glob("[a-z]*.py")):
    _offer(_script)
