"""The engine against the reference. float32 rounding moves these logits by 2e-5, a logic fault by about 1."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from trueup.tiny import write_tiny
from trueup_engine import Engine, Trace
from trueup_engine.backends import as_function, load_backend
from trueup_engine.backends.portable import TorchBackend
from trueup_engine.ops import portable
from trueup_engine.ops.packing import pack_weight
from trueup_reference import load_model

ROUNDING = 2e-4
KEEP = {"max_tokens": 12, "ignore_eos": True, "logits_from": 0}
ORIGINAL = {"original_max_position_embeddings": 32}


def old_rope(scaling):
    return {"rope_parameters": ..., "rope_theta": 300, "rope_scaling": scaling}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("llama", old_rope(None)),
        ("llama", old_rope({"type": "linear", "factor": 3})),
        ("llama", old_rope({"rope_type": "yarn", "factor": 4.0, **ORIGINAL})),
        ("qwen3", old_rope({"type": "yarn", "factor": 4, "mscale": 2, "mscale_all_dim": 0.5, **ORIGINAL})),
        ("qwen3", old_rope({"type": "yarn", "factor": 4, "truncate": False, "beta_fast": 3, **ORIGINAL})),
        ("llama", {"partial_rotary_factor": 0.5, "hidden_act": "gelu", "dtype": "bfloat16"}),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2, "hidden_act": "gelu_pytorch_tanh"}),
        ("qwen2", {"use_sliding_window": False}),
    ],
)
def test_settings_follow_the_reference(family, overrides, tmp_path, prompts, worst_error):
    folder = write_tiny(family, tmp_path, **overrides)
    with Engine(folder, "cpu") as engine:
        assert worst_error(folder, engine.generate(prompts(1, 70), **KEEP)) < ROUNDING


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_chunking_preemption_and_padding(family, page_size, tiny, prompts, worst_error):
    options = {"pool_tokens": 80, "window_pool_tokens": 64, "step_tokens": 11, "graphs": True}
    with Engine(tiny[family], "cpu", page_size=page_size, **options) as engine:
        completions = engine.generate(prompts(3, 14, 9, 45, 1), **KEEP | {"max_tokens": 30})
        engine.check_integrity()
        assert engine.stats().preemptions
        assert all(pool.held == 0 for pool in engine.stats().pools.values())
    assert [len(each.logits) for each in completions] == [32, 43, 38, 74, 30]
    assert worst_error(tiny[family], completions) < ROUNDING


def test_window_pool_frees_pages_and_prefix_hits_stay_right(tiny, prompts, worst_error):
    [shared] = prompts(100)
    with Engine(tiny["qwen2"], "cpu", page_size=4, window_pool_tokens=32) as engine:

        def continue_from(length):
            return engine.generate([[*shared[:length], 7]], max_tokens=1, logits_from=length)[0]

        completions = [continue_from(100), continue_from(100), continue_from(40)]
    # The full layer still has the first 40 tokens, but the window before them is long gone.
    assert [each.cached_tokens for each in completions] == [0, 100, 0]
    assert worst_error(tiny["qwen2"], completions) < ROUNDING


def test_logits_are_whole_after_the_prompt_was_cached(tiny, prompts):
    [prompt] = prompts(1100)  # more rows than one step scores
    with Engine(tiny["llama"], "cpu", step_tokens=4096) as engine:
        engine.generate([prompt], max_tokens=1)
        [logits] = engine.logits([np.array(prompt)])
    assert np.abs(logits.numpy() - load_model(tiny["llama"]).logits(prompt)).max() < 5 * ROUNDING  # angles of 1e3


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "stored"),
    [
        ("bf16", None, torch.bfloat16),
        (torch.float16, "FP8", torch.float8_e4m3fn),
        ("bfloat16", "e5m2", torch.float8_e5m2),
        ("fp32", "fp16", torch.float16),
    ],
)
def test_low_precision_stays_near(dtype, kv_dtype, stored, tiny, prompts):
    [prompt] = prompts(40)
    with Engine(tiny["llama"], "cpu", dtype, kv_dtype) as engine:
        assert engine.runner.caches[0][0].dtype == stored
        [logits] = engine.logits([prompt])
    expected = load_model(tiny["llama"]).logits(prompt)
    assert (logits.numpy() - expected).std() < 4 * torch.finfo(stored).eps * expected.std()


def test_shards_and_a_byte_order_mark(tmp_path, prompts):
    folder, batch = write_tiny("qwen3", tmp_path), prompts(9)
    expected = Engine(folder, "cpu").logits(batch)[0]
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for file in folder.glob("*.json"):
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert torch.equal(Engine(folder, "cpu").logits(batch)[0], expected)


def test_a_function_for_prefill_and_a_backend_for_decode(tiny, prompts, worst_error):
    inner, calls = as_function(load_backend("torch")), []

    def kernel(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=None):
        calls.append(q_lens.tolist())
        return inner(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=window)

    with Engine(tiny["qwen2"], "cpu", backend=(kernel, "torch")) as engine:
        assert worst_error(tiny["qwen2"], engine.generate(prompts(20, 3), **KEEP)) < ROUNDING
    assert calls == [[20, 3]] * 2


def test_a_plan_that_keeps_host_lengths_goes_stale_without_a_gpu(tiny, prompts, worst_error):
    backend = TorchBackend()
    backend.capturable = True
    with Engine(tiny["llama"], "cpu", backend=backend, graphs=True) as engine:
        assert worst_error(tiny["llama"], engine.generate(prompts(5), **KEEP)) > 0.1


def test_steps_of_several_tokens_per_request_are_padded_too(tiny, prompts, worst_error):
    with Engine(tiny["qwen2"], "cpu", graphs=True, graph_tokens=4, step_tokens=4) as engine:
        assert worst_error(tiny["qwen2"], engine.generate(prompts(11, 2), **KEEP)) < ROUNDING
        assert {(4, 1, 16), (8, 3, 16)} <= {key[:3] for key in engine.replay.buckets}


def test_a_replaced_linear_gets_plain_weights(tiny, prompts, worst_error):
    backend = TorchBackend()
    backend.ops = replace(backend.ops, linear=lambda x, weight, bias: x @ weight.T + (0 if bias is None else bias))
    with Engine(tiny["llama"], "cpu", backend=backend) as engine:
        assert worst_error(tiny["llama"], engine.generate(prompts(5), **KEEP)) < ROUNDING


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [0, 40])
def test_packing_keeps_every_bit(stored, spread):
    rng = torch.Generator().manual_seed(0)
    weight = torch.randn(37, 50, generator=rng) * 2 ** (-spread * torch.rand(37, 50, generator=rng))
    weight, bias = weight.to(stored).float(), torch.randn(37, generator=rng)
    assert torch.equal(portable.linear(torch.eye(50), pack_weight(weight)), weight.T)
    assert torch.equal(portable.linear(torch.eye(50), pack_weight(weight), bias), weight.T + bias)


def test_trace_names_every_operation_and_row(tiny, prompts):
    traces = []
    with Engine(tiny["qwen3"], "cpu", graphs=True, trace=Trace(traces.append, layers=[1])) as engine:
        completions = engine.generate(prompts(2, 1, 3), max_tokens=2, ignore_eos=True, logits_from=0)
    layer = "attention_norm qkv_proj q_norm k_norm rope cache_write attention o_proj mlp_norm gate_up_proj"
    expected = [(None, "embedding"), *((1, op) for op in [*layer.split(), "activation", "down_proj"])]
    for trace in traces:
        assert [(each.layer, each.op) for each in trace.records] == [*expected, (None, "final_norm"), (None, "head")]
        for record in trace.records:
            assert {len(tensor) for tensor in [*record.inputs.values(), *record.outputs.values()]} == {trace.step.rows}
    decode = {record.op: record for record in traces[1].records}
    assert (decode["rope"].request_ids.tolist(), decode["rope"].positions.tolist()) == ([0, 1, 2], [2, 1, 3])
    assert torch.equal(decode["rope"].outputs["k"], decode["cache_write"].outputs["k"])
    assert torch.equal(decode["head"].outputs["out"], torch.stack([each.logits[-1] for each in completions]))


def test_trace_dump(tiny, prompts, tmp_path):
    with Engine(tiny["qwen2"], "cpu", kv_dtype="fp8", trace=Trace.to_folder(tmp_path / "dump", [0])) as engine:
        engine.generate(prompts(5), max_tokens=2, ignore_eos=True)
    first, second = (load_file(file) for file in sorted((tmp_path / "dump").iterdir()))
    assert first["layers.0.cache_write.outputs.k"].dtype == torch.float8_e4m3fn
    assert (len(first["head.outputs.out"]), second["positions"].tolist()) == (1, [5])
    assert not any(name.startswith("layers.1.") for name in first)
