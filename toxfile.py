"""Gives tox an environment for each machine of the hardware matrix."""

import tomllib
from pathlib import Path

from tox.plugin import impl


@impl
def tox_extend_envs() -> list[str]:
    matrix = Path(__file__).parent / "ci" / "matrix.toml"
    return list(tomllib.loads(matrix.read_text(encoding="utf-8-sig"))["machines"])
