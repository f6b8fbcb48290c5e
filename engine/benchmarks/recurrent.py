"""Time the scans and their convolution on a GPU, at real layer sizes. docs/reference/benchmarks.md gives the method."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from _common import command_line, print_header, print_row, require_cuda
from attention import BYTES_IN_ROTATION, ceilings
from experts import in_a_graph
from torch import Tensor

from trueup_engine.kernels.ops import TRITON_OPS
from trueup_engine.ops import Ops


class Layer(NamedTuple):
    op: str
    key_heads: int
    heads: int
    dk: int
    dv: int
    per_channel: bool = False


LAYERS = {
    "qwen3-next-80b": Layer("delta_rule", 16, 32, 128, 128),
    "kimi-linear-48b": Layer("delta_rule", 32, 32, 128, 128, per_channel=True),
    "nemotron-h-8b": Layer("mamba2", 8, 128, 128, 64),
    "falcon-h1-3b": Layer("mamba2", 1, 32, 256, 128),
    "convolution": Layer("causal_conv", 16, 32, 128, 128),  # Qwen3-Next's
}
BATCHES = ((1, 1), (16, 1), (128, 1), (1, 8192), (16, 512))  # requests, and tokens of each
MOST_ERROR = 0.02  # relative. `trueup check triton --op` is the sharp check


def random_call(layer: Layer, requests: int, tokens: int, device: str = "cuda") -> dict[str, Any]:
    """The arguments. Each request reads a slot of its own, and writes another."""
    _, key_heads, heads, dk, dv, per_channel = layer
    wide, slots = partial(torch.randn, device=device), torch.arange(2 * requests, dtype=torch.int32, device=device)
    rows = partial(wide, requests * tokens, dtype=torch.bfloat16)
    batch = {"q_lens": slots.new_full([requests], tokens), "single_tokens": tokens == 1}
    batch |= {"read_slots": slots[:requests].clone(), "write_slots": slots[requests:].clone()}
    if layer.op == "causal_conv":
        channels = 2 * key_heads * dk + heads * dv
        weight, state = wide(4, channels).bfloat16().T, wide(2 * requests, 3, channels).bfloat16()
        return batch | {"x": rows(channels), "weight": weight, "state": state}
    gates = (heads, dk) if per_channel else (heads,)
    q, k, v, a = rows(key_heads, dk), rows(key_heads, dk), rows(heads, dv), rows(*gates)
    batch |= {"A_log": wide(heads), "dt_bias": wide(gates) - 3, "state": wide(2 * requests, heads, dv, dk)}
    if layer.op == "mamba2":
        return batch | {"x": v, "dt": a, "B": k, "C": q, "D": wide(heads)}
    return batch | {"q": q, "k": k, "v": v, "a": a, "b": rows(heads), "per_channel": per_channel}


def error_of(op: str, arguments: dict[str, Any]) -> float:
    """Against the portable version, over the output and the states."""
    states = [arguments["state"].clone() for _ in range(2)]
    outs = [
        getattr(ops, op)(**arguments | {"state": state}) for ops, state in zip((TRITON_OPS, Ops()), states, strict=True)
    ]
    return max(float((ours.float() - right).norm() / right.float().norm()) for ours, right in (outs, states))


def measure(layer: Layer, requests: int, tokens: int, bandwidth: float) -> str:
    first, kernel = random_call(layer, requests, tokens), getattr(TRITON_OPS, layer.op)
    if not (error := error_of(layer.op, first)) < MOST_ERROR:
        return f"wrong by {error:.0%}"
    moved = kernel(**first).nbytes + sum(each.nbytes for each in first.values() if isinstance(each, Tensor))
    sets = [first, *(random_call(layer, requests, tokens) for _ in range(min(63, BYTES_IN_ROTATION // moved)))]
    calls: list[Callable[[], object]] = [partial(kernel, **each) for each in sets * -(-4 // len(sets))]
    microseconds = in_a_graph(calls)
    return f"{microseconds:.1f} µs ({moved / bandwidth / microseconds:.0%})"


def main() -> None:
    parser = command_line("recurrent", __doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    names = parser.parse_args().layers
    require_cuda(parser)
    bandwidth, _ = ceilings()
    print(f"{torch.cuda.get_device_name()}, bf16. In brackets: the share of {bandwidth / 1e6:.2f} TB/s.\n")
    print_header("Layer", *(f"{requests} x {tokens}" for requests, tokens in BATCHES))
    for name in names:
        print_row(name, *(measure(LAYERS[name], *batch, bandwidth) for batch in BATCHES))


if __name__ == "__main__":
    main()
