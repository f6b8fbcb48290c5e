"""Verify steps get a head start too, with the Triton backend's own plans. Torch stands in for its kernels."""

import itertools
import random
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import torch

from trueup.tiny import write_tiny
from trueup_engine import BadRequest, Draft, Engine, Proposer, SamplingParams
from trueup_engine.backends.flash import TritonBackend
from trueup_engine.backends.tiling import Chip
from trueup_engine.ops import Ops
from trueup_engine.overlap import HeadStart

GREEDY = {"temperature": 0, "ignore_eos": True}
EXTRAS = [{}] * 6 + [{"frequency_penalty": 2.0}, {"top_k": 3}, {"stop_token_ids": range(30)}, {"stop": ["a", "b"]}]
POISON = 258


class Planned(TritonBackend):
    """As in the kernel, a row sees those keys of its items that are in [low, high), and multiplies the rest by zero."""

    ops, follows = Ops(), True

    def __init__(self):
        super().__init__(Chip(132, 232448))

    def unsupported(self, spec):
        return []

    def run(self, plan, q, k_cache, v_cache, *_):
        spec, pieces = plan.spec, plan.pieces.numpy()[:, 0]
        group, out = spec.q_heads // spec.kv_heads, q.new_zeros(*q.shape[:2], spec.dv)
        slots = [[] for _ in q]
        for launch in plan.launches:
            items = launch.items.numpy()
            for request, first, count, start, stop, _, piece, *_ in items[items[:, 2] > 0].tolist():
                rows = np.arange(first, first + count) if piece < 0 else pieces[piece : piece + count]
                for token in rows[rows % group == 0] // group:
                    slots[token] += [(request, key) for key in range(start, stop)]
        for token, read in enumerate(slots):
            if read:
                request, key = torch.tensor(read).T
                place = plan.page_table[request, key // spec.page_size], key % spec.page_size
                scores = torch.einsum("hgd,khd->hgk", q[token].unflatten(0, (-1, group)), k_cache[place]) * spec.scale
                weights = scores.masked_fill((key < plan.lows[token]) | (key >= plan.highs[token]), -torch.inf)
                out[token] = torch.einsum("hgk,khd->hgd", weights.softmax(-1), v_cache[place]).flatten(0, 1)
        return out, None


class Knowing(Proposer):
    """It knows each output by its prompt, and gets some tokens wrong."""

    def __init__(self, completions=(), seed=0, errors=0.2, wrong=lambda token: (token + 1) % 256):
        self.whole = {tuple(each.prompt_token_ids): each.prompt_token_ids + each.token_ids for each in completions}
        self.rng, self.errors, self.wrong = random.Random(seed), errors, wrong

    def propose(self, request):
        return Draft.chain(self.continuation(request, 3))

    def continuation(self, request, count):
        whole = self.whole[tuple(request.tokens[: request.prompt_length])] + [0] * count
        count = self.rng.randrange(count + 1) if self.rng.random() < self.errors else count
        coming = whole[len(request.tokens) :][:count]
        return [self.wrong(token) if self.rng.random() < self.errors else token for token in coming]


class Interrupted(Exception):
    pass


def start(folder, speculate, **options):
    return Engine(folder, "cpu", backend=Planned(), speculate=speculate, graphs=True, draft_tokens=3, **options)


def plainly(folder, prompts, *params, **changes):
    with Engine(folder, "cpu") as engine:
        return engine.generate(prompts, *params, **changes)


def assert_same(done, plain):
    for each, expected in zip(done, plain, strict=True):
        assert (each.token_ids, each.text, each.finish_reason) == (
            expected.token_ids,
            expected.text,
            expected.finish_reason,
        )
        assert each.logprobs == pytest.approx(expected.logprobs, abs=2e-4)


@pytest.fixture
def landed(monkeypatch):
    """Counts the head starts' requests by (guesses before, how many of them held, whether it has some)."""
    seen, real = Counter(), HeadStart.land

    def land(started, cache):
        step = started.step
        for place, lease in enumerate(started.leases if step.slack is not None else ()):
            failed = step.kv_lens[place] - step.q_lens[place] - lease.computed
            outcome = step.slack[place], step.slack[place] - failed, step.q_lens[place] > 1
            seen[outcome if lease in cache.leases else "left"] += 1
        return real(started, cache)

    monkeypatch.setattr(HeadStart, "land", land)
    return seen


@pytest.mark.parametrize(("family", "pool_tokens"), [("qwen2", 92), ("llama4", 400), ("deepseek_v3", 400)])
def test_random_traffic_draws_the_tokens_of_plain_decoding(tmp_path, family, pool_tokens, landed):
    """With windows, chunks and latent attention. Requests arrive, wait, stop and give way, and steps fail."""
    rng, folder = random.Random(0), write_tiny(family, tmp_path)
    prompts = [[index, *rng.choices(range(256), k=rng.randrange(30))] for index in range(14)]
    params = [SamplingParams(rng.randint(1, 40), 3.0, seed=seed, **rng.choice(EXTRAS)) for seed in range(14)]
    plain, done = plainly(folder, prompts, params), {}
    with start(folder, Knowing(plain), page_size=4, pool_tokens=pool_tokens, max_requests=5) as engine:
        unsent, commit, calls = list(zip(prompts, params, strict=True)), engine.scheduler.commit, itertools.count()

        def failing(*arguments):
            if next(calls) % 9 == 8:
                raise Interrupted
            return commit(*arguments)

        engine.scheduler.commit = failing
        while unsent or engine.busy:
            if unsent and rng.random() < 0.25:
                engine.submit(*unsent.pop(0))
            engine.trace = (lambda _: None) if rng.random() < 0.04 else None
            with suppress(Interrupted):
                done |= {each.request_id: each.completion for each in engine.step() if each.completion}
            engine.check_integrity()
        assert bool(engine.stats().preemptions) == (pool_tokens < 100)
    assert_same([done[key] for key in sorted(done)], plain)
    assert {"left", (0, 0, True), *((3, held, True) for held in range(4))} <= set(landed)
    assert any(landed[3, held, False] for held in range(3))


def test_a_shared_prefix_and_split_keys_follow_too(tiny, prompts, landed):
    stem, *ends = prompts(256, 1, 2, 60, 63)
    batch = [stem + end for end in ends]
    plain = plainly(tiny["llama"], batch, max_tokens=14, **GREEDY)
    with start(tiny["llama"], Knowing([*plain, *plainly(tiny["llama"], [stem], max_tokens=1)])) as engine:
        engine.generate([stem], max_tokens=1)
        assert_same(engine.generate(batch, max_tokens=14, **GREEDY), plain)
    assert landed.total() > 10


def test_ngrams_guess_a_repetition_with_a_head_start(tiny, landed):
    settings = {"max_tokens": 60, "presence_penalty": -20.0, **GREEDY}
    with start(tiny["qwen3"], "ngram") as engine:
        assert_same(engine.generate([[5, 6, 7]], **settings), plainly(tiny["qwen3"], [[5, 6, 7]], **settings))
        assert engine.stats().steps < 25 and landed[3, 3, True] > 8


def test_a_few_drafts_in_a_large_batch_take_few_rows(tiny, prompts):
    batch = prompts(*range(4, 12))
    plain = plainly(tiny["llama"], batch, max_tokens=9, **GREEDY)
    proposer, knowing = Knowing(), Knowing(plain, errors=0)
    proposer.continuation = lambda request, count: knowing.continuation(request, count * (request.id == 3))
    with start(tiny["llama"], proposer) as engine:
        assert_same(engine.generate(batch, max_tokens=9, **GREEDY), plain)
        assert engine.stats().accepted == 6 and max(rows for rows, *_ in engine.replay.buckets) == 16


def test_guesses_keep_within_the_step_and_the_output(tiny, prompts, landed):
    batch, steps = prompts(1, 2, 3), []
    plain = plainly(tiny["llama"], batch, max_tokens=15, **GREEDY)
    with start(tiny["llama"], Knowing(plain, errors=0), step_tokens=7) as engine:
        prepare = engine.runner.prepare
        engine.runner.prepare = lambda step, buffers: steps.append(step) or prepare(step, buffers)
        assert_same(engine.generate(batch, max_tokens=15, **GREEDY), plain)
    assert max(step.q_lens.sum() for step in steps) == 7 and landed.total() > 10
    for step in steps:
        for request_id, count, end in zip(step.request_ids, step.q_lens, step.kv_lens, strict=False):
            assert end <= len(batch[request_id]) + 15 - (count > 1)


@pytest.mark.parametrize("ending", ["abort", "update", "failure"])
def test_an_overflow_that_nobody_reads_is_wiped(tiny, ending):
    prompt, settings = list(range(9)), {"max_tokens": 20, **GREEDY}
    plain = plainly(tiny["llama"], [prompt], **settings)
    with start(tiny["llama"], proposer := Knowing(plain, errors=0), page_size=4, pool_tokens=64) as engine:
        model, values = engine.runner.model, engine.runner.caches[0][1]
        model.embedding = model.embedding.index_fill(0, torch.tensor([POISON]), torch.nan)
        request_id = engine.submit(prompt, **settings)
        engine.step()
        proposer.continuation = lambda request, count: [*request.tokens[:3], *[POISON] * 9][:count]
        engine.step()
        assert values.isnan().any()
        proposer.continuation = lambda *_: ()
        if ending == "abort":
            engine.abort(request_id)
            engine.submit(prompt, **settings)
        elif ending == "update":
            engine._on_ranks(id)
        else:
            engine._loop._read_out = None
            with pytest.raises(TypeError):
                engine.step()
            del engine._loop._read_out
        updates = engine.step()
        assert not values.isnan().any()
        while engine.busy:
            updates += engine.step()
        assert_same([updates[-1].completion], plain)


@pytest.mark.parametrize("splitting", [{}, {"split_layers": 1, "split_tokens": 8}])
@pytest.mark.parametrize("computed", [0, 1])
def test_an_overflow_in_a_step_that_failed_reaches_nobody(tiny, splitting, computed, landed):
    """Ctrl-C comes while the host waits for a step. A later head start reads its slots, and multiplies them by zero."""
    settings = {"max_tokens": 20, **GREEDY}
    plain = plainly(tiny["llama"], [[1, 2]], **settings)
    proposer = Knowing()
    proposer.propose, proposer.continuation = lambda _: Draft.chain([7, 7, 7]), lambda *_: ()
    with start(tiny["llama"], proposer, page_size=32, pool_tokens=64, step_tokens=12, **splitting) as engine:
        model, read_out = engine.runner.model, engine._loop._read_out
        model.embedding = model.embedding.index_fill(0, torch.tensor([POISON]), torch.nan)

        def interrupted(step, *arguments):
            if POISON in step.token_ids:
                raise KeyboardInterrupt
            return read_out(step, *arguments)

        engine._loop._read_out = interrupted
        with pytest.raises(KeyboardInterrupt):
            engine.generate([[3] * 12 * computed + [POISON] * 12], **settings)
        assert_same(engine.generate([[1, 2]], **settings), plain)
        assert landed and not engine.runner.caches[0][1].isnan().any()


def test_a_subclass_with_its_own_plans_or_kernel_is_given_no_slack(tiny, landed):
    class Older(Planned):
        def plan(self, spec, batch, buffers):
            assert batch.slack is None
            return super().plan(spec, batch, buffers)

    class Running:
        run = Planned.run

    assert not type("Mixed", (Running, TritonBackend), {}).follows and type("Renamed", (TritonBackend,), {}).follows
    plain = plainly(tiny["llama"], [[1, 2]], max_tokens=12, **GREEDY)
    with Engine(tiny["llama"], "cpu", backend=Older(), speculate=Knowing(plain, errors=0), graphs=True) as engine:
        assert_same(engine.generate([[1, 2]], max_tokens=12, **GREEDY), plain)
        assert engine.stats().accepted > 5 and not landed


def test_a_guess_that_overflows_in_a_head_start_changes_nothing(tiny, prompts, landed):
    batch = prompts(13, 6, 2)
    plain = plainly(tiny["qwen2"], batch, max_tokens=24, **GREEDY)
    with start(tiny["qwen2"], Knowing(plain, errors=0.1, wrong=lambda _: POISON), page_size=4) as engine:
        model = engine.runner.model
        model.embedding = model.embedding.index_fill(0, torch.tensor([POISON]), torch.nan)
        assert_same(engine.generate(batch, max_tokens=24, **GREEDY), plain)
        assert engine.stats().preemptions == 3 and landed["left"]


@pytest.mark.parametrize(("family", "branches"), [("qwen3_next", 1), ("deepseek_v32", 1), ("llama", 2)])
def test_states_indexers_and_trees_wait_for_their_drafts(tmp_path, family, branches, landed):
    plain = plainly(folder := write_tiny(family, tmp_path), [[1, 2]], max_tokens=12, **GREEDY)
    with start(folder, Knowing(plain, errors=0), draft_branches=branches) as engine:
        assert_same(engine.generate([[1, 2]], max_tokens=12, **GREEDY), plain)
        assert engine.stats().accepted > 5 and not landed


def test_a_continuation_outside_the_vocabulary_is_refused(tiny):
    proposer = Knowing()
    proposer.propose, proposer.continuation = lambda _: Draft.of(), lambda _, count: [10**6] * count
    with start(tiny["llama"], proposer) as engine, pytest.raises(BadRequest, match="outside a vocabulary"):
        engine.generate([[1, 2]], max_tokens=12, **GREEDY)
