import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from trueup_engine.backends import (
    AttentionSpec,
    Buffers,
    FunctionBackend,
    Ragged,
    as_function,
    backend_names,
    default_backend,
    load_backend,
    portable,
)
from trueup_engine.backends.flash import TritonBackend
from trueup_engine.backends.sharing import shared_spans
from trueup_engine.backends.tiling import Chip
from trueup_engine.runs import enumerate_runs

CPU = torch.device("cpu")
SPEC = AttentionSpec(8, 2, 64, 64, 16, torch.bfloat16, torch.bfloat16, CPU, 0.125)
H100 = TritonBackend(Chip(132, 232448))


def ragged(q_lens, kv_lens, tokens=None, columns=4096):
    table = np.arange(len(q_lens) * columns, dtype=np.int32).reshape(-1, columns)
    return Ragged(np.int32(q_lens), np.int32(kv_lens), table, int(sum(q_lens)) if tokens is None else tokens)


def windowed(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=None):
    return q


def test_names():
    assert backend_names()[:2] == ["torch", "triton"]
    assert [default_backend(device) for device in (CPU, "cuda:1", "npu")] == ["torch", "triton", "ascend"]
    with pytest.raises(ValueError, match="unknown backend 'trition'; choose from torch, triton"):
        load_backend("trition")


