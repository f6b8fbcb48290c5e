"""What the speculation suite does not reach: refusals, failures between steps, and the proposers themselves."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from trueup.tiny import write_tiny
from trueup.tiny.drafts import add_nextn, write_eagle
from trueup.verifying.scripting import Script
from trueup_engine import BadCheckpoint, BadOption, Draft, Engine, Proposer, SamplingParams, Unsupported
from trueup_engine.families import parse_config
from trueup_engine.speculation.growth import Growth
from trueup_engine.speculation.heads import HeadSource
from trueup_reference import load_model
from trueup_reference.drafts import load_draft

PROMPT = list(range(10, 42))
GREEDY = {"temperature": 0, "ignore_eos": True}
# Llama 3.1 8B, and its EAGLE-3 drafts.
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "vocab_size": 128256,
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny("qwen3", tmp_path_factory.mktemp("target"), num_hidden_layers=8)


@pytest.fixture
def eagle3(target, tmp_path):
    return write_eagle("eagle3", target, tmp_path)


def off_by(engine, source, logged, tokens):
    reference = load_draft(load_model(engine.folder), source)
    return np.abs(reference.logits(tokens[: logged.known], logged.guessed)[-1] - logged.logits.numpy()).max()


def test_eagle3_reads_the_authors_layers():
    config = LLAMA_8B | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
    head = HeadSource(None, config).read(parse_config(LLAMA_8B | {"num_hidden_layers": 32}))
    assert (head.kind, head.taps, head.model.vocab_size) == ("eagle3", (1, 15, 28), 32000)


def test_pages_of_a_request_that_only_scored_serve_the_draft(target, eagle3):
    with Engine(target, "cpu", speculate=eagle3, draft_branches=2) as engine:
        engine.logits([PROMPT])  # the token after its last page is unknown
        logged = []
        engine.on_draft = logged.append
        [done] = engine.generate([[*PROMPT, 5]], max_tokens=5, **GREEDY)
        assert done.cached_tokens == 16
        assert off_by(engine, eagle3, logged[-1], done.prompt_token_ids + done.token_ids) < 1e-3


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_failed_draft_step_loses_nothing(target, eagle3, failing):
    with Engine(target, "cpu") as engine:
        [plain] = engine.generate([PROMPT], max_tokens=8, **GREEDY)
    with Engine(target, "cpu", speculate=eagle3, draft_tokens=3) as engine:
        real, calls, logged = engine._loop.guess, [], []

        def guess(level):
            calls.append(real(level))
            if len(calls) == failing + 1:
                raise MemoryError
            return calls[-1]

        engine._loop.guess, engine.on_draft = guess, logged.append
        engine.submit(PROMPT, max_tokens=8, **GREEDY)
        updates = engine.step()
        with pytest.raises(MemoryError):
            engine.step()
        while engine.busy:
            updates += engine.step()
        engine.check_integrity()
        assert [each.token.token_id for each in updates] == plain.token_ids
        assert off_by(engine, eagle3, logged[-1], PROMPT + plain.token_ids) < 1e-3


def test_ngrams_guess_a_repetition_and_stop_where_plain_decoding_does(target):
    with Engine(target, "cpu") as engine:
        [plain] = engine.generate([PROMPT], max_tokens=60, presence_penalty=-2.0, **GREEDY)
    with Engine(target, "cpu", speculate=" NGram ", draft_branches=2) as engine:
        [done] = engine.generate([PROMPT], max_tokens=60, presence_penalty=-2.0, **GREEDY)
        assert done.token_ids == plain.token_ids
        assert engine.stats().accepted > 10


@pytest.mark.parametrize(("graphs", "branches"), [(False, 3), (True, 1)])
def test_requests_end_and_are_scored_within_a_draft_as_without_one(tmp_path, graphs, branches):
    def news(done):
        scores = [each.logprob for each in done.prompt_logprobs or ()]
        numbers = [*done.logprobs, *scores, *(value for top in done.top_logprobs for value in top.values())]
        return (done.token_ids, done.text, done.finish_reason, [*map(list, done.top_logprobs)]), numbers

    folder = write_tiny("qwen2", tmp_path, max_position_embeddings=46)
    prompts, sampled = [[first, *PROMPT] for first in range(6)], SamplingParams(11, 1.0, seed=1, ignore_eos=True)
    with Engine(folder, "cpu") as engine:
        first, second = engine.generate(prompts[:2], sampled)
        changes = (
            {"stop_token_ids": [first.token_ids[7]]},
            {"stop": [second.text[len(second.text) // 2 :][:2]]},
            {"max_tokens": 13},  # up to the context's end
            {"top_logprobs": 3, "prompt_logprobs": True},
            {"frequency_penalty": -1.5, "repetition_penalty": 1.2, "top_k": 5},
            {"max_tokens": 3},
        )
        params = [sampled.updated(each) for each in changes]
        plain = engine.generate(prompts, params)
    assert [each.finish_reason for each in plain[:3]] == ["stop", "stop", "length"]
    options = {"draft_tokens": 6, "draft_branches": branches, "graphs": graphs, "page_size": 4, "pool_tokens": 124}
    with Engine(folder, "cpu", speculate="ngram", **options) as engine:
        whole = [first, second, *plain[2:]]  # so that guesses go on past a stop
        Script(engine, branches, {tuple(each.prompt_token_ids): each.token_ids for each in whole})
        engine.overlap = graphs
        for done, expected in zip(engine.generate(prompts, params), plain, strict=True):
            assert news(done)[0] == news(expected)[0]
            assert news(done)[1] == pytest.approx(news(expected)[1], abs=1e-4)
        engine.check_integrity()
        assert engine.stats().accepted > 10


class Always(Proposer):
    def __init__(self, *guess):
        self.draft = Draft.of(guess)

    def propose(self, request):
        return self.draft


@pytest.mark.parametrize("family", ["qwen2", "qwen3_next"])
def test_a_guess_that_overflows_changes_nothing(tmp_path, family):
    prompts = [PROMPT[:13], PROMPT[5:11]]
    with Engine(write_tiny(family, tmp_path), "cpu", page_size=4, speculate=(proposer := Always())) as engine:
        plain = [each.token_ids for each in engine.generate(prompts, max_tokens=8, **GREEDY)]
        model = engine.runner.model
        model.embedding = model.embedding.index_fill(0, torch.tensor([258]), torch.nan)
        proposer.draft = Draft.of([plain[0][1], 258, 7])
        done = engine.generate(prompts, max_tokens=8, **GREEDY)
        assert [(each.token_ids, each.preemptions) for each in done] == [(each, 1) for each in plain]
        engine.check_integrity()


def test_a_draft_is_cut_to_the_free_state_slots(tmp_path):
    with Engine(write_tiny("qwen3_next", tmp_path), "cpu", state_slots=4, speculate=Always(1, 2, 3, 4)) as engine:
        engine.submit(PROMPT[:5], max_tokens=20, **GREEDY)
        engine.step()
        engine.step()
        assert engine.stats().proposed == 2
        engine.submit(PROMPT[5:9], max_tokens=1)
        engine.step()
        assert not engine.stats().waiting


def test_a_tree_keeps_its_likeliest_paths():
    growth = Growth(size=4, depth=3, branches=2)
    growth.add((), [5, 6], [-0.1, -3.0])
    assert growth.frontier(1) == [(5,), (6,)]
    growth.add((5,), [7, 8], [-0.5, -1.0])
    growth.add((6,), [7, 9], [-0.1, -4.0])
    assert growth.draft() == Draft((5, 7, 8, 6), (0, 1, 1, 0))
    assert (growth.frontier(2), growth.frontier(3)) == ([(5, 7), (5, 8)], [])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"speculate": "medusa"}, BadOption, "no folder 'medusa'"),
        ({"speculate": True}, BadOption, "speculate must be"),
        ({"speculate": "./absent"}, BadCheckpoint, "draft checkpoint"),
        ({"speculate": "nextn"}, BadOption, "not for qwen3"),
        ({"speculate": "nextn", "layout": "pp=2"}, Unsupported, "pp above 1"),
        ({"speculate": "ngram", "draft_tokens": 64}, BadOption, "at most 63"),
        ({"speculate": "ngram", "draft_branches": 5}, BadOption, "at most draft_tokens"),
        ({"speculate": "ngram", "draft_branches": 2, "deterministic": True}, Unsupported, "draft_branches=1"),
    ],
)
def test_refused_options(target, options, error, words):
    with pytest.raises(error, match=words):
        Engine(target, "cpu", **options)


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        ({"hidden_size": 64}, {}, "draft checkpoint.*hidden_size = 64"),
        ({"num_hidden_layers": 2}, {}, "one layer"),
        ({"norm_before_residual": True}, {}, "norm_before_residual"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 8]}}, {}, "the target's 8 layers"),
        ({}, {"fc_norm.weight": torch.ones(1)}, "surplus.*fc_norm"),
        ({}, {"d2t": None}, "d2t is missing"),
    ],
)
def test_refused_checkpoints(target, eagle3, settings, tensors, words):
    config, file = eagle3 / "config.json", eagle3 / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({name: x.clone() for name, x in (load_file(file) | tensors).items() if x is not None}, file)
    with pytest.raises(BadCheckpoint, match=words):
        Engine(target, "cpu", speculate=eagle3)


def test_nextn_needs_its_layer_and_plain_decoding_does_not(tmp_path):
    folder = write_tiny("glm4_moe", tmp_path)
    with pytest.raises(BadCheckpoint, match=r"layers\.2\.enorm.weight is missing"):
        Engine(folder, "cpu", speculate="nextn")
    Engine(add_nextn("glm4_moe", folder), "cpu").close()
