"""Compile the experts' kernels for Hopper with no GPU: the largest tiles, or with `all` each one in each format."""

import sys
from itertools import product

import compile_for_gpu as offline
import torch
import triton

from trueup_engine import kernels
from trueup_engine.kernels.expert_tiles import TUNED
from trueup_engine.kernels.launchers import experts as launchers
from trueup_engine.ops.quantised import BITS, QuantisedMatrix, pack

LARGEST = [(None, None, None), ("uint4", 32, torch.float16)]
OTHERS = [("e4m3", 128, torch.float32), ("int8", 128, torch.float32), ("e2m1", 32, torch.uint8)]


def matrix(dtype, encoding, group, scale_dtype):
    if encoding is None:
        return torch.zeros(2, 512, 512, dtype=dtype)
    words, scales = pack(torch.zeros(2, 512, 512, dtype=torch.uint8), BITS[encoding]), torch.ones(2, 512 // group, 512)
    zeros = scales.byte() if encoding == "uint4" else None
    return QuantisedMatrix(words, scales.to(scale_dtype), zeros, encoding, group, 512)


def check(kernel):
    print(kernel.name, kernel.metadata.shared, "shared", flush=True)
    assert kernel.metadata.shared <= offline.CHIPS[90].shared_bytes and "tf32" not in kernel.asm["ptx"]


def main(everything):
    offline.main(90, [])  # sets up the driver
    launchers.launch_options = kernels.launch_options
    triton.JITFunction.__getitem__ = lambda self, grid: (
        lambda *args, **kwargs: check(self.run(*args, grid=grid, warmup=True, **kwargs))
    )
    ids, weights = launchers.moe_route(torch.zeros(32, 256), 8, "sigmoid", torch.zeros(256), 8, 4, 2, True, 2.5)
    launchers.add_pairs(torch.zeros(256, 512).bfloat16(), ids, weights, 2)
    pairs = launchers.find_pairs(ids, 2)
    for form, dtype in product(LARGEST + OTHERS * everything, [torch.bfloat16] + [torch.float16] * everything):
        for tile in set(TUNED[form[0]][0 if everything else -1 :]):
            launchers.project(
                pairs, torch.zeros(32, 512, dtype=dtype), matrix(dtype, *form), None, None, "silu", tile=tile
            )


if __name__ == "__main__":
    main("all" in sys.argv)
