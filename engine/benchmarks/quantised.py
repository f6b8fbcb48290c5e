"""Time products with quantised weights on a GPU. docs/reference/quantisation.md gives the method."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from _common import command_line, positive, print_header, print_row, require_cuda
from attention import BYTES_IN_ROTATION, ceilings, median_microseconds
from torch import Tensor

from trueup_engine.kernels.launchers.quantised import quantised_linear
from trueup_engine.ops.quantised import BITS, LANES, QuantisedMatrix

# The encoding, the group and the scales' dtype.
FORMATS = {
    "fp8 blocks": ("e4m3", 128, torch.float32),
    "fp8 channels": ("e4m3", None, torch.float32),
    "int8 blocks": ("int8", 128, torch.float32),
    "int4 groups": ("uint4", 128, torch.float16),
    "MXFP4": ("e2m1", 32, torch.uint8),
}
# The outputs and inputs of qkv_proj, o_proj, gate_up_proj and down_proj.
LAYERS = {
    "Llama-3-8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    "Qwen3-32B": ((10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)),
    "Llama-3-70B": ((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
}
CALLS_PER_GRAPH = 4  # at the least


def random_matrix(name: str, rows: int, columns: int) -> QuantisedMatrix:
    encoding, group, dtype = FORMATS[name]
    shape = columns * BITS[encoding] // (16 * LANES), rows, LANES
    words = torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16, device="cuda")
    if encoding == "e4m3":
        words &= ~0x0808  # no NaN
    scales = torch.rand(columns // (group or columns), rows, device="cuda")
    zeros = (scales * 16).byte().flip(0) if encoding == "uint4" else None
    scales = 118 + 3 * scales if dtype == torch.uint8 else (1 + scales) / 1000
    return QuantisedMatrix(words, scales.to(dtype), zeros, encoding, group or columns, columns)


def in_rotation(weight: QuantisedMatrix) -> list[QuantisedMatrix]:
    """So many copies that none stays in the L2 cache."""
    copies = range(-(-BYTES_IN_ROTATION // weight.nbytes))
    return [replace(weight, words=weight.words.clone(), scales=weight.scales.clone()) for _ in copies]


def check(out: Tensor, x: Tensor, weight: QuantisedMatrix) -> None:
    some = slice(None, None, 61)
    expected = x.float() @ weight.take_rows(some).dequantised(torch.float32).T
    if not (error := float((out[:, some] - expected).norm() / expected.norm())) < 0.005:
        raise ArithmeticError(f"the output is wrong: relative error {error:.2g}")


def microseconds(calls: Sequence[Callable[[], Tensor]], rest: float = 0.0) -> float:
    graph, count = torch.cuda.CUDAGraph(), max(CALLS_PER_GRAPH, len(calls))
    with torch.cuda.graph(graph):
        for index in range(count):
            calls[index % len(calls)]()
    time.sleep(rest)
    return median_microseconds(graph.replay, 5) / count


def measure(copies: list[QuantisedMatrix], tokens: int, bandwidth: float, rate: float) -> tuple[float, float]:
    """The time and its limit."""
    weight = copies[0]
    rows, columns = weight.shape
    x = torch.randn(tokens, columns, device="cuda").bfloat16()
    check(quantised_linear(x, **weight.arguments), x, weight)
    moved, computed = (weight.nbytes + 2 * tokens * (rows + columns)) / bandwidth, 2 * tokens * rows * columns / rate
    # A chip that is still at its power limit would charge this kernel for the last one.
    calls = [partial(quantised_linear, x, **each.arguments) for each in copies[: 1 if tokens > 1024 else None]]
    return microseconds(calls, 0.05 * (tokens > 1024)), max(moved, computed)


def main() -> None:
    parser = command_line("quantised", __doc__)
    parser.add_argument("--tokens", type=positive, nargs="+", default=[1, 16, 128, 4096])
    counts = parser.parse_args().tokens
    require_cuda(parser)
    bandwidth, rate = ceilings()
    print(f"{torch.cuda.get_device_name()}: copy {bandwidth / 1e6:.2f} TB/s, bf16 matmul {rate / 1e6:.0f} TFLOP/s")
    print("Microseconds for a layer's four projections, their share of the limit, and (each one's share)\n")
    print_header("Format", "Layer", *(f"{count} tokens" for count in counts))
    for name in FORMATS:
        for model, shapes in LAYERS.items():
            matrices = [in_rotation(random_matrix(name, *shape)) for shape in shapes]
            cells = []
            for tokens in counts:
                times, limits = zip(*(measure(copies, tokens, bandwidth, rate) for copies in matrices), strict=True)
                each = " ".join(f"{100 * limit / took:.0f}" for took, limit in zip(times, limits, strict=True))
                cells.append(f"{sum(times):.0f}, {sum(limits) / sum(times):.0%} ({each})")
            print_row(name, model, *cells)


if __name__ == "__main__":
    main()
