from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trueup.cli._options import Precision


def command(
    model: Annotated[str, typer.Argument(help="A checkpoint folder, a Hugging Face name, or tiny:FAMILY.")],
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:N or npu. [default: a GPU or NPU if there is one]")
    ] = None,
    dtype: Annotated[
        str | None,
        Option(help="fp32, fp16, bf16, or fp8 for bf16 with that cache. [default: fp32 on a CPU, else the model's]"),
    ] = None,
    kv_dtype: Annotated[str | None, Option(help="The cache's dtype: fp32, fp16, bf16, fp8 (e4m3) or e5m2.")] = None,
    backend: Annotated[
        str | None, Option(help="A backend's name, or an attention kernel as FILE.py:FUNC or module:FUNC.")
    ] = None,
    layout: Annotated[str | None, Option(help="The parallel layout, such as tp=4,dp=2.")] = None,
    loads: Annotated[str, Option(help="Requests for each attention group, such as 0,1,6. [default: routed]")] = "",
    speculate: Annotated[str | None, Option(help="ngram, nextn, or an EAGLE checkpoint.")] = None,
    draft_tokens: Annotated[int, Option(help="The most guessed tokens in a step.")] = 4,
    draft_branches: Annotated[int, Option(help="The most guesses for one place.")] = 1,
    page_size: Annotated[
        int | None, Option(min=1, max=4096, help="Tokens per page. [default: 16, or what the backend prefers]")
    ] = None,
    tokens: Annotated[int, Option(help="The length of the longest prompt, if the context has room.")] = 160,
    seed: Annotated[int, Option(min=0, help="Chooses the prompts, and a tiny model's weights.")] = 0,
    precision: Precision = None,
    timeout: Annotated[
        float | None,
        Option(
            min=0.1,
            max=86_400,
            help="Seconds until a step counts as hung. [default: on a CPU 5 a layer and at least 30, else 300]",
        ),
    ] = None,
    json: Annotated[Path | None, Option(dir_okay=False, help="Also write the result here.")] = None,
    out: Annotated[Path, Option(file_okay=False, help="The folder for reproducers.")] = Path("trueup-failures"),
) -> None:
    """Judge a whole checkpoint in the engine against the float64 reference."""
    from rich.console import Console
    from rich.text import Text

    from trueup.environment import describe_environment
    from trueup.result_files import write_results
    from trueup.results import exit_status
    from trueup.terminal import print_result
    from trueup.verifying.supervising import verify

    environment = describe_environment(seed, "verify", None) if json else None
    if json:  # an unwritable path fails before the work, and no stale verdict survives
        write_results(json, [], environment, complete=False)
    with Console(stderr=True).status(Text("starting")) as status:
        result = verify(
            model,
            device=device,
            dtype=dtype,
            kv_dtype=kv_dtype,
            backend=backend,
            layout=layout,
            loads=loads,
            speculate=speculate,
            draft_tokens=draft_tokens,
            draft_branches=draft_branches,
            page_size=page_size,
            tokens=tokens,
            seed=seed,
            precision=",".join(precision or ()),
            timeout=timeout,
            failures=out,
            on_stage=lambda activity: status.update(Text(activity)),
        )
    print_result(Console(stderr=result.verdict == "error", highlight=False), result)
    if json:
        write_results(json, [result], environment)
    raise typer.Exit(exit_status([result]))
