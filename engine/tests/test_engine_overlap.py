"""Starting the next step early changes no request's news."""

import gc
import random
from collections import defaultdict

import pytest
import torch

from trueup_engine import Engine
from trueup_engine.overlap import HeadStart
from trueup_engine.scheduler import Scheduler

OPTIONS = {"page_size": 4, "graphs": True}
EXTRAS = [{}] * 8 + [{"frequency_penalty": 2.0}, {"top_k": 3}, {"top_p": 0.2}, {"min_p": 0.9}, {"top_logprobs": 2}]


@pytest.fixture
def used(monkeypatch):
    """For each head start: "whole", "part" or "dropped", and whether requests were waiting."""
    fates, foresee, land, waiting = [], Scheduler.foresee, HeadStart.land, []

    def noting(scheduler, *arguments, **options):
        waiting.append(bool(scheduler.waiting))
        return foresee(scheduler, *arguments, **options)

    def landing(started, cache):
        landed = land(started, cache)
        fates.append(("dropped" if not landed else "whole" if landed[1] is started.hidden else "part", waiting[-1]))
        return landed

    monkeypatch.setattr(Scheduler, "foresee", noting)
    monkeypatch.setattr(HeadStart, "land", landing)
    return fates


def serve(folder, overlap, seed):
    """Requests arrive, stop on a token, are aborted and give way. Returns each one's scored tokens."""
    rng, news, ended = random.Random(seed), defaultdict(list), set()
    with Engine(folder, "cpu", pool_tokens=72, step_tokens=16, **OPTIONS) as engine:
        engine.overlap = overlap
        for clock in range(120):
            if clock < 80 and rng.random() < 0.2:
                prompt = [rng.randrange(3) for _ in range(rng.randint(1, 20))]
                settings = {"temperature": 5.0, "seed": clock, "stop_token_ids": range(20)} | rng.choice(EXTRAS)
                engine.submit(prompt, max_tokens=rng.randint(0, 30), **settings)
            if rng.random() < 0.1:
                engine.abort(rng.randrange(16))
            for update in engine.step():
                news[update.request_id] += filter(None, [update.token])
                ended |= {update.request_id} if update.completion else set()
            engine.check_integrity()
        assert not engine.busy
        return news, ended, engine.stats().preemptions


def test_every_request_has_the_same_news_with_and_without_overlap(tiny, used):
    """An arrival may start a step later, so an abort can find it a token shorter."""
    preemptions = 0
    for seed in range(3):
        (plain, ended, _), (overlapped, ended_too, gave_way) = (serve(tiny["qwen2"], on, seed) for on in (False, True))
        assert len(ended & ended_too) > 5
        for key in plain:
            for one, other in zip(plain[key], overlapped[key], strict=key in ended & ended_too):
                assert (other.token_id, *other.top) == (one.token_id, *one.top)
                assert other.logprob == pytest.approx(one.logprob, abs=1e-4)
        preemptions += gave_way
    assert preemptions and {fate for fate, _ in used} == {"whole", "part", "dropped"}


@pytest.mark.parametrize("limit", [{"max_requests": 1}, {"pool_tokens": 16}])
def test_a_queue_stops_head_starts_only_when_its_first_request_fits(tiny, used, limit):
    with Engine(tiny["llama"], "cpu", **OPTIONS, **limit) as engine:
        engine.overlap = True
        engine.generate([[1] * 9, [2] * 9], max_tokens=7, ignore_eos=True)
        assert engine.stats().steps == 14 and used == [("whole", True)] * 5 + [("whole", False)] * 5


def test_an_arrival_waits_for_one_head_start_at_most(tiny):
    with Engine(tiny["llama"], "cpu", **OPTIONS) as engine:
        engine.overlap, first = True, engine.submit([1], ignore_eos=True)
        engine.step()
        second = engine.submit([2, 3], ignore_eos=True)
        assert [[each.request_id for each in engine.step()] for _ in range(2)] == [[first], [first, second]]


def test_no_collection_runs_within_a_step(tiny):
    collecting = []
    with Engine(tiny["llama"], "cpu", trace=lambda _: collecting.append(gc.isenabled())) as engine:
        engine.generate([[1]], max_tokens=1)
    assert collecting == [False] and gc.isenabled()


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
