"""Hopper's projections take empty, strided and misaligned tensors. Usage: DEVICE."""

import sys

import torch

from trueup_engine.kernels import matmul_tiles
from trueup_engine.kernels.projections import Projections

DEVICE, KERNELS = torch.device(sys.argv[1]), Projections(invariant=True)


def normal(*shape):
    return torch.randn(shape).to(DEVICE, torch.float16)


def fresh(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


torch.manual_seed(0)
matmul_tiles._tuned_multiprocessors = lambda _: 2  # so that small weights take wide tiles
for rows, outputs, inputs in ((0, 48, 320), (40, 0, 64), (40, 16, 0), (3, 0, 320)):
    bias = normal(outputs)
    assert torch.equal(KERNELS.linear(normal(rows, inputs), normal(outputs, inputs), bias), bias.expand(rows, -1))

weight = normal(48, 64)
for x in (normal(1, 67)[:, :64], normal(64, 1).T, normal(40 * 64 + 1)[1:].view(40, 64), normal(64, 40).T):
    assert torch.equal(KERNELS.linear(x, weight), KERNELS.linear(fresh(x), weight)), x.stride()

strided = normal(320, 3).T, normal(3, 400)[:, :320], normal(640)[::2], normal(320, 16).T, normal(32)[::2]
results = [
    KERNELS.norm_linear_activation(x, residual, gains, 0.1, weight, bias, "silu")
    for x, residual, gains, weight, bias in (strided, map(fresh, strided))
]
assert all(map(torch.equal, *results))
