from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import trueup
from trueup.cli._options import FAILURES, Json, ModelPrecision, Reproducers


def command(
    model: Annotated[str, Argument(help="A checkpoint folder or a Hugging Face name.")],
    dump: Annotated[Path, Argument(help="A .safetensors dump, or SGLang's tensor dump folder.")],
    dtype: Annotated[str | None, Option(help="What the engine computed in. [default: the dump's]")] = None,
    kv_dtype: Annotated[str | None, Option(help="Its cache's dtype: fp32, fp16, bf16, fp8 (e4m3) or e5m2.")] = None,
    precision: ModelPrecision = None,
    seed: Annotated[int, Option(min=0, help="Chooses the emulated rounding errors.")] = 0,
    json: Json = None,
    out: Reproducers = FAILURES,
) -> None:
    """Find the first wrong tensor in a dump from another engine."""
    from trueup.cli._verdicts import conclude
    from trueup.errors import CannotRun

    if json and json.resolve() == dump.resolve():
        raise CannotRun("--json would overwrite the dump")
    declared = ",".join(precision or ())
    options = {"dtype": dtype, "kv_dtype": kv_dtype, "precision": declared, "seed": seed, "failures": out}
    conclude(lambda **hooks: trueup.compare(model, dump, **options, **hooks), "compare", seed, json, out)