def test_another_package_registers_a_function(tmp_path, monkeypatch):
    (tmp_path / "other_kernels.py").write_text("def f(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale): ...")
    (info := tmp_path / "other-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[trueup.backends]\nmine = other_kernels:f\ntorch = other_kernels:f\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_backend("mine").unsupported(replace(SPEC, window=4)) == ["mine has no parameter 'window'"]
    assert isinstance(load_backend("torch"), portable.TorchBackend)


def test_a_function_supports_what_it_names():
    backend = FunctionBackend(windowed)
    assert backend.unsupported(replace(SPEC, window=4)) == []
    assert len(backend.unsupported(replace(SPEC, causal=False, kv_dtype=torch.float8_e5m2))) == 3
    q, cache, one = torch.ones(1, 2, 4), torch.ones(1, 1, 1, 4), torch.ones(1, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="windowed has no parameter 'softcap'"):
        as_function(backend)(q, cache, cache, one[None] - 1, one, one, 1.0, softcap=3.0)
    with pytest.raises(ValueError, match="must take q, k_cache"):
        FunctionBackend(lambda q, k, v: q)


@pytest.mark.parametrize(("name", "tile_elements"), [("torch", 1 << 20), ("torch", 1 << 12), ("function", 1 << 20)])
def test_static_buffers_and_padding(name, tile_elements, monkeypatch):
    monkeypatch.setattr(portable, "CPU_TILE_ELEMENTS", tile_elements)
    monkeypatch.setattr(portable, "KEPT_ELEMENTS", tile_elements)
    monkeypatch.setattr(sys, "argv", ["", name, "cpu"])
    runpy.run_path(str(Path(__file__).parent / "programs" / "replay_backend.py"))


@pytest.mark.parametrize("backend", [load_backend("torch"), H100], ids=["torch", "triton"])
def test_bad_input_is_named(backend):
    for batch, message in [
        (ragged([1, 5], [4, 4]), "request 1 has more queries than keys"),
        (ragged([1], [33], columns=2), "request 0 has more keys than its row of the page table holds"),
        (ragged([3], [3], tokens=2), "q_lens add up to 3, but q has 2 tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            backend.plan(SPEC, batch, Buffers(CPU))
    for changes in ({"kv_heads": 3}, {"window": 0}, {"causal": False, "chunk": 8}, {"dtype": torch.float64}):
        assert len(backend.unsupported(replace(SPEC, **changes))) == 1


def assert_each_key_is_read_once(plan, batch, group):
    """From its own request's pages, and into a partial result that its own row's merge reads."""
    owners = enumerate_runs(batch.q_lens * group)[0]
    highs = np.repeat(plan.highs.numpy(), group)[: len(owners)]
    keys_read, writers = np.zeros_like(highs), np.full(len(plan.partial_out), -1)
    for launch in plan.launches:
        for request, first, count, start, stop, _, piece, split, _ in launch.items[launch.items[:, 2] > 0].tolist():
            assert start < stop <= batch.kv_lens[request]
            rows = np.arange(first, first + count)
            if piece >= 0:
                rows, partials = plan.pieces[piece : piece + count].numpy().T
                size = launch.tiling.segment
                for segment in range((stop - 1) // size - start // size + 1 if size else 1):
                    assert (writers[partials + split + segment] == -1).all()
                    writers[partials + split + segment] = rows
                pages = batch.page_table[:, start // 16 : -(-stop // 16)]
                assert (pages[np.unique(owners[rows])] == pages[request]).all()
            keys_read[rows] += (highs[rows].clip(max=stop) - start).clip(min=0)
    assert np.array_equal(keys_read, highs)
    rows, _, counts = plan.merges.numpy().T
    assert np.array_equal(writers[writers >= 0], np.repeat(rows, counts))


@pytest.mark.parametrize("backend", [H100, H100.deterministic()], ids=["fast", "deterministic"])
@pytest.mark.parametrize(("q_heads", "kv_heads"), [(32, 8), (7, 1), (128, 1), (40, 40)])
def test_static_work_fits_its_buffers_and_covers_each_key_once(backend, q_heads, kv_heads):
    spec, rng = replace(SPEC, q_heads=q_heads, kv_heads=kv_heads), np.random.default_rng(0)
    for requests, tokens, columns in [(1, 1, 4096), (70, 70, 512), (600, 600, 9), (5, 300, 4096), (40, 90, 20)]:
        buffers = Buffers(CPU, static=True)
        for _ in range(12):
            q_lens = rng.multinomial(
                rng.choice([tokens, tokens // 2]), rng.dirichlet([rng.choice([0.1, 9])] * requests)
            )
            kv_lens = q_lens + (rng.random(requests) ** rng.choice([0, 1, 9]) * (columns * 16 - q_lens)).astype(int)
            batch = ragged(q_lens, kv_lens, tokens, columns)
            for request in range(1, rng.choice([1, requests, requests])):  # a random tree of prefixes
                pages = rng.integers(columns + 1)
                batch.page_table[request, :pages] = batch.page_table[rng.integers(request), :pages]
            assert_each_key_is_read_once(backend.plan(spec, batch, buffers), batch, q_heads // kv_heads)


def test_shared_prefixes_are_found_in_any_order_of_requests():
    table = ragged([1] * 12, [1] * 12, columns=200).page_table
    table[:9, :100], table[:4, 100:150], table[9:11, :3] = table[0, :100], table[0, 100:150], table[9, :3]
    shareable, order = np.array([3200] * 8 + [0] + [3200] * 3), np.random.default_rng(0).permutation(12)
    spans = shared_spans(table[order], 16, shareable[order], reads=lambda requests: 1)
    found = [(sorted(order[span.requests]), span.start, span.stop) for span in spans]
    assert found == [(list(range(8)), 0, 1600), (list(range(4)), 1600, 2400)]


@pytest.mark.parametrize(("static", "group", "tiles"), [(False, 4, 2), (True, 4, 16), (True, 16, 8)])
def test_a_shared_prefix_is_read_once_for_each_tile(static, group, tiles):
    batch = ragged([1] * 64, [8192 + 100] * 64, columns=1024)
    batch.page_table[:, :512] = batch.page_table[0, :512]
    plan = H100.plan(replace(SPEC, q_heads=2 * group), batch, Buffers(CPU, static=static))
    items = torch.cat([launch.items for launch in plan.launches])
    assert (items[:, 4] - items[:, 3]).sum() == tiles * 8192 + 64 * 100


def test_one_long_request_is_spread_over_the_chip():
    (launch,) = H100.plan(SPEC, ragged([1] * 64, [512] * 63 + [65536]), Buffers(CPU)).launches
    spans = launch.items[:, 4] - launch.items[:, 3]
    assert spans.max() <= 2 * spans.sum() * SPEC.kv_heads / (132 * launch.tiling.programs)


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("group", [5, 7, 8])
def test_a_graph_has_tiles_for_nested_prefixes_that_just_overfill_one(group, kv_dtype):
    spec = AttentionSpec(group, 1, 128, 128, 16, torch.bfloat16, kv_dtype, torch.device("cpu"), 1.0)
    for requests in range(2, 40):
        table = np.arange(requests * 28, dtype=np.int32).reshape(requests, 28) + 2
        lengths, buffers = np.ones(requests, np.int32), Buffers(spec.device, static=True)
        unshared = H100.plan(spec, Ragged(lengths, 448 * lengths, table, requests), buffers)
        table[:, :16], table[: requests // 2 + 1, 16:24] = table[0, :16], table[0, 16:24]
        shared = H100.plan(spec, Ragged(lengths, 448 * lengths, table, requests), buffers)
        assert [each.items.shape for each in shared.launches] == [each.items.shape for each in unshared.launches]
