"""Hopper's own quantised products: which calls they take, how they are tiled, and on a GPU what they compute."""

import itertools
from dataclasses import replace

import pytest
import torch

from trueup_engine.kernels.launchers.quantised_hopper import MOST_SPLITS, choose_ring, choose_vector, takes
from trueup_engine.ops.quantised import BITS, QuantisedMatrix


def matrix(rows, columns, encoding="uint4", group=128, device="meta"):
    words = torch.empty(-(-columns * BITS[encoding] // 512), rows, 32, dtype=torch.int16, device=device)
    scales = torch.empty(-(-columns // group), rows, device=device)
    return QuantisedMatrix(words, scales, scales.byte() if encoding == "uint4" else None, encoding, group, columns)


def test_what_cannot_be_copied_in_boxes_is_left_to_the_portable_kernel():
    weight, x = matrix(32, 256, device="cpu"), torch.empty(4, 272, dtype=torch.bfloat16)
    assert takes(x[:, :256], weight)
    for other in (x[:, 1:257], x[:, :256].float(), x[:1, :256].expand(4, -1), x.flatten()[:1040].view(4, -1)[:, :256]):
        assert not takes(other, weight)
    shifted = replace(weight, scales=torch.empty(65)[1:].view(2, 32))
    for other in (shifted, matrix(24, 256, device="cpu"), matrix(32, 256, group=96, device="cpu")):
        assert not takes(x[:, :256], other)


@pytest.mark.parametrize("processors", [8, 132])
def test_no_tiling_leaves_a_team_without_a_step_or_has_more_rows_than_the_matrix(processors):
    sizes = itertools.product((1, 9, 17, 33, 500), (16, 48, 2880, 6160, 151936), (16, 128, 640, 2880, 28672), BITS)
    for tokens, rows, columns, encoding in sizes:
        weight, steps = matrix(rows, columns, encoding, 32), -(-columns // 128)
        ring = choose_ring(tokens, weight, processors)
        assert ring.splits <= MOST_SPLITS and (ring.splits - 1) * -(-steps // ring.splits) + ring.turns <= steps
        if ring.turns > 1:  # a program has one item, and each team leaves its sums in a stage
            assert ring.splits * -(-rows // 64) * -(-tokens // ring.tokens) <= processors
            assert ring.blocks == 1 and ring.turns <= ring.stages
        assert 0 <= ring.short * (ring.blocks - 1) <= -(-rows // 64)
        if vector := choose_vector(tokens, weight, processors):
            assert tokens <= 8 and 16 * vector.blocks <= rows and columns % 128 == 0


@pytest.mark.cuda
@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
)
def test_every_tiling_is_within_rounding_of_exact_weights(errors_of):
    assert not errors_of("quantised_kernels.py")
