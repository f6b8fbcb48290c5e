"""Compile the Triton backend's kernels with no GPU, through its own launch code, and check what each one needs."""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
import triton
from without_gpu import compile_in_place_of_launching

import trueup_engine.kernels
from trueup_engine.backends import AttentionSpec, Buffers, Ragged
from trueup_engine.backends.flash import TritonBackend
from trueup_engine.backends.tiling import Chip
from trueup_engine.kernels import matmul_tiles, ops, projections, row_blocks

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
TUNED_FOR = triton.__version__.startswith("3.6.")
CHIPS = {90: Chip(132, 232448), 89: Chip(128, 101376)}
PLAIN = AttentionSpec(32, 8, 128, 128, 16, BF16, BF16, torch.device("cpu"), 0.1)
LATENT = replace(PLAIN, q_heads=16, kv_heads=1, dk=576, dv=512)
# Each layer, and the bytes that a thread may spill. Under Triton 3.6, for which the tiles were tuned, none does.
USUAL = [
    (PLAIN, 160),
    (replace(PLAIN, kv_dtype=E4M3), 0),
    (LATENT, 288),
    (replace(PLAIN, dk=80, dv=80, dtype=FP16, kv_dtype=FP16, softcap=30.0, has_tree_mask=True), 320),
    (replace(PLAIN, dk=64, dv=64, dtype=FP32, kv_dtype=FP32), 0),
]
RARE = [
    (replace(PLAIN, dk=dk, dv=dv, dtype=dtype, kv_dtype=kv_dtype, has_tree_mask=tree), None)
    for dk, dv in ((8, 24), (96, 96), (192, 128), (256, 256), (576, 512), (1024, 1024))
    for dtype, kv_dtype, tree in ((BF16, BF16, True), (BF16, torch.float8_e5m2, False), (FP32, FP32, False))
]
RARE += [(replace(LATENT, **option), None) for option in ({"has_tree_mask": True}, {"softcap": 9.0})]


def launch_a_mixed_batch(spec, capability):
    backend, lens = TritonBackend(CHIPS[capability]), np.array([[1, 40], [9000, 9000]], np.int32)
    batch = Ragged(*lens, np.zeros((2, 600), np.int32), 41, np.ones((41, 40), bool) if spec.has_tree_mask else None)
    k, v = (torch.empty(2, 16, spec.kv_heads, width, dtype=spec.kv_dtype) for width in (spec.dk, spec.dv))
    q = torch.empty(41, spec.q_heads, spec.dk, dtype=spec.dtype)
    out, _ = backend.run(
        backend.plan(spec, batch, Buffers(spec.device)), q, k, k[..., :512] if spec.kv_heads == 1 else v
    )
    if spec.kv_dtype == E4M3:
        scale, lse = torch.ones(spec.kv_heads), torch.empty(out.shape[:2])
        backend.ops.cache_write(q[:, :8], q[:, 8:16], k, v, torch.arange(41), scale, scale)
        backend.ops.merge_states(out, lse, out, lse)
        launch_the_rest(q, k, v, scale)


def launch_the_rest(q, k_cache, v_cache, scale):
    x, weight, positions, inv_freq = q.flatten(1), torch.empty(64, 4096, dtype=BF16), torch.arange(41), torch.empty(64)
    plain, invariant = projections.Projections(), projections.Projections(invariant=True)
    plain.rmsnorm(x, x[0], 1e-6, x)
    ops.rope(q, q[:, :8], positions, inv_freq)
    ops.gated_activation(x)
    plain.norm_linear(x[:1], x[:1], x[0], 1e-6, weight, None)
    plain.norm_linear_activation(x[:1], None, x[0], 1e-6, weight, None, "silu")
    if projections.launch_options(x.device)["EARLY"]:
        with patch.object(matmul_tiles, "_tuned_multiprocessors", lambda _: 132):
            small, narrow = torch.empty(4096, 2048, dtype=BF16), x[:, :2048].contiguous()
            for rows in (4, 41):
                invariant.norm_linear_activation(narrow[:rows], narrow[:rows], narrow[0], 1e-6, small, None, "silu")
    ops.norm_rope_write(q, [(q[0, 0], 1e-6)] * 2, positions, inv_freq, 1.0, (k_cache, v_cache), positions, scale)
    ops.sample(torch.empty(8, 151936), scale, None, None, None, positions[:8])


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(capability, layers):
    options = {"EARLY": capability >= 90, "launch_pdl": capability >= 90, "enable_fp_fusion": True}
    trueup_engine.kernels.launch_options = projections.launch_options = row_blocks.launch_options = lambda device: (
        options
    )
    kernels, faults = [], []
    compile_in_place_of_launching(kernels.append, capability)
    for spec, may_spill in layers:
        if not CHIPS[capability].holds(spec):
            continue
        kernels.clear()
        launch_a_mixed_batch(spec, capability)
        assert {"attend", "merge_splits"} <= {kernel.name for kernel in kernels}
        for kernel in kernels:
            shared, spilled = kernel.metadata.shared, spilled_bytes(kernel)
            line = f"{kernel.name} {spec.dk}/{spec.dv} {spec.dtype} {spec.kv_dtype}: {shared} shared, {spilled} spilled"
            print(line, flush=True)
            spills = capability == 90 and may_spill is not None and spilled > (0 if TUNED_FOR else may_spill)
            if spills or shared > CHIPS[capability].shared_bytes or "tf32" in kernel.asm["ptx"]:
                faults.append(line)
    assert not faults, "\n".join(faults)


if __name__ == "__main__":  # usage: [CAPABILITY] [rare]
    main(int(sys.argv[1]) if sys.argv[1:] else 90, RARE if "rare" in sys.argv else USUAL)
