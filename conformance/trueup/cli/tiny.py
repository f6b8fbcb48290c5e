import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    family: Annotated[str, Argument(help="Such as llama, qwen3_moe or deepseek_v3. A wrong name lists them all.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[str, Option(help="How the weights are stored: bf16, fp16 or fp32.")] = "bf16",
    seed: Annotated[int, Option(min=0, help="Chooses the weights.")] = 0,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=JSON", help="Change a key of config.json. May be repeated.")
    ] = None,
) -> None:
    """Write a small checkpoint that makes faults loud, for any server to load."""
    from trueup.errors import CannotRun
    from trueup.tiny.servable import write_servable

    overrides = {}
    for setting in settings or ():
        key, _, value = setting.partition("=")
        try:
            overrides[key] = json.loads(value)
        except ValueError:
            raise CannotRun(f"--set takes KEY=JSON, as in num_hidden_layers=4, not {setting!r}") from None
    if "dtype" in overrides:
        raise CannotRun("choose the dtype with --dtype")
    written = write_servable(family.lower().removeprefix("tiny:"), folder, seed, dtype, overrides)
    size = sum(file.stat().st_size for file in written.iterdir())
    print(f"Wrote {written} ({size / 2**20:.0f} MiB). Serve it, and then run:")
    print(f"  trueup verify {shlex.quote(str(written))} --endpoint URL")
