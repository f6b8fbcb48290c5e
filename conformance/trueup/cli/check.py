from typing import Annotated

import typer

from trueup.cli._options import FAILURES, Budget, Json, Precision, Reproducers, Seed, Timeout, check_failures_folder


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
    json: Json = None,
    out: Reproducers = FAILURES,
) -> None:
    """Judge anyone's kernel against the float64 reference."""
    from rich.console import Console
    from rich.text import Text

    from trueup.checking import check
    from trueup.cli._verdicts import Verdicts
    from trueup.results import Result, exit_status

    verdicts = Verdicts(json, "check", seed)
    under_way: list[Result] = []  # at most one

    def progress(so_far: Result) -> None:
        under_way[:] = [so_far]
        status.update(Text(f"{so_far.target}: {len(so_far.records):,} cases"))

    check_failures_folder(out)
    for number, target in enumerate(targets, 1):
        under_way.clear()
        try:
            with Console(stderr=True).status(Text(f"{target}: loading")) as status:
                result = check(
                    target,
                    op=op,
                    device=device,
                    dtypes=dtype or (),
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
                    verdicts.add(so_far, complete=False)
            raise
        verdicts.add(result, complete=number == len(targets))
    raise typer.Exit(exit_status(verdicts.results))
