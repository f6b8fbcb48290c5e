"""Each fusion of the Triton backend: every result on its way is within budget, given the one before. Usage: DEVICE."""

import itertools
import sys
from unittest.mock import patch

import numpy as np
import torch

from trueup.budgets.gated_activation import expected_gated_activation
from trueup.budgets.linear import expected_linear
from trueup.budgets.rmsnorm import expected_rmsnorm, expected_sum
from trueup.budgets.rope import expected_rope
from trueup_engine.kernels import matmul_tiles, ops, projections
from trueup_engine.kernels.projections import Projections
from trueup_engine.ops import portable

DEVICE = torch.device(sys.argv[1])
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def normal(name, *shape):
    return torch.randn(shape).to(DEVICE, DTYPES[name])


def host(tensor):
    return None if tensor is None else tensor.float().cpu().numpy()


def require(expected, actual):
    assert expected.used(host(actual).astype(np.float64)).max() <= 1


def check_projections(name, outputs, inputs, activation, extras, rows=1, invariant=False):
    weight, bias = normal(name, outputs, inputs) / 16, normal(name, outputs) if extras else None
    x, gains = normal(name, rows, inputs), normal(name, inputs)
    residual = normal(name, rows, inputs) if extras else None
    arguments = (x, residual, gains, 0.1, weight, bias)
    kernels = Projections(invariant)
    *gating, gated = kernels.norm_linear_activation(*arguments, activation)
    for normed, total, out in (kernels.norm_linear(*arguments), gating):
        require(expected_rmsnorm(host(x), host(gains), 0.1, host(residual), dtype=name), normed)
        require(expected_linear(host(normed), host(weight), host(bias), dtype=name), out)
        if extras:
            require(expected_sum(host(x), host(residual), dtype=name), total)
    require(expected_gated_activation(host(out), activation, dtype=name), gated)


def check_rows_ignore_their_batch(name, outputs, inputs, counts):
    """On an H100 the counts take different kernels and tiles, with the norm fused or not."""
    kernels, weight, bias = Projections(True), normal(name, outputs, inputs) / 16, normal(name, outputs)
    gains, (x, residual) = normal(name, inputs), normal(name, 2, max(counts) + 3, inputs)
    normed, total = kernels.rmsnorm(x, gains, 0.1, residual)
    out = kernels.linear(normed, weight, bias)
    require(expected_linear(host(normed[:9]), host(weight), host(bias), dtype=name), out[:9])
    together = normed, total, out, ops.gated_activation(out)
    for count in counts:
        some = slice(3, 3 + count)
        fused = kernels.norm_linear_activation(
            x[some].clone(), residual[some].clone(), gains, 0.1, weight, bias, "silu"
        )
        assert all(torch.equal(part, whole[some]) for part, whole in zip(fused, together, strict=True)), count
        assert torch.equal(kernels.linear(normed[some].clone(), weight, bias), out[some]), count


def check_store(name, kv_dtype, tokens, heads, d, with_norms):
    qkv, norms = normal(name, tokens, sum(heads), d) * 3, [(normal(name, d), 0.1) for _ in range(2 * with_norms)]
    positions, slots = torch.randint(100_000, [tokens], device=DEVICE), torch.randperm(45, device=DEVICE)[:tokens]
    inv_freq = (1e4 ** -(torch.arange(d // 2) / (d // 2))).to(DEVICE)
    scale = torch.rand(heads[1], device=DEVICE) + 0.5 if kv_dtype else None
    ours, theirs = torch.ones(2, 2, 9, 5, heads[1], d, device=DEVICE).to(kv_dtype or qkv.dtype)
    normed, turned = ops.norm_rope_write(qkv, norms, positions, inv_freq, 1.25, ours.unbind(), slots, scale)
    raw, before, after = (part.split(heads, 1) for part in (qkv, normed if with_norms else qkv, turned))
    for (gains, eps), x, out in zip(norms, raw, before, strict=False):
        require(expected_rmsnorm(host(x), host(gains), eps, dtype=name), out)
    answers = expected_rope(*map(host, before[:2]), positions.cpu().numpy(), host(inv_freq), factor=1.25, dtype=name)
    for answer, out in zip(answers, after, strict=False):
        require(answer, out)
    portable.cache_write(after[1], raw[2], *theirs, slots, scale, scale)
    assert torch.equal(ours.float(), theirs.float())


def check_scores(vocab, penalty):
    raw = normal("fp32", 12, vocab) * 4
    raw[0, 1], raw[1, vocab // 2], raw[2], raw[3], raw[4:6, 2:] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.nan,
        -torch.inf,
    )
    logits = raw - torch.rand_like(raw) * penalty if penalty else raw
    temperature, seeds = torch.tensor([0.0, 0.7, 2.0] * 4, device=DEVICE), torch.arange(-6, 6, device=DEVICE) << 60
    tokens, logprobs = ops.sample_and_score(raw, logits, temperature, None, None, None, seeds)
    assert ((tokens >= 0) & (tokens < vocab)).all(), "the next step looks these up before the host has seen them"
    assert torch.equal(tokens[4:], portable.sample(logits, temperature, None, None, None, seeds)[4:])
    torch.testing.assert_close(logprobs, raw.log_softmax(-1).gather(1, tokens[:, None])[:, 0], equal_nan=True)
    if not penalty:
        narrow, wide = raw.bfloat16(), raw.bfloat16().float()
        results = [ops.sample_and_score(each, each, temperature, None, None, None, seeds) for each in (narrow, wide)]
        torch.testing.assert_close(*results, equal_nan=True)


torch.manual_seed(0)
for dtype in DTYPES:
    for shape in ((262, 1024, "silu", True), (34, 4104, "gelu_tanh", True), (6, 72, "gelu", False)):
        check_projections(dtype, *shape)
    check_projections(dtype, 262, 1024, "silu", True, rows=5, invariant=True)
    check_projections(dtype, 34, 72, "gelu", False, rows=70, invariant=True)
    check_store(dtype, None, 37, [6, 2, 2], 128, True)
    check_store(dtype, torch.float8_e5m2, 1, [3, 3, 3], 80, dtype != "fp16")
with patch.object(matmul_tiles, "_tuned_multiprocessors", lambda _: 132):  # Hopper's choices, on any device
    check_projections("bf16", 38, 896, "silu", True, rows=3)
    check_projections("fp16", 22, 3072, "gelu", False, rows=8)
    with patch.object(projections, "holding", lambda *_: matmul_tiles.Holding(16, 2, 2, True)):
        check_projections("bf16", 38, 512, "silu", False, rows=2)
    check_projections("bf16", 38, 1088, "silu", True, rows=70, invariant=True)
if DEVICE.type == "cpu":
    check_rows_ignore_their_batch("fp32", 70, 600, (1, 65))
else:
    # Every way to hold a weight, and then two that are not held.
    for shape in (*itertools.product((1000, 2050), (512, 896, 2048)), (1024, 3072), (9000, 1024), (4200, 2048)):
        check_rows_ignore_their_batch("bf16", *shape, (1, 2, 3, 8, 9, 33, 129, 257, 2100))
    check_rows_ignore_their_batch("fp16", 4096, 1024, (1, 4, 17, 600))
for sizes in itertools.product((7, 50_257), (0, 3)):
    check_scores(*sizes)
