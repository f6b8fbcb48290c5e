"""Recurrent state under every way in which the engine schedules, reuses, replays and retries work."""

from contextlib import suppress

import numpy as np
import pytest
import torch

from trueup.tiny import write_tiny
from trueup_engine import Engine
from trueup_engine.errors import BadOption

PAGE = 4
CLOSE = 1e-4  # of float32 logits; a wrong state moves them by about 1
KEPT = {"ignore_eos": True, "temperature": 0.0}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """No experts, whose near-ties would blur the comparison. `mamba` has no attention layer."""
    settings = {
        "delta": ("qwen3_next", {"mlp_only_layers": [0, 1]}),
        "kda": ("kimi_linear", {"first_k_dense_replace": 2}),
        "both": ("falcon_h1", {"mamba_rms_norm": False}),
        "mamba": ("nemotron_h", {"hybrid_override_pattern": "M-M"}),
    }
    return {
        name: write_tiny(family, tmp_path_factory.mktemp(name), **more) for name, (family, more) in settings.items()
    }


def start(folder, **options):
    return Engine(folder, "cpu", "fp32", backend="torch", page_size=PAGE, **options)


def generate(engine, prompt, tokens=3, **more):
    [done] = engine.generate([prompt], max_tokens=tokens, logits_from=len(prompt) - 1, **KEPT, **more)
    engine.check_integrity()
    return done


def drain(engine):
    done = []
    while engine.busy:
        done += [update.completion for update in engine.step() if update.completion]
        engine.check_integrity()
    return done


@pytest.mark.parametrize("model", ["delta", "kda", "both", "mamba"])
def test_a_prefix_is_reused_only_at_a_snapshot(model, models, prompts, worst_error):
    first, tail, other = prompts(87, 9, 6)
    with start(models[model]) as engine:
        cold, warm = generate(engine, first), generate(engine, first)
        turn = generate(engine, first + cold.token_ids + tail)
        forks = [generate(engine, first[:70] + each) for each in (tail, other)]  # off the grids of pages and chunks
    done = [cold, warm, turn, *forks]
    assert [each.cached_tokens for each in done] == [0, 84, 88, 0, 68]
    assert worst_error(models[model], done) < CLOSE


@pytest.mark.parametrize("step_tokens", [1, 2, 3, 7])
def test_chunks_shorter_than_the_convolution(step_tokens, models, prompts, worst_error):
    with start(models["both"], step_tokens=step_tokens, prefix_cache=False) as engine:
        done = engine.generate(prompts(8, 1, 15), max_tokens=2, logits_from=0, **KEPT)
    assert worst_error(models["both"], done) < CLOSE


def test_a_long_answer_keeps_one_snapshot(models, prompts):
    with start(models["mamba"]) as engine:
        generate(engine, *prompts(10), tokens=30)
        assert engine.stats().pools["recurrent"].cached == 2  # the prompt's, and the answer's last


def test_one_slot_is_refused(models):
    with pytest.raises(BadOption, match="at least 2 state_slots"):
        start(models["mamba"], state_slots=1)


def test_an_overflow_reaches_no_other_request(models, prompts, worst_error):
    first, second = prompts(9, 9)
    with start(models["mamba"], state_slots=2) as engine:
        embedding = engine.runner.model.embedding
        right = embedding[first[2]].clone()
        with torch.inference_mode():
            embedding[first[2]] = torch.inf
            with suppress(Exception):
                generate(engine, first)
            embedding[first[2]] = right
        done = [generate(engine, first), generate(engine, second)]
    assert done[0].cached_tokens == 0 and worst_error(models["mamba"], done) < CLOSE


def test_a_dropped_head_start_leaves_the_state_alone(models, prompts, worst_error):
    first, second = prompts(6, 5)
    with start(models["delta"], graphs=True) as engine:
        engine.overlap = True
        engine.submit(first, max_tokens=9, logits_from=0, **KEPT)
        for _ in range(4):
            engine.step()
        assert engine.stats().pools["recurrent"].held == 2  # its state, and the slot that the head start writes
        engine.submit(second, max_tokens=3, logits_from=0, **KEPT)
        assert worst_error(models["delta"], drain(engine)) < CLOSE


class Interrupted(Exception):
    pass


@pytest.mark.parametrize("seed", range(8))
def test_random_traffic(seed, models, worst_error):
    """Arrivals that share prefixes, aborts, evictions, and steps that fail once the states are written."""
    random, folder = np.random.default_rng(seed), list(models.values())[seed % 4]
    stems = random.integers(0, 256, (2, 30)).tolist()
    sizes = {"state_slots": [2, 3, 5, 7, 12][seed % 5], "pool_tokens": [48, 64, 400][seed % 3]}
    with start(folder, step_tokens=int(random.choice([5, 9, 40])), graphs=seed % 3 > 0, **sizes) as engine:
        engine.overlap, done, ids = True, [], []
        model = engine.runner.model
        norm = model.final_norm

        def failing(*arguments):
            raise Interrupted

        for _ in range(70):
            action = random.choice(["submit", "step", "abort", "evict", "fail"], p=[0.2, 0.65, 0.04, 0.04, 0.07])
            if action == "submit":
                prompt = stems[random.integers(2)][: random.integers(1, 30)] + [7] * random.integers(3)
                tokens = int(random.integers(1, 12))
                ids.append(engine.submit(prompt, max_tokens=tokens, logits_from=len(prompt) - 1, **KEPT))
            elif action == "abort" and ids:
                engine.abort(ids[-min(len(ids), 3)])
            elif action == "evict":
                engine.evict(2)
            else:
                model.final_norm = failing if action == "fail" else norm
                with suppress(Interrupted):
                    done += [update.completion for update in engine.step() if update.completion]
                model.final_norm = norm
            engine.check_integrity()
        done += drain(engine)
        engine.evict()
        assert all(pool.held == pool.cached == 0 for pool in engine.stats().pools.values())
    assert len(done) > 5 and worst_error(folder, done) < CLOSE
