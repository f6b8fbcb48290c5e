from typing import Annotated

import typer


def command(
    device: Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1 or npu. [default: the engine's]")] = None,
) -> None:
    """List the backends: what each supports on this machine, or why it is missing."""
    from trueup.backend_survey import survey

    print("\n".join(survey(device)))
