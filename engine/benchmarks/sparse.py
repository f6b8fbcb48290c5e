"""Time DeepSeek V3.2's indexer and sparse attention on a GPU. docs/reference/benchmarks.md gives the method."""

from functools import partial
from typing import Any, NamedTuple

import torch
from _common import command_line, print_header, print_row, require_cuda
from attention import ceilings
from experts import in_a_graph
from torch import Tensor

from trueup_engine.kernels.launchers import sparse as kernels
from trueup_engine.ops import sparse as portable

INDEX_HEADS, INDEX_WIDTH, TOP_K, DK, DV, PAGE_SIZE = 64, 128, 2048, 576, 512, 64
SCALE = 192**-0.5


class Workload(NamedTuple):
    requests: int
    queries: int  # of each
    keys: int
    heads: int


WORKLOADS = (
    Workload(1, 1, 32768, 128),
    Workload(64, 1, 32768, 16),
    Workload(64, 1, 32768, 128),
    Workload(256, 1, 8192, 128),
    Workload(1, 2048, 32768, 128),
)


class Inputs:
    """One data set, in shuffled pages."""

    def __init__(self, load: Workload, device: str = "cuda") -> None:
        normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
        tokens, pages = load.requests * load.queries, load.requests * load.keys // PAGE_SIZE
        token = torch.arange(tokens, dtype=torch.int32, device=device)
        table = torch.randperm(pages, dtype=torch.int32, device=device).view(load.requests, -1)
        self.paging = {"page_table": table, "requests": token // load.queries}
        self.index: dict[str, Any] = self.paging | {
            "q": normal(tokens, INDEX_HEADS, INDEX_WIDTH),
            "weights": normal(tokens, INDEX_HEADS),
            "k_cache": normal(pages, PAGE_SIZE, 1, INDEX_WIDTH),
            "lengths": load.keys - token % load.queries,
            "tree_mask": None,
        }
        self.q, self.cache = normal(tokens, load.heads, DK), normal(pages, PAGE_SIZE, 1, DK)
        self.chosen = self.choose()

    def score(self) -> Tensor:
        return kernels.index_scores(**self.index)

    def choose(self) -> Tensor:
        return kernels.index_topk(**self.index, top_k=TOP_K)

    def attend(self) -> Tensor:
        return kernels.sparse_attention(self.q, self.cache, **self.paging, chosen=self.chosen, scale=SCALE, dv=DV)

    def check(self) -> None:
        """The last token, against torch. `trueup check triton --op` is the sharp check."""
        last = {
            name: each[-1:] if name in ("q", "weights", "requests", "lengths") else each
            for name, each in self.index.items()
        }
        shared = torch.isin(self.chosen[-1], portable.index_topk(**last, top_k=TOP_K)).float().mean()
        paging = last["page_table"], last["requests"]
        right = portable.sparse_attention(self.q[-1:], self.cache, *paging, self.chosen[-1:], SCALE, DV).float()
        error = (self.attend()[-1:] - right).norm() / right.norm()
        if not (shared > 0.99 and error < 0.02):
            raise ArithmeticError(f"the output is wrong: {shared:.1%} of the keys agree, relative error {error:.2g}")


def least_microseconds(load: Workload, bandwidth: float, rate: float) -> tuple[float, float]:
    """Of the scores and of the attention: each key read once, or the arithmetic, whichever takes longer."""
    tokens = load.requests * load.queries
    read = 2 * load.requests * min(load.keys, load.queries * TOP_K) * DK + 2 * tokens * load.heads * (DK + DV)
    pairs = tokens * (load.keys - (load.queries - 1) / 2)
    return (
        max(2 * load.requests * load.keys * INDEX_WIDTH / bandwidth, 2 * pairs * INDEX_HEADS * INDEX_WIDTH / rate),
        max(read / bandwidth, 2 * tokens * TOP_K * load.heads * (DK + DV) / rate),
    )


def main() -> None:
    parser = command_line("sparse", __doc__)
    parser.parse_args()
    require_cuda(parser)
    torch.manual_seed(0)
    bandwidth, rate = ceilings()
    print(f"{torch.cuda.get_device_name()}: copy {bandwidth / 1e3:.0f} GB/s, bf16 product {rate / 1e6:.0f} TFLOP/s\n")
    print_header("Requests x queries, keys, heads", "Scores, µs", "Share", "With top-k, µs", "Attention, µs", "Share")
    for load in WORKLOADS:
        sets = [Inputs(load) for _ in range(2)]
        sets[0].check()
        score, choose, attend = (
            in_a_graph([partial(method, each) for each in sets] * 2)
            for method in (Inputs.score, Inputs.choose, Inputs.attend)
        )
        least = least_microseconds(load, bandwidth, rate)
        figures = (
            f"{score:,.0f}",
            f"{least[0] / score:.0%}",
            f"{choose:,.0f}",
            f"{attend:,.0f}",
            f"{least[1] / attend:.0%}",
        )
        print_row(f"{load.requests} x {load.queries}, {load.keys:,}, {load.heads}", *figures)


if __name__ == "__main__":
    main()
