from typing import Annotated

import typer


def command(
    device: Annotated[
        str | None, typer.Option(help="npu, npu:N, or cpu for the stand-in. [default: an NPU if there is one]")
    ] = None,
) -> None:
    """Ask an Ascend NPU about the points on which its vendor's documents conflict."""
    from trueup.bring_up import probe
    from trueup.errors import CannotRun
    from trueup.hardware import device_count
    from trueup.results import Result, exit_status

    device = (device or ("npu" if device_count("npu") else "cpu")).strip().lower()
    if device.partition(":")[0] not in ("npu", "cpu"):
        raise CannotRun(f"the probes run on npu or, emulated, on cpu; not on {device}")
    result = Result("ascend")
    probe(result, device)
    result.conclude()
    print(*result.notes, *(f"FAIL {finding.summary}" for finding in result.findings), sep="\n")
    raise typer.Exit(exit_status([result]))
