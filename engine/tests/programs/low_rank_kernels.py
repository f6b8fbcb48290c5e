"""The LoRA kernels against float64 on a device, or compiled for Hopper with no GPU."""

import sys

import numpy as np
import torch

from trueup_engine.adapters.tiles import tile_table
from trueup_engine.backends import Buffers
from trueup_engine.kernels.launchers import low_rank
from trueup_engine.ops.low_rank import Bank, Tiles

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# The dtype, rows, inputs, rank and widths.
USUAL = [(BF16, 21, 4608, 16, (528, 32, 32)), (FP32, 5, 300, 64, (1, 19))]
RARE = [
    (BF16, 256, 4096, 16, (4096, 1024, 1024)),
    (BF16, 2100, 12288, 16, (4096,)),
    (BF16, 2100, 1024, 64, (3072, 3072)),
    (FP16, 40, 1000, 512, (130, 7)),
    (FP32, 2100, 1024, 512, (256,)),
    (BF16, 1, 8, 32, (1,)),
]


def problem(dtype, rows, inputs, rank, widths, device):
    """Slot 1 is unused and holds NaN, as do the inputs of rows without an adapter."""
    slots = np.random.default_rng(0).choice([-1, 0, 0, 0, 0, 0, 2], rows).astype(np.int32)
    shapes = (rows, inputs + 16), (rows, sum(widths)), (3, len(widths), rank, inputs), (3, sum(widths), rank)
    x, out, down, up = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    x[torch.from_numpy(slots < 0)] = x[:, inputs:] = down[1] = up[1] = torch.nan
    scales = (1 + torch.rand(3, len(widths), device=device)) / (inputs * rank) ** 0.5
    buffers = Buffers(torch.device(device), static=True)
    table = buffers.upload("table", tile_table(slots, 3, buffers))
    return slots, (x[:, :inputs], out, Bank(down, up, scales, widths, 0), Tiles(table[:, 0], table[:, 1:]))


def run(case, device):
    slots, (x, out, bank, tiles) = problem(*case, device)
    expected = out.to(torch.float64, copy=True)
    for slot in (0, 2):
        rows = torch.from_numpy(slots == slot)
        factors = zip(bank.down[slot], bank.up[slot].split(case[-1]), bank.scales[slot], strict=True)
        expected[rows] += torch.cat([x[rows].double() @ a.double().T @ b.double().T * s for a, b, s in factors], 1)
    low_rank.add_low_rank(x, out, bank, tiles)
    unit = torch.finfo(x.dtype).eps if x.itemsize == 2 else torch.finfo(FP32).eps * case[2] ** 0.5
    assert (out - expected).abs().max() <= 2 * unit * expected.abs().max(), case
    assert torch.equal(out[torch.from_numpy(slots < 0)].double(), expected[torch.from_numpy(slots < 0)]), case


def compile_all(cases):
    from without_gpu import compile_in_place_of_launching  # to run on a CPU, the interpreter must come before Triton

    kernels, low_rank.launch_options = [], lambda device: {"EARLY": True, "launch_pdl": True}
    compile_in_place_of_launching(kernels.append)
    for case in cases:
        low_rank.add_low_rank(*problem(*case, "cpu")[1])
        for kernel in kernels[-2:]:
            assert kernel.metadata.shared <= 232448 and "tf32" not in kernel.asm["ptx"], case
            assert case is not USUAL[0] or "ld.global.b16" not in kernel.asm["ptx"], "a load is not vectorised"


if __name__ == "__main__":  # usage: cpu | cuda | compile [rare]
    torch.manual_seed(0)
    if sys.argv[1] == "compile":
        compile_all(USUAL + RARE if "rare" in sys.argv else USUAL[:1])
    else:
        for case in USUAL + RARE * (sys.argv[1] == "cuda"):
            run(case, sys.argv[1])
