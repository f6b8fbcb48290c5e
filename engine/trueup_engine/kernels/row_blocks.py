"""Launch geometry of the kernels that work row by row."""

from typing import Any

import torch
from torch import Tensor

from trueup_engine.kernels import interpreter, launch_options
from trueup_engine.powers import power_of_two


def row_blocks(rows: int, width: int, device: torch.device, elements: int = 1 << 10) -> tuple[int, dict[str, Any]]:
    """Programs and launch options. One takes about `elements` on a GPU, to spread out, and far more if interpreted."""
    block = power_of_two(width)
    per_program = max(1, min((1 << 17) // block, power_of_two(rows)) if interpreter.is_on() else elements // block)
    options = {"BLOCK": block, "ROWS": per_program, "num_warps": min(16, max(4, block >> 9))}
    return -(-rows // per_program), {**options, **launch_options(device)}


def dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
