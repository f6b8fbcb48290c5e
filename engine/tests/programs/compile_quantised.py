"""Compile the quantised products for Hopper with no GPU. Their speed rests on what the compiler makes of them."""

import sys

import torch
from compile_for_gpu import TUNED_FOR, spilled_bytes
from without_gpu import compile_in_place_of_launching

from trueup_engine.backends.tiling import Chip
from trueup_engine.kernels.launchers import quantised, quantised_hopper
from trueup_engine.ops.quantised import BITS, pack

BF16, FP16, FP32, SHARED_BYTES = torch.bfloat16, torch.float16, torch.float32, 232448
# The dtype, tokens, rows, encoding, group and the scales' dtype.
USUAL = [(BF16, 1, 512, "uint4", 128, FP16), (BF16, 16, 512, "e2m1", 32, torch.uint8)]
RARE = [
    (BF16, 256, 512, "uint4", 64, FP16),
    (BF16, 200, 512, "e4m3", 128, FP32),
    (BF16, 33, 512, "uint4", 16, BF16),
    (FP16, 3, 19, "e2m1", 32, torch.uint8),
    (FP16, 16, 512, "int8", 32, BF16),
    (FP16, 600, 19, "uint4", 96, FP16),
    (FP32, 40, 512, "uint4", 128, FP16),
    (BF16, 600, 512, "e4m3", 1024, FP32),
]
# Those that Hopper's own kernels take.
OWN = [
    (BF16, 1, 512, "uint4", 128, FP16),
    (BF16, 16, 512, "e2m1", 32, torch.uint8),
    (BF16, 128, 512, "e4m3", 128, FP32),
    (BF16, 128, 16384, "uint4", 128, FP16),
]
FOUR_TEAMS = BF16, 128, 51200, "uint4", 128, FP16  # later versions of Triton spill a few registers here


def first_kernel(case, is_hopper):
    dtype, tokens, rows, encoding, group, scale_dtype = case
    kernels = []
    compile_in_place_of_launching(kernels.append)
    quantised.is_hopper = lambda device: is_hopper
    words = pack(torch.zeros(rows, 1024, dtype=torch.uint8), BITS[encoding])
    scales = torch.ones(-(-1024 // group), rows, dtype=scale_dtype)
    zeros = scales.byte() if encoding == "uint4" else None
    quantised.quantised_linear(torch.zeros(tokens, 1024, dtype=dtype), words, scales, zeros, encoding, group)
    assert kernels[0].metadata.shared <= SHARED_BYTES and "tf32" not in kernels[0].asm["ptx"], case
    return kernels[0]


def main(rare):
    Chip.of = lambda device: Chip(132, SHARED_BYTES)
    options = {"EARLY": True, "launch_pdl": True, "enable_fp_fusion": True}
    quantised.launch_options = quantised_hopper.launch_options = lambda device: options
    for case in RARE if rare else USUAL:
        loop = first_kernel(case, False).asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
        assert rare or ("async_copy" in loop and "local_alloc" not in loop and "tt.load" not in loop), case
    for case in (*OWN, FOUR_TEAMS):
        kernel = first_kernel(case, True)
        assert kernel.name == ("vector_matmul" if case[1] == 1 else "ring_matmul"), case
        assert not spilled_bytes(kernel) or (case == FOUR_TEAMS and not TUNED_FOR), case
        # Short of registers, the assembler waits after every product.
        assert 2 * kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= kernel.asm["sass"].count("HGMMA"), case


if __name__ == "__main__":  # usage: [rare]
    main("rare" in sys.argv)
