from typing import Annotated, Any

import typer
from typer import Option

import trueup
from trueup.cli._options import FAILURES, Json, ModelPrecision, Reproducers


def command(
    model: Annotated[str, typer.Argument(help="A checkpoint folder, a Hugging Face name, or tiny:FAMILY.")],
    endpoint: Annotated[
        str | None, Option(metavar="URL", help="Judge this server, not the engine. Its key is in $TRUEUP_API_KEY.")
    ] = None,
    api: Annotated[
        str | None, Option(help="The endpoint's: openai, sglang or llama.cpp. [default: as the server says]")
    ] = None,
    served_model: Annotated[str | None, Option(help="The endpoint's name for the model, if it has several.")] = None,
    alternatives: Annotated[
        int | None, Option(help="Log-probabilities to ask the endpoint for at each position. [default: 20]")
    ] = None,
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:N or npu. [default: a GPU or NPU if there is one]")
    ] = None,
    dtype: Annotated[
        str | None,
        Option(
            help="fp32, fp16, bf16, or fp8 for bf16 with that cache. "
            "[default: the model's; fp32 in the engine on a CPU]"
        ),
    ] = None,
    kv_dtype: Annotated[str | None, Option(help="The cache's dtype: fp32, fp16, bf16, fp8 (e4m3) or e5m2.")] = None,
    backend: Annotated[
        str | None, Option(help="A backend's name, or an attention kernel as FILE.py:FUNC or module:FUNC.")
    ] = None,
    layout: Annotated[str | None, Option(help="The parallel layout, such as tp=4,dp=2.")] = None,
    loads: Annotated[str, Option(help="Requests for each attention group, such as 0,1,6. [default: routed]")] = "",
    speculate: Annotated[
        str | None, Option(help="ngram, nextn, an EAGLE checkpoint, tiny:eagle or tiny:eagle3.")
    ] = None,
    draft_tokens: Annotated[int | None, Option(help="The most guessed tokens in a step. [default: 4]")] = None,
    draft_branches: Annotated[int | None, Option(help="The most guesses for one place. [default: 1]")] = None,
    page_size: Annotated[
        int | None, Option(min=1, max=4096, help="Tokens per page. [default: 16, or what the backend prefers]")
    ] = None,
    tokens: Annotated[
        int | None, Option(help="The longest prompt, if the context has room. [default: 160, or 520 for an endpoint]")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Chooses the prompts, and a tiny model's weights.")] = 0,
    precision: ModelPrecision = None,
    timeout: Annotated[
        float | None,
        Option(
            min=0.1,
            max=86_400,
            help="Seconds until a step or request counts as hung. [default: 300; on a CPU 5 a layer, at least 30]",
        ),
    ] = None,
    json: Json = None,
    out: Reproducers = FAILURES,
) -> None:
    """Judge a whole checkpoint, in the engine or behind anyone's server, against the float64 reference."""
    from trueup.cli._verdicts import conclude
    from trueup.errors import CannotRun

    of_server = _given(api=api, served_model=served_model, alternatives=alternatives)
    of_engine = _given(device=device, backend=backend, layout=layout, loads=loads or None, speculate=speculate)
    of_engine |= _given(draft_tokens=draft_tokens, draft_branches=draft_branches)
    shared = _given(dtype=dtype, kv_dtype=kv_dtype, page_size=page_size, tokens=tokens, seed=seed, timeout=timeout)
    shared |= {"precision": ",".join(precision or ()), "failures": out}
    if misplaced := of_server if endpoint is None else of_engine:
        need = "needs --endpoint" if endpoint is None else "is an option of the engine, so it cannot go with --endpoint"
        raise CannotRun(f"--{min(misplaced).replace('_', '-')} {need}")

    def judge(**hooks: Any) -> Any:
        """Imported only now, when no earlier verdict is left in --json."""
        if endpoint is None:
            return trueup.verify(model, **shared, **of_engine, **hooks)
        return trueup.verify_endpoint(model, endpoint, **shared, **of_server, **hooks)

    conclude(judge, "verify", seed, json, out)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
