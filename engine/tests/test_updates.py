"""Weight updates and released memory as users call them. The suites hold their results to the reference."""

import re

import pytest
import torch
from safetensors.torch import load_file

from trueup.tiny import write_tiny
from trueup.tiny.drafts import add_nextn
from trueup_engine import BadCheckpoint, BadOption, Engine, EngineError
from trueup_engine.updates import copying
from trueup_engine.updates.walking import members

PROMPT = list(range(3, 60, 3))
LAST = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_tiny("qwen2", tmp_path_factory.mktemp("other"), 1)


@pytest.fixture
def engine(tiny):
    with Engine(tiny["qwen2"], "cpu", "fp16", page_size=4, graphs=True) as engine:  # fp16 weights are never packed
        yield engine


def answer(engine):
    return engine.generate([PROMPT], max_tokens=3, ignore_eos=True, logits_from=len(PROMPT) - 1)[0]


def tensors_of(engine):
    model = engine.runner.model
    return [each.value for each in members([model, *model.blocks.values()]) if isinstance(each.value, torch.Tensor)]


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        (LAST, None, f"{LAST} is missing"),
        (LAST, torch.ones(128, 191), f"{LAST} has shape"),
        (LAST, torch.full((128, 192), 1e6), f"{LAST} holds values that are not finite in torch.float16"),
        (LAST, torch.ones(128, 192, dtype=torch.int32), f"{LAST} is I32"),
        (LAST, torch.ones(128, 192, dtype=torch.bool), f"{LAST} is torch.bool"),
        (LAST, torch.ones(128, 192, device="meta"), LAST),
        (LAST, [1.0], LAST),
        ("value_head.weight", torch.ones(1, 128), "value_head.weight"),
        ("lm_head.weight", torch.ones(1, 128), "lm_head.weight"),
    ],
)
def test_a_misfit_changes_nothing(engine, other, name, tensor, named):
    answer(engine)
    before = answer(engine)
    given = load_file(other / "model.safetensors") | {name: tensor}
    with pytest.raises(BadCheckpoint, match=re.escape(named)):
        engine.update_weights({key: each for key, each in given.items() if each is not None})
    after = answer(engine)
    assert after.cached_tokens == before.cached_tokens > 0
    assert torch.equal(after.logits, before.logits)


def test_another_config_or_form_is_refused(engine, tiny, tmp_path):
    with pytest.raises(BadCheckpoint, match="differs in norm_eps"):
        engine.update_weights(write_tiny("qwen2", tmp_path, rms_norm_eps=0.5))
    with pytest.raises(BadOption, match="not list"):
        engine.update_weights([])
    scales = {f"model.layers.0.self_attn.{which}_scale": torch.tensor(size) for which, size in (("k", 2.0), ("v", 3.0))}
    with Engine(tiny["qwen2"], "cpu", kv_dtype="fp8") as narrow, pytest.raises(BadCheckpoint, match="cache_scales"):
        narrow.update_weights(load_file(tiny["qwen2"] / "model.safetensors") | scales)


def test_a_trainers_parameters_are_copied_in_place(engine, other):
    answer(engine)
    graphs, addresses = dict(engine.replay.buckets), [each.data_ptr() for each in tensors_of(engine)]
    given = {name: torch.nn.Parameter(each.half()) for name, each in load_file(other / "model.safetensors").items()}
    engine.update_weights(given | {"lm_head.weight": given["model.embed_tokens.weight"]})
    for each in given.values():
        each.data.zero_()
    with Engine(other, "cpu", "fp16", page_size=4, graphs=True) as fresh:
        assert torch.equal(answer(engine).logits, answer(fresh).logits)
    assert graphs and all(engine.replay.buckets[key] is bucket for key, bucket in graphs.items())
    assert [each.data_ptr() for each in tensors_of(engine)] == addresses


def test_the_nextn_layer_is_updated_if_the_source_has_it(tmp_path):
    def guesses(engine):
        seen = []
        engine.on_draft = seen.append
        answer(engine)
        return torch.stack([each.logits for each in seen])

    old, new = (add_nextn("glm4_moe", write_tiny("glm4_moe", tmp_path / str(seed), seed), seed) for seed in (0, 1))
    with Engine(new, "cpu", speculate="nextn") as fresh:
        expected, [prefix] = guesses(fresh), fresh.spec.unused
    tensors, join = load_file(new / "model.safetensors"), f"{prefix}eh_proj.weight"
    with Engine(old, "cpu", speculate="nextn") as engine:
        with pytest.raises(BadCheckpoint, match=f"{join} has shape"):
            engine.update_weights(tensors | {join: torch.ones(1, 1)})
        for source in (new, {name: each for name, each in tensors.items() if not name.startswith(prefix)}):
            engine.release_memory("discard")
            engine.update_weights(source)
            engine.restore_memory()
            assert torch.equal(guesses(engine), expected)


def test_an_interrupted_update_serves_nothing(engine, other, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(copying, "overwrite", lambda *_: 1 / 0)
        engine.update_weights(other)
    with pytest.raises(EngineError, match="interrupted: call update_weights"):
        answer(engine)
    engine.update_weights(other)
    assert answer(engine).finish_reason == "length"


def test_released_memory_is_gone(engine, tiny):
    before = answer(engine)
    for way in ("offload", "offload", "discard"):
        engine.release_memory(way)
        assert not any(each.untyped_storage().nbytes() for each in tensors_of(engine))
    assert not engine.runner.caches and not engine.replay.buckets
    with pytest.raises(EngineError, match="discarded: call update_weights"):
        engine.restore_memory()
    engine.update_weights(tiny["qwen2"])
    with pytest.raises(EngineError, match="call restore_memory"):
        answer(engine)
    engine.restore_memory()
    engine.restore_memory()
    assert torch.equal(answer(engine).logits, before.logits)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_the_driver_gets_the_memory_back(tiny):
    with Engine(tiny["qwen3"], "cuda", "bf16", pool_tokens=1 << 20) as engine:
        before = answer(engine)
        held, pools = torch.cuda.memory_reserved(), sum(t.nbytes for own in engine.runner.caches.values() for t in own)
        engine.release_memory("offload")
        assert held - torch.cuda.memory_reserved() >= pools
        engine.restore_memory()
        assert torch.equal(answer(engine).logits, before.logits)
