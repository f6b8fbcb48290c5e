"""Plan large, small and large batches into the same static buffers, and run each as the engine would replay it.

For `triton`, also batches that share prefixes, and the deterministic variant.

Usage: python replay_backend.py BACKEND cpu|cuda
"""

import sys
from dataclasses import replace

import numpy as np
import torch

from trueup.budgets.attention import expected_attention
from trueup_engine.backends import AttentionSpec, Buffers, FunctionBackend, Ragged, as_function, load_backend
from trueup_engine.backends.flash import TritonBackend
from trueup_engine.backends.tiling import Chip
from trueup_engine.ops import portable
from trueup_reference.softmax_attention import Options

NAME, DEVICE = sys.argv[1], torch.device(sys.argv[2])
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
NAMES = {BF16: "bf16", E4M3: "e4m3", torch.float32: "fp32"}
COLUMNS = 60
PLAIN = AttentionSpec(8, 2, 128, 128, 12, BF16, BF16, DEVICE, 0.1, return_lse=True)
# Each step is (q_lens, kv_lens), and then any (first request, end, pages) that share their first pages.
DECODE = [([1, 1, 1], [700, 65, 1]), ([1, 0, 0], [3, 0, 0]), ([0, 0, 0], [0, 0, 0]), ([2, 0, 1], [130, 9, 720])]
MIXED = [([40, 1, 3], [600, 300, 3]), ([2, 0, 0], [2, 0, 0]), ([1, 37, 5], [513, 37, 700])]
LAYERS = [
    (PLAIN, DECODE),
    (replace(PLAIN, scale=-0.1, window=530, has_sinks=True), MIXED),
    (replace(PLAIN, q_heads=7, kv_heads=1, kv_dtype=E4M3, has_kv_scales=True, softcap=2.0, chunk=512), MIXED),
    (replace(PLAIN, q_heads=2, kv_heads=1, dk=192, dv=80, has_tree_mask=True, window=4), MIXED),
    (replace(PLAIN, q_heads=32, kv_heads=1, dk=576, dv=512), DECODE),
    (replace(PLAIN, kv_heads=1, dk=40, dv=24, dtype=torch.float32, kv_dtype=torch.float32, causal=False), DECODE),
]
NESTED = ([1] * 6, [620, 640, 613, 400, 410, 30], (0, 5, 30), (0, 3, 51))
APART = ([1, 1, 0, 1, 1, 1], [560, 553, 560, 300, 289, 290], (0, 3, 46), (3, 6, 24))
REGROUPING = [([1] * 6, [300, 9, 1, 20, 140, 130]), NESTED, APART, ([1, 0, 0, 0, 0, 0], [140, 0, 0, 0, 0, 0])]
DRAFTS = [([2, 3, 4, 1, 30, 2], [400, 420, 430, 397, 440, 620], (0, 6, 33))]
SHARING = [
    (replace(PLAIN, kv_heads=1, q_heads=4, has_sinks=True), REGROUPING),
    (replace(PLAIN, q_heads=14, kv_dtype=E4M3, has_kv_scales=True, softcap=2.0, window=630), [NESTED]),
    (replace(PLAIN, kv_heads=1, q_heads=3, dk=64, dv=64, has_tree_mask=True, chunk=512), DRAFTS),
    (replace(PLAIN, kv_heads=1, q_heads=16, dk=576, dv=512), [([1] * 8, [200] * 8, (0, 8, 16))]),
]
INVARIANT = [
    replace(PLAIN, kv_heads=1, q_heads=3, has_sinks=True, window=600),
    replace(PLAIN, kv_heads=1, q_heads=2, dk=64, dv=64, kv_dtype=E4M3, softcap=2.0),
]
if DEVICE.type == "cuda":
    INVARIANT += [PLAIN, replace(PLAIN, kv_dtype=E4M3, chunk=700), LAYERS[4][0], replace(LAYERS[5][0], causal=True)]


