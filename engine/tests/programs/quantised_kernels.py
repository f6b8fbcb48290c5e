"""Hopper's quantised products on a GPU, against exact weights, in each tiling and with weights only just written."""

import sys
from dataclasses import replace
from functools import partial

import torch

from trueup_engine.kernels.launchers import quantised, quantised_hopper
from trueup_engine.kernels.launchers.quantised_hopper import Ring, by_ring
from trueup_engine.ops.quantised import BITS, QuantisedMatrix, pack

BF16, FP16, FP32, BYTE = torch.bfloat16, torch.float16, torch.float32, torch.uint8
# The dtype, encoding, group and the scales' dtype.
FORMATS = [
    (BF16, "uint4", 128, FP16),
    (BF16, "e2m1", 32, BYTE),
    (BF16, "e4m3", 128, FP32),
    (BF16, "int8", 1 << 20, BF16),
    (BF16, "uint4", 1 << 20, BF16),
    (BF16, "uint4", 32, FP16),
    (BF16, "int8", 64, FP32),
    (FP16, "uint4", 256, FP16),
    (FP16, "e4m3", 1 << 20, FP32),
    (FP16, "e2m1", 32, BYTE),
]
# Tokens, rows and columns: whole and ragged tiles of each height, split or not, and several tiles to a program.
SHAPES = [
    (1, 48, 256),
    (3, 4112, 2432),
    (8, 9008, 1152),
    (5, 2896, 2880),
    (16, 4096, 4096),
    (30, 70000, 400),
    (24, 1040, 2880),
    (50, 6160, 2048),
    (128, 4096, 2048),
    (100, 28672, 512),
    (120, 51216, 272),
    (300, 8208, 1040),
    (2000, 4096, 256),
]
# These are run on so few programs that they go from tile to tile, and from a long split to a short one,
# or to a tile that lacks a block.
RINGS = [Ring(16, 3, 1, 3, 4), Ring(128, 2, 1, 3, 4), Ring(64, 4, 1, 2, 3)]
RINGS += [Ring(128, 4, 1, 1, 3, short=4), Ring(64, 3, 1, 1, 4, short=8), Ring(16, 4, 1, 1, 4)]
# Teams that take turns have unequal numbers of steps, and pass stages on to each other. Some programs have no tile.
TURNS = [Ring(128, 1, 2, 1, 5), Ring(64, 1, 3, 3, 4), Ring(32, 1, 4, 2, 5), Ring(128, 1, 2, 2, 3)]


def draw(rows, columns, encoding, group, scale_dtype):
    codes = torch.randint(1 << BITS[encoding], (rows, columns), dtype=BYTE, device="cuda")
    if encoding == "e4m3":
        codes -= (codes & 0x7F == 0x7F).byte()  # no NaN
    exponents = 3 * torch.rand(-(-columns // group), rows, device="cuda") - 10
    scales = (exponents + 127 if scale_dtype == BYTE else exponents.exp2()).to(scale_dtype)
    zeros = torch.randint_like(scales, 16, dtype=BYTE) if encoding == "uint4" else None
    return QuantisedMatrix(pack(codes, BITS[encoding]), scales, zeros, encoding, group, columns)


def check(dtype, form, tokens, rows, columns, ring=None):
    weight, bias = draw(rows, columns, *form), torch.randn(rows, device="cuda").to(dtype) if rows % 128 else None
    x = torch.full((tokens + 1, columns + 16), torch.nan, dtype=dtype, device="cuda")[:tokens, :columns].normal_()
    assert quantised_hopper.takes(x, weight)
    if ring is None:
        out = quantised.quantised_linear(x, **weight.arguments, bias=bias)
    else:
        launch = partial(by_ring, plan=ring, processors=7 if ring.turns == 1 else 200)
        out = quantised.in_splits(launch, x, weight, bias, ring.splits, discard=True)
    exact = weight.dequantised(FP32).double()
    expected = x.double() @ exact.T + (0 if bias is None else bias.double())
    # One rounding of the result, and six deviations of one rounding of each weight.
    allowed = torch.finfo(dtype).eps / 2 * (expected.abs() + 3.5 * (x.double() ** 2 @ exact.T**2).sqrt())
    assert (worst := float(((out - expected).abs() / allowed).max())) < 1, (dtype, form, x.shape, rows, ring, worst)


def check_fresh_weights(tokens, columns):
    """The kernels load weights before they wait for the kernel before, which here is one of torch's that wrote them."""
    weights = [draw(4096, columns, *FORMATS[0][1:]) for _ in range(2)]
    x, words = torch.randn(tokens, columns, device="cuda").bfloat16(), torch.empty_like(weights[0].words)
    held = replace(weights[0], words=words)
    expected = [quantised.quantised_linear(x, **replace(held, words=each.words).arguments) for each in weights]
    graph, outs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for turn in range(50):
            torch.bitwise_or(weights[turn % 2].words, 0, out=words)
            outs.append(quantised.quantised_linear(x, **held.arguments))
    for _ in range(10):
        graph.replay()
        assert all(torch.equal(out, expected[turn % 2]) for turn, out in enumerate(outs)), tokens


if __name__ == "__main__":  # usage: [INDEX OF A FORMAT]...
    torch.manual_seed(0)
    for index in map(int, sys.argv[1:] or range(len(FORMATS))):
        for shape in SHAPES if index < 3 else SHAPES[index % 3 :: 3]:
            check(FORMATS[index][0], FORMATS[index][1:], *shape)
        for ring in (RINGS[index % len(RINGS)], TURNS[index % 4]):
            for tokens in (150, ring.tokens * 3 // 4):  # the latter come in two boxes that overlap
                check(FORMATS[index][0], FORMATS[index][1:], tokens, 1040, 1344, ring)
        # The last discards its partial sums, in memory that the next call uses again.
        for size in ((1, 4096), (16, 4096), (128, 4096), (64, 20480)) if index == 0 else ():
            check_fresh_weights(*size)
        print("passed:", *FORMATS[index], flush=True)
