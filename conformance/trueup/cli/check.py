from pathlib import Path
from typing import Annotated

import typer

from trueup.cli._options import FAILURES, Budget, Precision, Seed, Timeout, check_failures_folder


def command(
    targets: Annotated[list[str], typer.Argument(help="FILE.py:FUNC, module:FUNC or a backend's name.")],
    op: Annotated[str, typer.Option(help="The operation whose contract the targets have.")] = "attention",
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1 or npu. On a CPU, Triton is interpreted.")] = "cpu",
    dtype: Annotated[
        list[str] | None, typer.Option(help="fp32, fp16, bf16, fp8, e4m3 or e5m2; repeatable. [default: all]")
    ] = None,
    budget: Budget = None,
    seed: Seed = 0,
    precision: Precision = None,
    timeout: Timeout = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the results here.")] = None,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for reproducers.")] = FAILURES,
) -> None:
    """Judge anyone's kernel against the float64 reference."""
    from rich.console import Console
    from rich.text import Text

    from trueup.checking import check
    from trueup.environment import describe_environment
    from trueup.result_files import write_results
    from trueup.results import Result, exit_status
    from trueup.terminal import print_result

    console, results = Console(highlight=False), list[Result]()
    environment = describe_environment(seed, "check", None) if json else None

    under_way: list[Result] = []  # at most one

    def progress(so_far: Result) -> None:
        under_way[:] = [so_far]
        status.update(Text(f"{so_far.target}: {len(so_far.records):,} cases"))

    def finish(result: Result, complete: bool) -> None:
        under_way.clear()
        results.append(result)
        try:
            if json:
                write_results(json, results, environment, complete)
        finally:
            print_result(Console(stderr=True, highlight=False) if result.verdict == "error" else console, result)

    if json:  # an unwritable path fails before the work, and no stale verdict survives
        write_results(json, [], environment, complete=False)
    check_failures_folder(out)
    for target in targets:
        try:
            with Console(stderr=True).status(Text(f"{target}: loading")) as status:
                result = check(
                    target,
                    op=op,
                    device=device,
                    dtypes=",".join(dtype or ()).replace(",", " ").split(),
                    budget=budget,
                    seed=seed,
                    precision=precision or (),
                    timeout=timeout,
                    failures=out,
                    on_case=progress,
                )
        except KeyboardInterrupt:
            for so_far in under_way:
                so_far.conclude()
                if so_far.verdict == "fail":  # whatever the other cases would have shown
                    so_far.notes.append("interrupted: there may be further faults")
                    finish(so_far, complete=False)
            raise
        finish(result, complete=len(results) + 1 == len(targets))
    raise typer.Exit(exit_status(results))
