"""Time routing and the experts' product on a GPU, at real layer sizes. See docs/reference/experts.md."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from _common import command_line, positive, require_cuda
from attention import CALLS_PER_GRAPH, ceilings, median_microseconds
from torch import Tensor

from trueup_engine.kernels.expert_tiles import choose_stream, suits_gluon
from trueup_engine.kernels.launchers import experts as kernels
from trueup_engine.kernels.launchers.expert_vectors import has_vectors
from trueup_engine.ops import experts as portable
from trueup_engine.ops.quantised import BITS, LANES, Matrix, QuantisedMatrix, dense


class Layer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    width: int
    activation: str = "silu"  # the clamped one comes with biases


LAYERS = {
    "qwen3-30b": Layer(128, 8, 2048, 768),
    "gpt-oss-120b": Layer(128, 4, 2880, 2880, "clamped_swiglu"),
    "deepseek-v3": Layer(256, 8, 7168, 2048),
    "deepseek-v3-tp8": Layer(256, 8, 7168, 256),
}
Format = tuple[str, int, torch.dtype] | None  # the encoding, the columns that share a scale, and the scales' dtype
FORMATS: dict[str, Format] = {
    "bf16": None,
    "fp8": ("e4m3", 128, torch.float32),
    "int4": ("uint4", 128, torch.bfloat16),
    "mxfp4": ("e2m1", 32, torch.uint8),
}
# Unless others are asked for, each layer is timed in bf16 and in these.
PUBLISHED = {"qwen3-30b": ("fp8", "int4"), "gpt-oss-120b": ("mxfp4",), "deepseek-v3": ("fp8",), "deepseek-v3-tp8": ()}
TOKENS = (1, 16, 256, 2048, 16384)
MOST_ERROR = 0.02  # relative. `trueup check triton --op moe_experts` is the sharp check


def random_matrix(experts: int, rows: int, columns: int, quantised: Format, device: str = "cuda") -> Matrix:
    if quantised is None:
        return torch.empty(experts, rows, columns, dtype=torch.bfloat16, device=device).normal_(std=columns**-0.5)
    encoding, group, scale_dtype = quantised
    chunks, groups = -(-columns * BITS[encoding] // (16 * LANES)), -(-columns // group)
    words = torch.randint(-(2**15), 2**15, (experts, chunks, rows, LANES), dtype=torch.int16, device=device)
    if encoding == "e4m3":
        words &= ~0x4040  # values below 2, and so no NaN
    scales = (1 + torch.rand(experts, groups, rows, device=device)) / (1 if encoding == "e4m3" else 6) * columns**-0.5
    scales = (scales.log2() + 127.5 if scale_dtype == torch.uint8 else scales).to(scale_dtype)
    zeros = torch.randint_like(scales, 6, 10, dtype=torch.uint8) if encoding == "uint4" else None
    return QuantisedMatrix(words, scales, zeros, encoding, group, columns)


def random_layer(layer: Layer, form: str, device: str = "cuda") -> dict[str, Matrix]:
    shapes = {"up": (2 * layer.width, layer.hidden), "down": (layer.hidden, layer.width)}
    tensors = {name: random_matrix(layer.experts, *shape, FORMATS[form], device) for name, shape in shapes.items()}
    if layer.activation == "clamped_swiglu":
        for name, (rows, _) in shapes.items():
            tensors[f"{name}_bias"] = torch.randn(layer.experts, rows, device=device).bfloat16()
    return tensors


def captured(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def in_a_graph(calls: Sequence[Callable[[], object]]) -> float:
    """Microseconds per call."""
    graph = captured(calls)
    time.sleep(0.05)  # a chip that is still at its power limit would charge this kernel for the last one
    return median_microseconds(graph.replay, 7) / len(calls)


def error_of(out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, tensors: dict[str, Matrix], layer: Layer) -> float:
    """Of the first and last tokens, against the portable function in float32."""
    errors = []
    for token in {0, len(x) - 1}:
        own = {name: dense(each[ids[token].long()], torch.float32).float() for name, each in tensors.items()}
        one, local = slice(token, token + 1), torch.arange(layer.top_k, device=x.device)[None]
        right = portable.moe_experts(x[one].float(), local, weights[one], **own, activation=layer.activation)
        errors.append((out[one] - right).norm() / right.norm())
    return float(torch.stack(errors).max())


def router_logits(layer: Layer, tokens: int) -> Tensor:
    """For each call of a graph. A few tokens get other experts each time, or they would find some in the L2 cache."""
    logits = torch.randn(CALLS_PER_GRAPH if tokens <= 256 else 2, tokens, layer.experts, device="cuda")
    if (chosen := len(logits) * tokens * layer.top_k) <= layer.experts:
        logits.scatter_(2, torch.randperm(layer.experts, device="cuda")[:chosen].view(-1, tokens, layer.top_k), 10.0)
        return logits.repeat(8, 1, 1)  # these calls are so short that the launch of a small graph would show
    return logits


def measure(layer: Layer, tensors: dict[str, Matrix], tokens: int, bandwidth: float, speed: float) -> str:
    x = torch.randn(tokens, layer.hidden, device="cuda").bfloat16()
    routings = [
        partial(kernels.moe_route, each, layer.top_k, renormalise=True) for each in router_logits(layer, tokens)
    ]
    routes = [routing() for routing in routings]
    calls = [partial(kernels.moe_experts, x, *route, **tensors, activation=layer.activation) for route in routes]
    if not (error := error_of(calls[0](), x, *routes[0], tensors, layer)) < MOST_ERROR:
        raise SystemExit(f"the output is wrong: relative error {error:.2g}")
    used = sum(len(ids.unique()) for ids, _ in routes) / len(routes) / layer.experts
    up, down, pairs = tensors["up"], tensors["down"], tokens * layer.top_k

    def limit(names: Sequence[str], activations: int) -> float:
        """Of these products as one: their chosen weights and `activations` move once, or their arithmetic."""
        held = sum(each.nbytes for name, each in tensors.items() if name.removesuffix("_bias") in names)
        weights = sum(math.prod(tensors[name].shape[1:]) for name in names)
        return max((used * held + activations * x.itemsize) / bandwidth, 2 * pairs * weights / speed)

    def products(listed: kernels.Pairs) -> None:
        opened = kernels.project(listed, x, up, tensors.get("up_bias"), None, layer.activation, 1.702, 7.0)
        kernels.project(listed, opened, down, tensors.get("down_bias"))

    alone = whole = in_a_graph(calls)
    least_alone = least = limit(["up", "down"], 2 * x.numel())
    gluon = suits_gluon(x, up) and suits_gluon(x, down)
    if not (gluon and has_vectors(up, down, tokens, layer.top_k)):  # those are the products and nothing else
        stream = choose_stream(up, down, pairs) if gluon else None
        listings = [kernels.find_pairs(ids, layer.experts, stream=stream) for ids, _ in routes]
        alone = in_a_graph([partial(products, listed) for listed in listings])
        between = pairs * layer.width
        least_alone = limit(["up"], x.numel() + between) + limit(["down"], between + pairs * layer.hidden)
    return (
        f"products {alone:8.1f} us, {least_alone / alone:6.1%}; all {whole:8.1f} us, {least / whole:6.1%}; "
        f"routing {in_a_graph(routings):.1f} us"
    )


def main() -> None:
    parser = command_line("experts", __doc__)
    parser.add_argument("--layers", nargs="+", type=str.lower, choices=list(LAYERS), default=list(LAYERS))
    parser.add_argument("--formats", nargs="+", type=str.lower, choices=list(FORMATS), help="default: the usual ones")
    parser.add_argument("--tokens", nargs="+", type=positive, default=TOKENS)
    arguments = parser.parse_args()
    require_cuda(parser)
    torch.manual_seed(0)
    bandwidth, speed = ceilings()
    print(f"{torch.cuda.get_device_name()}: copy {bandwidth / 1e3:.0f} GB/s, bf16 product {speed / 1e6:.0f} TFLOP/s")
    a, b = torch.randn(2, 8192, 8192, device="cuda").bfloat16()
    sustained = 2 * 8192**3 / median_microseconds(lambda: a @ b, 200)
    print(f"Over 200 calls, that product has {sustained / 1e6:.0f} TFLOP/s")
    print("Times and their shares of the limit, for the two products and for all of moe_experts")
    for name in arguments.layers:
        for form in arguments.formats or ("bf16", *PUBLISHED[name]):
            tensors = random_layer(LAYERS[name], form)
            for tokens in arguments.tokens:
                line = measure(LAYERS[name], tensors, tokens, bandwidth, speed)
                print(f"{name:15} {form:5} {tokens:5} tokens {line}", flush=True)
            del tensors


if __name__ == "__main__":
    main()
