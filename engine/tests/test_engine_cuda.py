"""CUDA graphs with the Triton backend."""

import pytest
import torch

from trueup.verifying.scripting import Script
from trueup_engine import Engine, SamplingParams
from trueup_engine.runner import StepBuffers

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

# The batch shrinks through the buckets 8, 4, 2 and 1, and its longest request outgrows the first page table.
LENGTHS = (1, 30, 7, 250, 19, 64)
PARAMS = [SamplingParams(max_tokens=count, ignore_eos=True, logits_from=0) for count in (9, 3, 14, 30, 6, 20)]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("graphs", [False, True])
def test_float32_follows_the_reference(family, graphs, tiny, prompts, worst_error):
    with Engine(tiny[family], "cuda", "fp32", pool_tokens=448, step_tokens=128, graphs=graphs) as engine:
        for _ in range(2):  # the second round replays every graph on other pages
            assert worst_error(tiny[family], engine.generate(prompts(*LENGTHS), PARAMS)) < 5e-4
        engine.check_integrity()
        assert not graphs or sum(bucket.graph is not None for bucket in engine.replay.buckets.values()) > 2


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
def test_replay_equals_the_same_steps_run_eagerly(kv_dtype, tiny, prompts):
    batch, results = prompts(*LENGTHS), []
    for trace in (None, lambda _: None):  # a trace keeps the padding and turns replay off
        with Engine(tiny["qwen2"], "cuda", "bf16", kv_dtype, pool_tokens=1024, trace=trace) as engine:
            completions = engine.generate(batch, PARAMS, temperature=0.8, top_p=0.9, seed=0, frequency_penalty=0.1)
            results.append(torch.cat([each.logits for each in completions]))
    assert torch.equal(*results)


def test_the_forward_pass_and_the_sampler_never_wait_for_the_device(tiny, prompts):
    with Engine(tiny["qwen3"], "cuda", "bf16", pool_tokens=1024) as engine:
        for prompt in prompts(40, 1):
            engine.submit(prompt)
        step = engine.scheduler.schedule()
        run = engine.runner.prepare(step, StepBuffers(engine.device, static=False))
        halves, counts = torch.full([2], 0.5, device="cuda"), torch.full([2], 5, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            logits = engine.runner.logits(step, engine.runner.model(run), None)
            tokens = run.ops.sample(logits, halves, counts, halves, halves, counts)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert (logits.topk(5).indices == tokens[:, None]).any(-1).all()


@pytest.mark.parametrize("temperature", [0.0, 3.0])
def test_overlap_and_the_replayed_sampler_change_no_token(temperature, tiny, prompts):
    batch, results = prompts(*LENGTHS * 2), []
    params = [SamplingParams(max_tokens=5 + 3 * index, temperature=temperature, seed=index) for index in range(12)]
    with Engine(tiny["qwen3"], "cuda", "fp32", pool_tokens=2048) as engine:
        for engine.overlap in (False, True, True):
            engine.evict()
            results.append(engine.generate(batch, params, stop_token_ids=range(4)))
    for plain, *overlapped in zip(*results, strict=True):
        for each in overlapped:
            assert each.token_ids == plain.token_ids
            assert each.logprobs == pytest.approx(plain.logprobs, abs=1e-4)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_head_start_with_drafts_changes_no_token(family, deterministic, tiny, prompts):
    batch, options = prompts(*LENGTHS * 2), {"pool_tokens": 4096, "deterministic": deterministic}
    params = [SamplingParams(20 + 5 * index, 3.0, seed=index, stop_token_ids=range(2)) for index in range(12)]
    with Engine(tiny[family], "cuda", "fp32", **options) as engine:
        plain = engine.generate(batch, params)
    with Engine(tiny[family], "cuda", "fp32", speculate="ngram", **options) as engine:
        script = Script(engine, 1, {tuple(each.prompt_token_ids): each.token_ids for each in plain})
        for each, expected in zip(engine.generate(batch, params), plain, strict=True):
            assert each.token_ids == expected.token_ids
            assert each.logprobs == pytest.approx(expected.logprobs, rel=0, abs=0 if deterministic else 1e-4)
        assert any(bucket.chooser for bucket in engine.replay.buckets.values())
        assert {count for each in script.guessed.values() for count in each.accepted} == set(range(5))
