import subprocess
import sys

import typer

from trueup.bundled import bundled

command = typer.Typer(
    help="Time the engine or its attention kernels, beside whichever peers are installed.", no_args_is_help=True
)
# The scripts read their own arguments, --help included.
_script = command.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False
)


def _run(context: typer.Context) -> None:
    script = bundled("engine/benchmarks") / f"{context.info_name}.py"
    raise typer.Exit(subprocess.call([sys.executable, script, *context.args]))


@_script
def attention(context: typer.Context) -> None:
    """Paged attention on a GPU, against SGLang's Triton kernels and FlashAttention-3."""
    _run(context)


@_script
def generation(context: typer.Context) -> None:
    """Output tokens per second on a CPU or a GPU, against transformers."""
    _run(context)
