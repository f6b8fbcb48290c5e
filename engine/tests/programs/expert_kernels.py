"""The experts' kernels where `trueup check` does not reach: quantised matrices, every tuned tile, and rows of NaN."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch

from trueup.budgets.moe_experts import expected_experts
from trueup_engine.kernels.expert_tiles import Stream
from trueup_engine.kernels.launchers import experts as kernels
from trueup_engine.kernels.launchers import hopper_experts
from trueup_engine.ops.quantised import dense

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from experts import FORMATS, Layer, random_layer


def check_products(form, tokens, device):
    layer = Layer(4, 2, 192, 160, "clamped_swiglu")
    tensors, x = random_layer(layer, form, device), torch.randn(tokens, layer.hidden, device=device).bfloat16()
    ids, weights = kernels.moe_route(torch.randn(tokens, layer.experts, device=device), layer.top_k)
    ids[1::3, 0] = -1
    out = kernels.moe_experts(x, ids, weights, **tensors, activation=layer.activation)
    given = {"x": x, "ids": ids, "weights": weights, **tensors}
    arrays = {name: dense(each, torch.float32).double().cpu().numpy() for name, each in given.items()}
    used = expected_experts(**arrays, activation=layer.activation, dtype="bf16").used(out.double().cpu().numpy()).max()
    print(form, tokens, f"{used:.0%}", flush=True)
    assert used < 0.6


def check_padding(tokens, device):
    """Rows of NaN get distinct experts, and leave the bits of the other rows alone."""
    tensors, bias = random_layer(Layer(8, 3, 64, 32), "bf16", device), torch.randn(8, device=device)
    x, logits = torch.randn(tokens, 64, device=device).bfloat16(), torch.randn(tokens, 8, device=device)
    results = []
    for _ in range(2):
        ids, weights = kernels.moe_route(logits, 3, "sigmoid", bias, 4, 2, 2, renormalise=True)
        assert all(len(set(row) & set(range(8))) == 3 for row in ids.tolist())
        results.append(kernels.moe_experts(x, ids, weights, **tensors)[:-2])
        x[-2:] = logits[-2:] = torch.nan
    assert torch.equal(*results)


def check_plan(device):
    """Read as `expert_stream` reads it, a plan gives each pair to one tile, and has an empty one for each program."""
    counts, stream = [0, 1, 48, 49, 0, 96, 97, 8 * 48, 8 * 48 + 1, 900, 0], Stream((16, 48))
    ids = torch.zeros(sum(counts), 1, dtype=torch.int32, device=device)
    with patch.object(hopper_experts, "multiprocessors", return_value=3):
        plan = hopper_experts.make_plan(ids, ids, ids.new_tensor(counts), stream)
    taken, sizes = [], []
    for tile, (expert, place, first, length, size, waiting) in enumerate(plan.tiles.tolist()):
        nth = (tile - first) % length
        sizes.append(min(size, waiting - nth * size))
        taken += [(expert, place + nth * size + each) for each in range(sizes[-1])]
    assert taken == [(expert, expert * len(ids) + each) for expert, count in enumerate(counts) for each in range(count)]
    assert sizes[:4] == [1, 48, 32, 17] and max(sizes) == 48
    assert not any(sizes[sizes.index(0) :]) and sizes.count(0) >= 3
    assert plan.counter.tolist() == [0, sizes.index(0)]


if __name__ == "__main__":
    device = sys.argv[1]
    torch.manual_seed(0)
    check_plan(device)
    for tokens in (4, 20):
        check_padding(tokens, device)
    for tokens in (3, 140) if device == "cpu" else (3, 700, 150, 40, 12, 19, 80):
        for form in FORMATS:
            check_products(form, tokens, device)
