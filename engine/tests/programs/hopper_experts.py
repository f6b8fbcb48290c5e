"""The experts' Gluon kernels against the budget, on a Hopper GPU. Arguments are the numbers of the cases to run."""

import sys
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from trueup.budgets.moe_experts import expected_experts
from trueup_engine.kernels.expert_tiles import STREAMS
from trueup_engine.kernels.launchers import expert_vectors, hopper_experts
from trueup_engine.kernels.launchers import experts as kernels
from trueup_engine.ops.quantised import dense

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from experts import FORMATS, random_matrix

BF16, FP16 = torch.bfloat16, torch.float16
SMALL, MEDIUM, SHALLOW, DEEP = (stream for _, stream in STREAMS["e4m3"][1:])
LARGE, DENSE = STREAMS["uint4"][-1][1], STREAMS[None][-1][1]


class Case(NamedTuple):
    form: tuple | None
    stream: tuple
    activation: str = "silu"
    hidden: int = 416  # ends within a chunk and within a block of rows
    width: int = 208
    dtype: torch.dtype = BF16
    biased: bool = False
    weigh_input: bool = False
    batches: tuple = ()  # of tokens and their number of experts, for a case without a stream


CASES = [
    Case(None, DENSE, "clamped_swiglu", biased=True),
    Case(FORMATS["mxfp4"], MEDIUM, "clamped_swiglu", 2880, 576, biased=True),
    Case(FORMATS["mxfp4"], DEEP, "clamped_swiglu", biased=True, width=224),
    Case(FORMATS["int4"], LARGE, hidden=1024, width=256),
    Case(FORMATS["fp8"], DEEP),
    Case(("e4m3", 32, torch.float32), SHALLOW, "relu2", width=224, biased=True),
    Case(("e4m3", 32, torch.float32), DEEP, hidden=512, width=896),  # the second product has only two stages
    Case(FORMATS["fp8"], SHALLOW, hidden=1024),
    Case(None, DENSE, "gelu", 512, 64, FP16, weigh_input=True),
    Case(("uint4", 64, FP16), SMALL, "relu2", width=224, dtype=FP16, biased=True, weigh_input=True),
    Case(("int8", 1 << 20, BF16), SMALL, "gelu_tanh"),
    Case(("e4m3", 32, torch.float32), SMALL, weigh_input=True),
    Case(("uint4", 32, FP16), SMALL),
]
# The vector kernel's tiles depend on the layer. The first two are Qwen3-30B's.
CASES += [
    Case(FORMATS["int4"], None, hidden=2048, width=768, batches=((1, 8), (2, 8))),
    Case(FORMATS["fp8"], None, hidden=2048, width=768, batches=((1, 8), (2, 8))),
    Case(FORMATS["fp8"], None, hidden=2048, width=384, batches=((4, 8), (1, 10))),
    Case(FORMATS["mxfp4"], None, "clamped_swiglu", 2880, 1440, biased=True, batches=((1, 4),)),
    Case(FORMATS["int4"], None, "relu2", 640, 768, batches=((1, 8),)),
]


def random_tensors(case, experts, device):
    shapes = {"up": (case.width * (1 + (case.activation != "relu2")), case.hidden), "down": (case.hidden, case.width)}
    tensors = {name: random_matrix(experts, *shape, case.form, device) for name, shape in shapes.items()}
    for name, (rows, _) in shapes.items():
        if case.form is None:
            tensors[name] = tensors[name].to(case.dtype)
        elif case.form[0] == "int8":
            tensors[name] = replace(tensors[name], scales=tensors[name].scales / 16)
        if case.biased:
            tensors[f"{name}_bias"] = torch.randn(experts, rows, device=device).to(case.dtype)
    return tensors


