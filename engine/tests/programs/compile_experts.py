"""Compile the experts' kernels for Hopper with no GPU: the largest tiles, or with `all` each one in each format."""

import re
import subprocess
import sys
import tempfile
from itertools import product

import compile_for_gpu as offline
import torch
import triton
from without_gpu import compile_in_place_of_launching

from trueup_engine import kernels
from trueup_engine.kernels.expert_tiles import STREAMS, TUNED
from trueup_engine.kernels.launchers import expert_vectors, hopper_experts
from trueup_engine.kernels.launchers import experts as launchers
from trueup_engine.ops.quantised import BITS, QuantisedMatrix, pack

LARGEST = [(None, None, None), ("uint4", 32, torch.float16)]
OTHERS = [("e4m3", 128, torch.float32), ("int8", 128, torch.float32), ("e2m1", 32, torch.uint8)]


def matrix(dtype, encoding, group, scale_dtype, rows=512):
    if encoding is None:
        return torch.zeros(2, rows, 512, dtype=dtype)
    words, scales = (
        pack(torch.zeros(2, rows, 512, dtype=torch.uint8), BITS[encoding]),
        torch.ones(2, 512 // group, rows),
    )
    zeros = scales.byte() if encoding == "uint4" else None
    return QuantisedMatrix(words, scales.to(scale_dtype), zeros, encoding, group, 512)


def check(kernel):
    print(kernel.name, kernel.metadata.shared, "shared", flush=True)
    assert kernel.metadata.shared <= offline.CHIPS[90].shared_bytes and "tf32" not in kernel.asm["ptx"]
    if kernel.name == "vector_product":  # its rings must come first in shared memory, and Triton's own buffers after
        starts = [int(start) for start in re.findall(r"@global_smem, i\d+ (\d+)", kernel.asm["llir"])]
        assert 2 * min(starts) > kernel.metadata.shared
    if kernel.name == "streamed_matmul":  # where ptxas gives up, it waits after every product
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            code = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)
        assert 0 < 2 * code.count("WARPGROUP.DEPBAR") <= code.count("HGMMA")
        assert "STG.E.U16" not in code  # stores that lose their alignment make the whole half as fast


def compile_gluon(form, ids, everything):
    x, weights = torch.zeros(32, 512).bfloat16(), matrix(torch.bfloat16, *form)
    streams = [stream for _, stream in STREAMS[form[0]] if stream]
    for stream in streams if everything else [streams[-1]._replace(sizes=streams[-1].sizes[-1:])]:
        for activation in ("silu", None):
            launchers.project(launchers.find_pairs(ids, 2, stream=stream), x, weights, x[:2], None, activation)
    if form[0]:
        expert_vectors.by_vectors(ids[:1], x[:1], matrix(x.dtype, *form, 1536), None, None, "silu")
        expert_vectors.by_vectors(ids[:1], x[:8], weights, x[:2], ids.float())


def main(everything):
    offline.main(90, [])  # sets up the driver
    launchers.launch_options = hopper_experts.launch_options = kernels.launch_options
    hopper_experts.multiprocessors = lambda device: 132
    compile_in_place_of_launching(check)
    ids, weights = launchers.moe_route(torch.zeros(32, 256), 8, "sigmoid", torch.zeros(256), 8, 4, 2, True, 2.5)
    launchers.add_pairs(torch.zeros(256, 512).bfloat16(), ids, weights, 2)
    pairs, forms = launchers.find_pairs(ids, 2), LARGEST + OTHERS * everything
    for form, dtype in product(forms, [torch.bfloat16] + [torch.float16] * everything):
        for tile in set(TUNED[form[0]][0 if everything else -1 :]):
            launchers.project(
                pairs, torch.zeros(32, 512, dtype=dtype), matrix(dtype, *form), None, None, "silu", tile=tile
            )
    for form in forms:
        compile_gluon(form, ids, everything)


if __name__ == "__main__":
    main("all" in sys.argv)
