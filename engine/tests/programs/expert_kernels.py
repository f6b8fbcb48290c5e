"""The experts' kernels where `trueup check` does not reach: quantised matrices, every tuned tile, and rows of NaN."""

import sys
from pathlib import Path

import torch

from trueup.budgets.moe_experts import expected_experts
from trueup_engine.kernels.launchers import experts as kernels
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


if __name__ == "__main__":
    device = sys.argv[1]
    torch.manual_seed(0)
    for tokens in (4, 20):
        check_padding(tokens, device)
    for tokens in (3, 140) if device == "cpu" else (3, 700, 150, 40, 12, 19, 80):
        for form in FORMATS:
            check_products(form, tokens, device)
