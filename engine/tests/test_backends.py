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
from trueup_engine.backends.tiling import Chip

CPU = torch.device("cpu")
SPEC = AttentionSpec(8, 2, 64, 64, 16, torch.bfloat16, torch.bfloat16, CPU, 0.125)
H100 = TritonBackend(Chip(132, 232448))


def ragged(q_lens, kv_lens, tokens=None, columns=4096):
    table = np.broadcast_to(np.zeros(1, np.int32), (len(q_lens), columns))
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


@pytest.mark.parametrize(("q_heads", "kv_heads"), [(32, 8), (7, 1), (128, 1), (40, 40)])
def test_static_work_fits_its_buffers_and_covers_each_key_once(q_heads, kv_heads):
    spec, rng = replace(SPEC, q_heads=q_heads, kv_heads=kv_heads), np.random.default_rng(0)
    for requests, tokens, columns in [(1, 1, 4096), (70, 70, 512), (600, 600, 9), (5, 300, 4096), (40, 90, 20)]:
        buffers = Buffers(CPU, static=True)
        for _ in range(12):
            q_lens = rng.multinomial(
                rng.choice([tokens, tokens // 2]), rng.dirichlet([rng.choice([0.1, 9])] * requests)
            )
            kv_lens = q_lens + (rng.random(requests) ** rng.choice([0, 1, 9]) * (columns * 16 - q_lens)).astype(int)
            plan = H100.plan(spec, ragged(q_lens, kv_lens, tokens, columns), buffers)
            highs = np.repeat(plan.highs.numpy(), q_heads // kv_heads)
            keys_read = np.zeros_like(highs)
            for launch in plan.launches:
                for _, first, rows, start, stop, _, partial, *_ in launch.items.tolist():
                    keys_read[first : first + rows] += (highs[first : first + rows].clip(max=stop) - start).clip(min=0)
                    assert partial + rows <= len(launch.partial_out) or partial < 0
            assert np.array_equal(keys_read, highs)


def test_one_long_request_is_spread_over_the_chip():
    (launch,) = H100.plan(SPEC, ragged([1] * 64, [512] * 63 + [65536]), Buffers(CPU)).launches
    spans = launch.items[:, 4] - launch.items[:, 3]
    assert spans.max() <= 2 * spans.sum() * SPEC.kv_heads / (132 * launch.tiling.programs)
