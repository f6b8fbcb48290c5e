"""Compile the sparse attention kernels for an H100 with no GPU, at V3.2's sizes, and check their shared memory."""

import sys

import torch
from without_gpu import compile_in_place_of_launching

from trueup_engine.backends.tiling import Chip
from trueup_engine.kernels.launchers import sparse

H100 = Chip(132, 232448)
FORMATS = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "e4m3": (torch.bfloat16, torch.float8_e4m3fn),
    "fp32": (torch.float32, torch.float32),
}


def launch(dtype, kv_dtype, tokens):
    table, ids = torch.zeros(1, 64, dtype=torch.int32), torch.zeros(tokens, 2048, dtype=torch.int32)
    q, cache = torch.empty(tokens, 128, 576, dtype=dtype), torch.empty(2, 64, 1, 576, dtype=kv_dtype)
    sparse.sparse_attention(q, cache, table, ids[:, 0], ids, 0.1, 512, None if dtype == kv_dtype else torch.ones(1))
    keys, tree = torch.empty(2, 64, 1, 128, dtype=dtype), None if dtype == kv_dtype else ids[:, :4].bool()
    sparse.index_scores(q[:, :64, :128], q[:, :64, 0], keys, table, ids[:, 0], ids[:, 0], tree)


def main(formats, counts=(1,)):
    kernels, sparse.chip_of = {}, lambda device: H100
    compile_in_place_of_launching(kernels.setdefault)
    for name in formats:
        for tokens in counts:
            launch(*FORMATS[name], tokens)
    assert {kernel.name for kernel in kernels} == {"index_scores", "attend_chosen", "join_spans"}
    assert all(each.metadata.shared <= H100.shared_bytes and "tf32" not in each.asm["ptx"] for each in kernels)
    return kernels


if __name__ == "__main__":  # usage: [FORMAT...], which also compiles the tiles for many tokens
    main(sys.argv[1:], (1, 64)) if sys.argv[1:] else main(["bf16"])
