"""Time paged attention on a GPU, beside whichever peers can be imported. docs/performance.md gives the method."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import torch
from _common import command_line, print_header, print_row, require_cuda
from torch import Tensor

from trueup_engine.backends import AttentionSpec, Backend, Buffers, Ragged, load_backend

CALLS_PER_GRAPH, REPLAYS = 8, 15
BYTES_IN_ROTATION = 200 << 20  # four times an H100's L2 cache
Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Workload:
    name: str
    kv_lens: tuple[int, ...]
    queries: int = 1  # per request
    q_heads: int = 32
    kv_heads: int = 8
    dk: int = 128
    dv: int = 128
    page_size: int = 16
    window: int | None = None
    kv_dtype: torch.dtype = torch.bfloat16
    shared: int = 0  # leading keys, in whole pages, that the requests of a group have in common
    groups: int = 1  # of consecutive requests

    @property
    def latent(self) -> bool:
        return self.dk == 576

    def bytes(self) -> int:
        keys = sum(min(length, (self.window or length) + self.queries - 1) for length in self.kv_lens)
        keys -= self.shared * (len(self.kv_lens) - self.groups)
        cache = keys * self.kv_heads * (self.dk if self.latent else self.dk + self.dv) * self.kv_dtype.itemsize
        return cache + len(self.kv_lens) * self.queries * self.q_heads * (self.dk + self.dv) * 2

    def flops(self) -> int:
        seen = (np.array(self.kv_lens)[:, None] - np.arange(self.queries)).clip(max=self.window)
        return 2 * int(seen.sum()) * self.q_heads * (self.dk + self.dv)


HEADLINE = (
    Workload("decode 1 x 32768", (32768,)),
    Workload("decode 16 x 4096", (4096,) * 16),
    Workload("decode 64 x 4096", (4096,) * 64),
    Workload("decode 256 x 1024", (1024,) * 256),
    Workload("decode 63 x 512 + 1 x 65536", (512,) * 63 + (65536,)),
    Workload("decode 64 x 4096, e4m3 cache", (4096,) * 64, kv_dtype=torch.float8_e4m3fn),
    Workload("MLA decode 64 x 4096, 16 heads", (4096,) * 64, q_heads=16, kv_heads=1, dk=576, dv=512),
    Workload("MLA decode 64 x 4096, 128 heads", (4096,) * 64, q_heads=128, kv_heads=1, dk=576, dv=512),
    Workload("prefill 1 x 8192", (8192,), queries=8192),
    Workload("prefill 16 x 1024", (1024,) * 16, queries=1024),
    Workload("extend 8 x 512 on 4096", (4608,) * 8, queries=512),
)
RAGGED = tuple(int(length) for length in np.random.default_rng(0).integers(100, 1140, 128))
OTHER_SHAPES = (
    Workload("decode 1 x 300", (300,)),
    Workload("decode 70 x 3000, group 7", (3000,) * 70, q_heads=28, kv_heads=4),
    Workload("decode 40 x 2000, group 1", (2000,) * 40, kv_heads=32),
    Workload("decode 48 x 5000, group 16, pages of 128", (5000,) * 48, q_heads=64, kv_heads=4, page_size=128),
    Workload("decode 100 x 2000, heads of 64, pages of 1", (2000,) * 100, dk=64, dv=64, page_size=1),
    Workload("decode 24 x 6000, heads of 256", (6000,) * 24, q_heads=16, dk=256, dv=256),
    Workload("prefill 4 x 3000, heads of 64", (3000,) * 4, queries=3000, dk=64, dv=64),
    Workload("prefill 2 x 3000, heads of 256", (3000,) * 2, queries=3000, q_heads=16, dk=256, dv=256),
    Workload("prefill 1 x 8192, window 1024", (8192,), queries=8192, window=1024),
    Workload("prefill 2 x 2048, heads of 96, group 3", (2048,) * 2, queries=2048, q_heads=24, dk=96, dv=96),
    Workload("decode 35 x 1500, heads of 80, pages of 48", (1500,) * 35, dk=80, dv=80, page_size=48),
    Workload("extend 32 x 8 on 4096", (4104,) * 32, queries=8),
    Workload("decode 128 x 100..1140, group 2", RAGGED, q_heads=16),
    Workload("decode 128 x 100..1140, group 2, e4m3 cache", RAGGED, q_heads=16, kv_dtype=torch.float8_e4m3fn),
)
SHARED_PREFIXES = (
    Workload("decode 64 x (8192 shared + 256)", (8448,) * 64, shared=8192),
    Workload("decode 8 x (8192 shared + 256)", (8448,) * 8, shared=8192),
    Workload("decode 256 x (1024 shared + 256)", (1280,) * 256, shared=1024),
    Workload("decode 16 groups of 4 x (2048 shared + 512)", (2560,) * 64, shared=2048, groups=16),
)


class Inputs:
    """One data set on the GPU, in shuffled pages."""

    def __init__(self, load: Workload) -> None:
        self.load, self.scale = load, load.dk**-0.5
        kv_lens = np.array(load.kv_lens, np.int32)
        used = -(-kv_lens // load.page_size)
        table = np.zeros((len(used), used.max()), np.int32)
        table[np.arange(used.max()) < used[:, None]] = torch.randperm(int(used.sum())).numpy()
        prefixes = table.reshape(load.groups, -1, used.max())[..., : load.shared // load.page_size]
        prefixes[:] = prefixes[:, :1].copy()
        self.batch = Ragged(np.full_like(kv_lens, load.queries), kv_lens, table, len(used) * load.queries)
        self.table, self.kv_lens = torch.from_numpy(table).cuda(), torch.from_numpy(kv_lens).cuda()
        self.q_starts = torch.arange(len(used) + 1, dtype=torch.int32, device="cuda") * load.queries
        self.q = torch.randn(self.batch.tokens, load.q_heads, load.dk, device="cuda").bfloat16()
        pool = (int(used.sum()), load.page_size, load.kv_heads)
        self.k = torch.randn(*pool, load.dk, device="cuda").to(load.kv_dtype)
        self.v = self.k[..., : load.dv] if load.latent else torch.randn(*pool, load.dv, device="cuda").to(load.kv_dtype)

    def slots(self, request: int, start: int, stop: int) -> Tensor:
        key = torch.arange(start, stop, device="cuda")
        return self.table[request, key // self.load.page_size].long() * self.load.page_size + key % self.load.page_size

    def error(self, out: Tensor) -> float:
        """The worst relative error against float32, over the first and last query of the first and last request."""
        load, errors = self.load, []
        for request in (0, len(load.kv_lens) - 1):
            for query in (0, load.queries - 1):
                stop, token = load.kv_lens[request] - load.queries + query + 1, request * load.queries + query
                slots = self.slots(request, max(0, stop - (load.window or stop)), stop)
                k, v = (cache.flatten(0, 1)[slots].float().transpose(0, 1) for cache in (self.k, self.v))
                q = self.q[token].float().view(load.kv_heads, -1, load.dk)
                expected = ((q @ k.mT * self.scale).softmax(-1) @ v).flatten(0, 1)
                errors.append((out[token] - expected).norm() / expected.norm())
        return float(torch.stack(errors).max())

    def spec(self) -> AttentionSpec:
        load = self.load
        shape = (load.q_heads, load.kv_heads, load.dk, load.dv, load.page_size)
        return AttentionSpec(*shape, self.q.dtype, load.kv_dtype, self.q.device, self.scale, window=load.window)


def ours(x: Inputs, backend: Backend | None = None) -> Call:
    """As the engine runs it: decoding with the padded grids of static buffers, and the rest without."""
    backend = backend or load_backend("triton")
    plan = backend.plan(x.spec(), x.batch, Buffers(x.q.device, static=x.load.queries == 1))
    return lambda: backend.run(plan, x.q, x.k, x.v)[0]


def deterministic(x: Inputs) -> Call:
    return ours(x, load_backend("triton").deterministic())


def sglang(x: Inputs) -> Call:
    load, requests = x.load, len(x.load.kv_lens)
    k, v, out = x.k.flatten(0, 1), x.v.flatten(0, 1), x.q.new_empty(len(x.q), load.q_heads, load.dv)
    cached = [length if load.queries == 1 else length - load.queries for length in load.kv_lens]
    starts = torch.tensor(np.cumsum([0, *cached]), dtype=torch.int32, device="cuda")
    slots = torch.cat([x.slots(request, 0, length) for request, length in enumerate(cached)])
    if load.queries == 1:
        decode = import_module("sglang.kernels.ops.attention.decode_attention").decode_attention_fwd
        most = 256 if load.latent else 8  # its own limits, under which its own heuristic chooses
        splits = torch.empty_like(x.kv_lens)
        import_module("sglang.kernels.ops.attention.metadata").get_num_kv_splits_triton[(1,)](
            splits, x.kv_lens, requests, 1, load.q_heads, load.kv_heads, most,
            torch.cuda.get_device_properties().multi_processor_count, MAX_NUM_SEQ=256,
        )  # fmt: skip
        parts = torch.empty(requests, load.q_heads, most, load.dv, device="cuda")
        rest = (parts, parts[..., 0].contiguous(), splits, most, x.scale, 1.0, 1.0)
        return lambda: decode(x.q, k, v, out, starts, slots, *rest, has_mla=load.latent) or out
    extend = import_module("sglang.kernels.ops.attention.extend_attention").extend_attention_fwd
    new = torch.cat([x.slots(request, length, length + load.queries) for request, length in enumerate(cached)])
    arguments = (x.q, k[new], v[new], out, k, v, x.q_starts, starts, slots, None, True, None, load.queries, 1.0, 1.0)
    return lambda: extend(*arguments, x.scale, sliding_window_size=(load.window or 0) - 1) or out


def fa3(x: Inputs) -> Call:
    import_module("vllm.vllm_flash_attn._vllm_fa3_C")
    attend = import_module("vllm.vllm_flash_attn.flash_attn_interface").flash_attn_varlen_func
    load, q, k = x.load, x.q, x.k
    options = {"causal": True, "softmax_scale": x.scale, "window_size": load.window and [load.window - 1, 0]}
    if load.latent:
        q, k, options["q_v"] = q[..., load.dv :], k[..., load.dv :], q[..., : load.dv]
    if load.kv_dtype.itemsize == 1:
        q, ones = q.to(load.kv_dtype), torch.ones(len(load.kv_lens), load.kv_heads, device="cuda")
        options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), ones)
    arguments = (q, k, x.v, load.queries, x.q_starts, max(load.kv_lens))
    return lambda: attend(*arguments, seqused_k=x.kv_lens, block_table=x.table, fa_version=3, **options)


def flashinfer(x: Inputs) -> Call:
    """Its paged decode on tensor cores, which keeps bf16 queries beside an fp8 cache. It chooses its own splits."""
    load = x.load
    if load.queries > 1 or load.latent:
        raise NotImplementedError
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper
    decoder, used = wrapper(workspace, use_tensor_cores=True, backend="fa2"), -(-x.kv_lens // load.page_size)
    decoder.plan(
        torch.nn.functional.pad(used.cumsum(0), (1, 0)).int(),
        x.table[torch.arange(x.table.shape[1], device="cuda") < used[:, None]],
        (x.kv_lens - 1) % load.page_size + 1,
        load.q_heads, load.kv_heads, load.dk, load.page_size,
        sm_scale=x.scale, q_data_type=x.q.dtype, kv_data_type=load.kv_dtype,
    )  # fmt: skip
    return lambda: decoder.run(x.q, (x.k, x.v))


def cascade(x: Inputs) -> Call:
    """FlashInfer's two levels, which must be told the groups. Its FA2 kernels pack a group's heads and split keys."""
    library, load = import_module("flashinfer"), x.load
    columns, size = load.shared // load.page_size, len(load.kv_lens) // load.groups
    workspace, levels = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda"), []
    for table, queries in ((x.table[::size, :columns], size), (x.table[:, columns:], 1)):  # all in whole pages
        count = torch.arange(len(table) + 1, dtype=torch.int32, device="cuda")
        levels.append(library.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2"))
        levels[-1].plan(
            count * queries, count * table.shape[1], table.flatten(), torch.full_like(count[1:], load.page_size),
            load.q_heads, load.kv_heads, load.dk, load.page_size, sm_scale=x.scale, q_data_type=x.q.dtype,
        )  # fmt: skip

    def call() -> Tensor:
        shared, own = (level.run(x.q, (x.k, x.v), return_lse=True) for level in levels)
        library.merge_state_in_place(*own, *shared)
        return own[0]

    return call


TITLES = {
    deterministic: "Deterministic",
    sglang: "SGLang Triton",
    fa3: "FA3",
    flashinfer: "FlashInfer",
    cascade: "FlashInfer cascade",
}


def median_microseconds(call: Callable[[], object], replays: int = REPLAYS) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    call()
    for event in events[:-1]:
        event.record()
        call()
    events[-1].record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def data_sets(load: Workload) -> list[Inputs]:
    return [Inputs(load) for _ in range(min(CALLS_PER_GRAPH, -(-BYTES_IN_ROTATION // load.bytes())))]


def measure(prepare: Callable[[Inputs], Call], sets: list[Inputs]) -> tuple[float, float]:
    """Microseconds per call, and the relative error."""
    calls = [prepare(inputs) for inputs in sets]
    error = sets[0].error(calls[0]())
    if not error < 0.1:
        raise ArithmeticError(f"the output is wrong: relative error {error:.2g}")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(CALLS_PER_GRAPH):
            calls[index % len(calls)]()
    time.sleep(0.2)  # a chip that is still at its power limit would charge this kernel for the last one
    return median_microseconds(graph.replay) / CALLS_PER_GRAPH, error


def ceilings() -> tuple[float, float]:
    """Bytes of a copy (read and written) and FLOPs of a bf16 matrix product, per microsecond."""
    source, target = torch.zeros(2, 1 << 30, dtype=torch.uint8, device="cuda")
    a, b = torch.randn(2, 8192, 8192, device="cuda").bfloat16()
    return 2**31 / median_microseconds(lambda: target.copy_(source)), 2 * 8192**3 / median_microseconds(lambda: a @ b)


def main() -> None:
    parser = command_line("attention", __doc__)
    tables = parser.add_mutually_exclusive_group()
    tables.add_argument("--other-shapes", action="store_true", help="time other head, group and page sizes")
    tables.add_argument("--shared-prefixes", action="store_true", help="time requests that share their first pages")
    parser.add_argument("--match", default="", help="only workloads with this text in their name")
    arguments = parser.parse_args()
    require_cuda(parser)
    torch.manual_seed(0)
    bandwidth, rate = ceilings()
    print(f"{torch.cuda.get_device_name()}: copy {bandwidth / 1e3:.0f} GB/s, bf16 product {rate / 1e6:.0f} TFLOP/s\n")
    loads = SHARED_PREFIXES if arguments.shared_prefixes else OTHER_SHAPES if arguments.other_shapes else HEADLINE
    others = [sglang, fa3, cascade if arguments.shared_prefixes else deterministic]
    if loads is HEADLINE:  # elsewhere it would compile a module for each shape
        others.insert(2, flashinfer)
    print_header("Workload", "trueup, µs", "Share of limit", *(f"{TITLES[other]}, µs" for other in others))
    ratios: dict[str, list[float]] = {}
    for load in loads:
        if arguments.match not in load.name:
            continue
        sets, cells = data_sets(load), []
        for prepare in (ours, *others):
            try:
                took, error = measure(prepare, sets)
            except (ImportError, NotImplementedError) as absence:
                cells.append("not installed" if isinstance(absence, ImportError) else "")
                continue
            cells.append(f"{took:.{int(took < 100)}f}" + (f" (error {error:.0e})" if error > 0.01 else ""))
            if prepare is ours:
                own = took
                cells.append(f"{max(load.bytes() / bandwidth, load.flops() / rate) / took:.0%}")
            else:
                ratios.setdefault(prepare.__name__, []).append(took / own)
        print_row(load.name, *cells)
    for peer, values in ratios.items():
        print(f"\n{statistics.geometric_mean(values):.2f}x the speed of {peer} (geometric mean)")


if __name__ == "__main__":
    main()