def refill(spec, step, q, k, v):
    """New contents on new pages, with NaN in every other slot. The batch, and each request's keys and values."""
    q_lens, kv_lens = np.array(step[:2], np.int32)
    table = torch.randperm(len(k)).view(-1, COLUMNS)
    for first, end, pages in step[2:]:
        table[first:end, :pages] = table[first, :pages].clone()
    q.normal_()
    sequences = [[] for _ in kv_lens]
    for cache in (v, k):  # v may be a view of k
        fresh = torch.full(cache.shape, torch.nan)
        for pages, length in zip(table, kv_lens, strict=True):
            key = torch.arange(length)
            fresh[pages[key // spec.page_size], key % spec.page_size] = torch.randn(length, *cache.shape[2:])
        cache.copy_(fresh)
    for sequence, pages, length in zip(sequences, table, kv_lens, strict=True):
        sequence += [cache.cpu().double()[pages].flatten(0, 1)[:length].numpy() for cache in (k, v)]
    tree = np.zeros((len(q), 40), bool)
    for token, nth in enumerate(nth for length in q_lens for nth in range(length)):
        tree[token] = nth > 0 and tree[token - nth + (nth - 1) // 2]
        tree[token, nth] = True
    return Ragged(q_lens, kv_lens, table.int().numpy(), len(q), tree if spec.has_tree_mask else None), sequences


def recorded(run):
    """A function that gives the results of `run` on the current contents of its tensors."""
    if DEVICE.type == "cpu":
        return run
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()
    return lambda: graph.replay() or results


def tensors(spec, tokens, pages):
    q = torch.empty(tokens, spec.q_heads, spec.dk, dtype=spec.dtype, device=DEVICE)
    pool = (pages, spec.page_size, spec.kv_heads)
    k, v = (torch.empty(*pool, width, dtype=spec.kv_dtype, device=DEVICE) for width in (spec.dk, spec.dv))
    return q, k, k[..., :512] if spec.dk == 576 else v


def keys_read(plan):
    return sum(int((launch.items[:, 4] - launch.items[:, 3]).sum()) for launch in plan.launches)


def check_replay(backend, spec, steps, static=True):
    q, k, v = tensors(spec, max(sum(step[0]) for step in steps), len(steps[0][0]) * COLUMNS)
    per_head = {"sinks": torch.randn(spec.q_heads) + 5} if spec.has_sinks else {}
    if spec.has_kv_scales:
        per_head |= {name: torch.rand(spec.kv_heads) + 0.5 for name in ("k_scale", "v_scale")}
    on_device = {name: tensor.to(DEVICE) for name, tensor in per_head.items()}
    buffers, replay = Buffers(DEVICE, static=static), None
    for step in steps:
        batch, sequences = refill(spec, step, q, k, v)
        plan = backend.plan(spec, batch, buffers)
        assert not step[2:] or keys_read(plan) < sum(step[1]), "a shared prefix is read for each request"
        if replay is None or not (static and backend.capturable):
            replay = recorded(lambda plan=plan: backend.run(plan, q, k, v, **on_device))
        results = [tensor.cpu().double().numpy() for tensor in replay()]
        for end, count, (keys, values) in zip(batch.q_lens.cumsum(), batch.q_lens, sequences, strict=True):
            own = slice(end - count, end)
            options = Options(
                *(spec.scale, spec.causal, spec.window, spec.chunk, spec.softcap),
                tree_mask=batch.tree_mask[own, :count] if spec.has_tree_mask else None,
                **{name: tensor.numpy() for name, tensor in per_head.items()},
            )
            queries = q[own].cpu().double().numpy()
            answers = expected_attention(queries, keys, values, options, NAMES[spec.dtype], NAMES[spec.kv_dtype])
            for answer, result in zip(answers, results, strict=True):
                assert answer.used(result[own]).max(initial=0) <= 1, (spec, step)


def check_invariance(backend, spec, length):
    """The last tokens of one sequence: prefilled at once, in chunks, decoded alone, and beside other requests."""
    columns, tokens = -(-length // spec.page_size), 400 if DEVICE.type == "cuda" else 70
    q, k, v = tensors(spec, tokens, columns)
    for tensor in (q, v, k):
        tensor.copy_(torch.randn(tensor.shape))
    sinks = torch.randn(spec.q_heads, device=DEVICE) + 5 if spec.has_sinks else None
    pages, merged = torch.randperm(columns).int().numpy(), set()

    def results(chunks, static=False, backend=backend):
        rows = torch.cat([torch.arange(first, end) for first, end in chunks]).to(DEVICE)
        first, end = np.int32(chunks).T
        batch = Ragged(end - first, length - tokens + end, np.tile(pages, (len(chunks), 1)), len(rows))
        plan, queries = backend.plan(spec, batch, Buffers(DEVICE, static=static)), q[rows]
        merged.add(bool(plan.merges.any()))
        return rows, recorded(lambda: backend.run(plan, queries, k, v, sinks))()

    unsplit = TritonBackend(replace(backend.chip or Chip.of(DEVICE), multiprocessors=0)).deterministic()
    _, whole = results([(0, tokens)], backend=unsplit)
    singles = [(token, token + 1) for token in range(3, tokens, 11)]
    for chunks, static in [([(0, 29), (29, 31), (31, tokens)], False), (singles[-1:], True), (singles, True)]:
        rows, parts = results(chunks, static)
        for part, expected in zip(parts, whole, strict=True):
            assert torch.equal(part, expected[rows]), (spec, chunks)
    rows, parts = results([(0, tokens)] * 20 if DEVICE.type == "cuda" else singles * 2)
    assert all(torch.equal(part, expected[rows]) for part, expected in zip(parts, whole, strict=True)), spec
    assert merged == {False, True}, "segments must be joined by each of the two kernels"


def check_cache_write(ops):
    for dtype in (BF16, E4M3, torch.float8_e5m2):
        k, v = (torch.randn(9, 3, 104) * 30000 ** torch.rand(9, 3, 104) * 9).to(DEVICE, BF16).split([80, 24], -1)
        scales, slots = torch.rand(2, 3, device=DEVICE) + 0.5, torch.randperm(20, device=DEVICE)[:9]
        pools = [torch.zeros(4, 5, 3, 104, dtype=dtype, device=DEVICE) for _ in range(2)]
        for write, pool in zip((ops.cache_write, portable.cache_write), pools, strict=True):
            write(k, v, *pool.split([80, 24], -1), slots, *scales)
        assert torch.equal(*(pool.float() for pool in pools)), dtype


def check_merge_states(ops):
    outs, lses = torch.randn(2, 30, 3, 80, device=DEVICE), torch.randn(2, 30, 3, device=DEVICE) * 50
    lses[0, :9], lses[1, 5:14] = -torch.inf, torch.inf
    outs[lses.isinf()] = torch.nan
    states = (outs[0], lses[0], outs[1], lses[1])
    torch.testing.assert_close(ops.merge_states(*states), portable.merge_states(*states))


torch.manual_seed(0)
chosen = FunctionBackend(as_function(load_backend("torch"))) if NAME == "function" else load_backend(NAME)
check_replay(chosen, *LAYERS[1])
if (NAME, DEVICE.type) == ("triton", "cpu"):
    chosen = TritonBackend(Chip(4, 232448))  # a GPU's tiles and splits, which the interpreter would not choose
for layer in LAYERS:
    check_replay(chosen, *layer)
if NAME == "triton":
    check_cache_write(chosen.ops)
    check_merge_states(chosen.ops)
    for layer in SHARING:
        check_replay(chosen, *layer)
    check_replay(chosen, *SHARING[-1], static=False)
    for layer in LAYERS[1:4]:
        check_replay(chosen.deterministic(), layer[0], layer[1][2:])
    for spec in INVARIANT:
        check_invariance(chosen.deterministic(), spec, 1060)
