import pytest
import torch

from trueup.tiny import write_tiny
from trueup.tiny.adapters import write_adapter
from trueup_engine import BadOption, Engine
from trueup_reference import load_model

DRAWN = {"max_tokens": 12, "temperature": 0.8, "seed": 1, "ignore_eos": True}
SPLIT = {"split_layers": 1, "split_tokens": 16}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]),
]


def drained(engine):
    done = {}
    while engine.busy:
        done |= {each.request_id: each.completion for each in engine.step() if each.completion}
    return done


@pytest.mark.parametrize("device", DEVICES)
def test_in_deterministic_mode_the_bits_are_those_of_a_plain_run(tiny, prompts, device):
    asked, results = prompts(5, 200, 9, 70, 16), []
    for options in ({}, SPLIT):
        with Engine(tiny["qwen2"], device, "fp32", deterministic=True, pool_tokens=512, **options) as engine:
            results.append([(each.token_ids, each.logprobs) for each in engine.generate(asked, **DRAWN)])
    assert results[0] == results[1]


def test_a_token_is_decoded_beside_each_slice(tiny, prompts):
    short, long = prompts(5, 100)
    with Engine(tiny["llama"], "cpu", **SPLIT) as engine:
        first = engine.submit(short, **DRAWN)
        engine.step()
        second = engine.submit(long, **DRAWN)
        served = [[each.request_id for each in engine.step()] for _ in range(4)]
    assert served == [[first], [first], [second], [first, second]]


def test_long_prompts_that_arrive_together_share_their_prefix(tiny, prompts):
    [common] = prompts(64)
    with Engine(tiny["llama"], "cpu", speculate="ngram", **SPLIT) as engine:
        done = engine.generate([[*common, 1], [*common, 2], common * 2], max_tokens=4)
    assert [each.cached_tokens for each in done] == [0, 64, 64]


def test_a_failed_slice_or_an_update_starts_the_prefill_again(tiny, prompts):
    [long] = prompts(50)
    with Engine(tiny["llama"], "cpu", prefix_cache=False, **SPLIT) as engine:
        [expected] = engine.generate([long], **DRAWN)
        request, block = engine.submit(long, **DRAWN), engine.runner.model.blocks[1]
        engine.step()
        mlp, block.mlp = block.mlp, lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError):
            engine.step()
        block.mlp = mlp
        engine.step()
        engine.release_memory()
        engine.restore_memory()
        assert drained(engine)[request].logprobs == expected.logprobs
        engine.check_integrity()


def test_adapters_and_weights_change_between_two_layers(tmp_path, prompts):
    old, new = (write_tiny("nemotron_h", tmp_path / str(seed), seed) for seed in (0, 1))
    adapter, [long] = write_adapter(old, tmp_path / "adapter"), prompts(50)
    with Engine(old, "cpu", step_tokens=32, **SPLIT) as engine:
        engine.load_adapter("used", adapter)
        for weights, change in (
            (old, lambda: engine.load_adapter("other", adapter)),
            (old, lambda: engine.unload_adapter("other")),
            (new, lambda: engine.update_weights(new)),
        ):
            engine.evict()
            request = engine.submit(long, adapter="used", max_tokens=1, logits_from=49)
            engine.step()
            change()
            expected = load_model(weights, adapter).logits(long)[-1]
            assert abs(expected - drained(engine)[request].logits[0].numpy()).max() < 1e-3


def test_the_pages_of_an_aborted_prefill_are_cleared(tiny, prompts):
    long, short = prompts(50, 2)
    with Engine(tiny["llama"], "cpu", pool_tokens=64, **SPLIT) as engine:
        request = engine.submit(long, max_tokens=1)
        engine.step()
        keys = engine.runner.caches[0][0]
        assert keys.flatten(2).any(2).sum() == 50
        engine.abort(request)
        engine.generate([short], max_tokens=1)
        assert keys.flatten(2).any(2).sum() == 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"layout": "tp=2"}, "single rank"), ({"split_layers": 0}, "positive"), ({"split_tokens": 1}, "at least 2")],
)
def test_what_cannot_work_is_refused(tiny, options, reason):
    with pytest.raises(BadOption, match=reason):
        Engine(tiny["llama"], "cpu", **SPLIT | options)