def check(case, tensors, ids, module, launcher):
    """Tokens without an expert hold NaN, x is strided, and a graph must repeat the bits."""
    x = torch.randn(len(ids), case.hidden + 16, device=ids.device).to(case.dtype)[:, 16:]
    given = {"x": x, "ids": ids, "weights": torch.rand(ids.shape, device=ids.device), **tensors}
    arrays = {name: dense(each, torch.float32).double().cpu().numpy() for name, each in given.items()}
    options = {"activation": case.activation, "weigh_input": case.weigh_input}
    x[(ids < 0).all(1)] = torch.nan
    with patch.object(module, launcher, wraps=getattr(module, launcher)) as launches:
        out = kernels.moe_experts(**given, **options)
    assert launches.call_count == 2
    expected = expected_experts(**arrays, **options, dtype="bf16" if case.dtype == BF16 else "fp16")
    used = expected.used(out.double().cpu().numpy()).max()
    print(launcher, case.form, case.activation, tuple(ids.shape), f"{used:.0%}", flush=True)
    assert used < 0.6
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        again = [kernels.moe_experts(**given, **options) for _ in range(3)]
    graph.replay()
    assert all(torch.equal(each, out) for each in again)


def ids_with(counts, device):
    """Two slots a token, with gaps. Each expert gets its count."""
    tokens = sum(counts) // 2 + max(counts)
    flat = torch.full([2 * tokens], -1, dtype=torch.int32)
    for expert, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True)):
        flat[end - count : end] = expert
    return flat.view(2, tokens).T[torch.randperm(tokens)].to(device)


def check_case(case, device="cuda"):
    sizes = case.stream.sizes
    counts = [1, 0, *(size + over for size in sizes for over in (0, 1)), 9 * sizes[-1] + 1, 0]
    tensors = random_tensors(case, len(counts), device)
    # With few programs each takes many tiles, and its ring wraps around between them.
    with patch.object(kernels, "choose_stream", lambda *_: case.stream):
        for programs in (5, 132):
            with patch.object(hopper_experts, "multiprocessors", return_value=programs):
                check(case, tensors, ids_with(counts, device), hopper_experts, "streamed")
        nobody = torch.tensor([[-1, len(counts)]] * 64, dtype=torch.int32, device=device)
        x, weights = torch.full([64, case.hidden], torch.nan, device=device).to(case.dtype), nobody.float()
        options = {"activation": case.activation, "weigh_input": case.weigh_input}
        assert not kernels.moe_experts(x, nobody, weights, **tensors, **options).any()
    if case.form:
        ids = torch.rand(3, len(counts)).argsort()[:, :5].int().to(device)
        ids[0, 1] = ids[1] = -1
        with patch.object(expert_vectors, "has_vectors", return_value=True):
            check(case, tensors, ids, expert_vectors, "by_vectors")
            if case.weigh_input:  # as in Llama 4
                check(case, tensors, ids[:, :1], expert_vectors, "by_vectors")


def check_behind_routing(case, tensors, logits, top_k):
    """The router writes each call's ids and weights where the last call's were, just before they are read."""
    x = torch.randn(logits.shape[1], case.hidden, device=logits.device).to(case.dtype)
    product = partial(kernels.moe_experts, x, **tensors, activation=case.activation)
    routes = [kernels.moe_route(each, top_k) for each in logits]
    torch.cuda.synchronize()
    expected = torch.stack([product(*route) for route in routes] * 8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [product(*kernels.moe_route(each, top_k)) for _ in range(8) for each in logits]
    for _ in range(50):
        graph.replay()
        assert torch.equal(torch.stack(outs), expected)


@patch.object(expert_vectors, "has_vectors", lambda *_: True)
@patch.object(hopper_experts, "multiprocessors", lambda _: 132)
def check_layer(case, device="cuda"):
    for tokens, top_k in case.batches:
        tensors, logits = random_tensors(case, top_k + 1, device), torch.randn(8, tokens, top_k + 1, device=device)
        ids = logits[0].argsort()[:, :top_k].int()
        ids[0, 1] = -1
        check(case, tensors, ids, expert_vectors, "by_vectors")
        check_behind_routing(case, tensors, logits, top_k)


if __name__ == "__main__":
    for number in map(int, sys.argv[1:] or range(len(CASES))):
        torch.manual_seed(number)
        (check_case if CASES[number].stream else check_layer)(CASES[number])
