"""Starting the next step early changes nothing that a caller sees."""

import random

import pytest
import torch

from trueup_engine import Engine
from trueup_engine.overlap import HeadStart

OPTIONS = {"page_size": 4, "graphs": True}
EXTRAS = [{}] * 8 + [{"frequency_penalty": 2.0}, {"top_k": 3}, {"top_p": 0.2}, {"min_p": 0.9}, {"top_logprobs": 2}]


@pytest.fixture
def used(monkeypatch):
    """For each head start that a step was offered: "whole", "part" or "dropped"."""
    fates, real = [], HeadStart.hidden_for

    def hidden_for(started, step):
        hidden = real(started, step)
        fates.append("dropped" if hidden is None else "whole" if hidden is started.hidden else "part")
        return hidden

    monkeypatch.setattr(HeadStart, "hidden_for", hidden_for)
    return fates


def serve(folder, overlap, seed):
    """Requests arrive, stop on a token, are aborted and give way. Returns each step's news, and log-probabilities."""
    rng, news, logprobs = random.Random(seed), [], []
    with Engine(folder, "cpu", pool_tokens=72, step_tokens=16, **OPTIONS) as engine:
        engine.overlap = overlap
        for clock in range(120):
            if clock < 80 and rng.random() < 0.2:
                prompt = [rng.randrange(3) for _ in range(rng.randint(1, 20))]
                settings = {"temperature": 5.0, "seed": clock, "stop_token_ids": range(20)} | rng.choice(EXTRAS)
                engine.submit(prompt, max_tokens=rng.randint(0, 30), **settings)
            if rng.random() < 0.1:
                engine.abort(rng.randrange(16))
            updates = engine.step()
            engine.check_integrity()
            news.append([(each.request_id, each.token and (each.token.token_id, *each.token.top)) for each in updates])
            logprobs += [each.token.logprob for each in updates if each.token]
        assert not engine.busy
        return news, torch.tensor(logprobs), engine.stats().preemptions


def test_every_step_has_the_same_news_with_and_without_overlap(tiny, used):
    preemptions = 0
    for seed in range(3):
        plain, overlapped = (serve(tiny["qwen2"], overlap, seed) for overlap in (False, True))
        assert overlapped[0] == plain[0]
        torch.testing.assert_close(overlapped[1], plain[1], rtol=0, atol=1e-4)
        preemptions += overlapped[2]
    assert preemptions and set(used) == {"whole", "part", "dropped"}


def test_an_overflow_in_the_row_of_a_request_that_has_stopped_is_cleared(tiny, used):
    with Engine(tiny["llama"], "cpu", pool_tokens=64, **OPTIONS) as engine:
        engine.overlap, model = True, engine.runner.model
        settings = {"temperature": 5.0, "seed": 0, "max_tokens": 6, "ignore_eos": True}
        last = engine.generate([[1, 2]], **settings)[0].token_ids[2]
        model.embedding = model.embedding.index_fill(0, torch.tensor([last]), torch.nan)
        keys = engine.runner.caches[0][0].zero_()
        assert engine.generate([[1, 2]], stop_token_ids=[last], **settings)[0].finish_reason == "stop"
        assert keys.isnan().any()
        engine.generate([[1]], max_tokens=1)
        assert not keys.isnan().any()
