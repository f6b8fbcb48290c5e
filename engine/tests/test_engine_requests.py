"""Sampling, text, and the life of a request."""

import subprocess
import sys
from collections import Counter

import psutil
import pytest
import torch
from tokenizers import Tokenizer, decoders, models

from trueup_engine import CacheCorrupt, Engine, SamplingParams
from trueup_engine.backends import as_function
from trueup_engine.backends.portable import TorchBackend
from trueup_engine.text import TextStream

GO_ON = SamplingParams(max_tokens=20, ignore_eos=True)


@pytest.fixture
def engine(tiny):
    with Engine(tiny["qwen2"], "cpu", page_size=4) as engine:
        yield engine
        assert engine.busy or not any(pool.held for pool in engine.stats().pools.values())


def drain(engine):
    updates = []
    while engine.busy:
        updates += engine.step()
        engine.check_integrity()
    return {update.request_id: update.completion for update in updates if update.completion}


def test_logprobs_are_those_of_the_raw_logits(engine, prompts):
    [prompt] = prompts(9)
    options = {"temperature": 2, "top_k": 9, "repetition_penalty": 3, "seed": 1, "top_logprobs": 2}
    [done] = engine.generate([prompt], GO_ON, prompt_logprobs=True, logits_from=0, **options)
    logprobs, following = done.logits.log_softmax(-1), prompt[1:] + done.token_ids
    found = [each.logprob for each in done.prompt_logprobs] + done.logprobs
    assert found == pytest.approx(logprobs[range(len(following)), following].tolist())
    assert [list(top) for top in done.top_logprobs] == logprobs[8:].topk(2).indices.tolist()


def test_penalties(engine, prompts):
    [prompt] = prompts(60)
    penalties = {"repetition_penalty": 1.3, "presence_penalty": -2.5, "frequency_penalty": 0.7}
    plain, done = engine.generate([prompt] * 2, [GO_ON, GO_ON.updated(penalties)], logits_from=59)
    for place, logits in enumerate(done.logits.clone()):
        for token in {*prompt, *done.token_ids[:place]}:
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
        for token, count in Counter(done.token_ids[:place]).items():
            logits[token] -= 0.7 * count - 2.5
        assert done.token_ids[place] == logits.argmax()
    assert plain.token_ids == plain.logits.argmax(-1).tolist() != done.token_ids


def test_a_seed_decides_whatever_the_batch_mates_do(engine, tiny, prompts):
    batch, seeded = prompts(6, 6, 6), GO_ON.updated({"temperature": 1.5, "seed": 2**64 - 1})
    alone, other = engine.generate([batch[2]] * 2, [seeded, seeded.updated({"seed": 0})])
    with Engine(tiny["qwen2"], "cpu", page_size=4, pool_tokens=40) as tight:
        crowded = tight.generate(batch, [GO_ON.updated({"temperature": 1, "top_p": 0.5}), GO_ON, seeded])[2]
    assert crowded.preemptions
    assert crowded.token_ids == alone.token_ids != other.token_ids


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_each_filter_reaches_the_sampler(narrow, engine):
    greedy, filtered = engine.generate(["ab"] * 2, [GO_ON, GO_ON.updated({"temperature": 5, **narrow})])
    assert greedy.token_ids == filtered.token_ids


def test_stop_tokens_and_strings(engine):
    wild = GO_ON.updated({"temperature": 3, "seed": 0, "max_tokens": 60})
    [whole] = engine.generate("hello", wild)
    assert whole.text == engine.intake.codec.tokenizer.decode(whole.token_ids)
    assert "".join(update.text for update in engine.stream("hello", wild)) == whole.text
    stop = next(pair for at in range(5, 50) if (pair := whole.text[at : at + 2]).isascii())
    [cut] = engine.generate("hello", wild, stop=stop)
    assert (cut.text, cut.finish_reason) == (whole.text.split(stop)[0], "stop")
    [ended] = engine.generate("hello", wild, stop_token_ids=[whole.token_ids[3]])
    assert (ended.token_ids, ended.finish_reason, whole.finish_reason) == (whole.token_ids[:4], "stop", "length")


def test_the_end_token_comes_from_the_generation_config(tmp_path, tiny):
    for file in tiny["llama"].iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(259))}}}')
    ended, ignored = Engine(tmp_path, "cpu").generate(["a", "a"], [SamplingParams(), GO_ON])
    assert (len(ended.token_ids), ended.text, len(ignored.token_ids)) == (1, "", 20)


def pieces(tokenizer, prompt, tokens, stop=()):
    stream = TextStream(tokenizer, prompt, stop)
    return [stream.push(token) for token in tokens if not stream.stopped] + [stream.flush()]


def test_text_holds_back_half_characters_and_possible_stops(engine):
    tokenizer = engine.intake.codec.tokenizer
    assert pieces(tokenizer, "€€".encode(), "é🙂".encode()) == ["", "é", "", "", "", "🙂", ""]
    assert pieces(tokenizer, b"a", b"b\xe2\x82") == ["b", "", "", "\N{REPLACEMENT CHARACTER}"]
    assert pieces(tokenizer, b"a", b"xaacaabz", ["ab"]) == ["x", "", "a", "ac", "", "a", "", ""]
    assert pieces(tokenizer, b"a", b"xa", ["ab"]) == ["x", "", "a"]


def test_text_keeps_the_spaces_of_a_sentencepiece_vocabulary():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert pieces(tokenizer, [0], [1, 4, 0, 2, 3, 2, 3, 1]) == [" b", "", " a", "", "é", "", "é", " b", ""]


def test_chat_prompt_leaves_users_text_as_text(engine):
    prompt = engine.chat_prompt([{"role": "user", "content": "{{ 7 }}"}])
    assert prompt == [256, *b"user\n{{ 7 }}", 257, 256, *b"assistant\n"]


def test_generate_and_stream_lose_nobody_elses_updates(engine):
    [expected] = engine.generate("first", GO_ON)
    submitted, stream = engine.submit("first", GO_ON), engine.stream("first", GO_ON)
    tokens = [next(stream).token.token_id]
    engine.generate("second", GO_ON, max_tokens=30)
    assert tokens + [update.token.token_id for update in stream] == expected.token_ids
    assert drain(engine)[submitted].token_ids == expected.token_ids


def test_abort_evict_and_closing_a_stream(engine, prompts):
    running = engine.submit(prompts(30)[0], GO_ON)
    engine.step()
    waiting = engine.submit("later")
    assert engine.abort(waiting).token_ids == []
    assert (engine.abort(running).finish_reason, engine.abort(running)) == ("abort", None)
    stream = engine.stream("abc", GO_ON)
    next(stream)
    stream.close()
    assert not engine.busy
    assert (engine.evict(2), engine.evict(), engine.cache.root.children) == (4, 10, {})
    engine.check_integrity()


def test_an_aborted_request_has_no_more_news(engine):
    aborted, kept = engine.submit("first", GO_ON), engine.submit("second", GO_ON)
    engine.generate("third", GO_ON, max_tokens=3)
    assert len(engine.abort(aborted).token_ids) == 3
    assert [update.request_id for update in engine.step()] == [kept] * 4


def test_ids_may_come_from_numpy_or_torch(engine):
    ids = torch.tensor([5, 6, 7])
    spellings = [ids.tolist(), ids, list(ids), ids.numpy(), list(ids.numpy())]
    first, *others = engine.generate(spellings, GO_ON, max_tokens=2)
    assert all(other.token_ids == first.token_ids for other in others)
    assert engine.generate([ids], stop_token_ids=torch.tensor(first.token_ids))[0].token_ids == first.token_ids[:1]


def test_a_step_that_raises_can_be_tried_again(engine):
    [expected] = engine.generate("hello", GO_ON)
    request = engine.submit("hello", GO_ON)
    engine.trace = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        engine.step()
    engine.trace = None
    assert drain(engine)[request].token_ids == expected.token_ids


def test_logits_that_are_not_finite_end_only_their_request(engine):
    bad, good = overflowing(engine).generate([[258, 1], [1, 2]], GO_ON, temperature=1, top_p=0.9, seed=0, max_tokens=3)
    assert (bad.finish_reason, bad.token_ids, good.finish_reason) == ("error", [], "length")


def overflowing(engine):
    """Token 258 now gives keys and values that are not finite."""
    engine.runner.model.embedding = engine.runner.model.embedding.index_fill(0, torch.tensor([258]), torch.nan)
    return engine


def test_an_overflow_does_not_spoil_the_prefix_before_it(engine, prompts):
    [prefix] = prompts(13)
    [expected] = engine.generate([prefix], GO_ON)
    engine.evict()
    assert overflowing(engine).generate([[*prefix, 258]])[0].finish_reason == "error"
    assert engine.generate([prefix], GO_ON)[0].token_ids == expected.token_ids


@pytest.mark.parametrize("steps", [2, 99], ids=["aborted in its prompt", "run to its end"])
def test_an_overflow_leaves_nothing_in_pages_that_are_used_again(steps, tiny, prompts):
    def multiplies_junk_by_zero(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, window=None):
        out = as_function(TorchBackend())(
            q=q,
            k_cache=k_cache,
            v_cache=v_cache,
            page_table=page_table,
            q_lens=q_lens,
            kv_lens=kv_lens,
            scale=scale,
            window=window,
        )
        return out + 0 * v_cache[page_table.long()].sum()

    options = {"page_size": 4, "step_tokens": 16, "pool_tokens": 64}
    with Engine(tiny["qwen2"], "cpu", backend=multiplies_junk_by_zero, **options) as engine:
        [expected] = engine.generate([[1, 2]], GO_ON)
        bad = overflowing(engine).submit([258, *prompts(50)[0]], max_tokens=1)
        for _ in range(steps):
            engine.step()
            engine.check_integrity()
        engine.abort(bad)
        engine.evict()
        assert engine.generate([[1, 2]], GO_ON)[0].token_ids == expected.token_ids


def test_a_step_does_the_same_work_however_long_the_queue(tiny):
    def lines_run(queued):
        with Engine(tiny["llama"], "cpu", max_requests=4) as engine:
            for _ in range(queued):
                engine.submit([1, 2, 3])
            events, earlier = [], sys.gettrace()

            def count(frame, event, argument):
                events.append(event)
                return count

            sys.settrace(count)
            try:
                engine.scheduler.schedule()
                engine.abort(queued - 1)
            finally:
                sys.settrace(earlier)
            return events.count("line")

    lines_run(10)  # the first call fills NumPy's and Python's own caches
    assert lines_run(10_000) == lines_run(10)


def test_a_large_pool_takes_no_memory_until_it_is_used(tiny):
    before = psutil.Process().memory_info().rss
    with Engine(tiny["llama"], "cpu", pool_tokens=2**21) as engine:  # 2 GiB
        engine.generate("hello")
        assert psutil.Process().memory_info().rss - before < 2**28


def _share(cache, a, b):
    cache.groups[0].release(b.tables[0][-1])
    b.tables[0][-1] = a.tables[0][-1]
    cache.groups[0].hold(a.tables[0][-1])


def _swap(cache, a, b):
    a.tables[0][-2], b.tables[0][-2] = b.tables[0][-2], a.tables[0][-2]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda cache, a, b: cache.groups[0].allocate(), "reference counts"),
        (lambda cache, a, b: cache.groups[0].release(a.tables[0][-1]), "reference counts"),
        (lambda cache, a, b: cache.groups[0].freed.append(a.tables[0][-1]), "counted twice"),
        (lambda cache, a, b: cache.groups[0].holders.pop(cache.groups[0].allocate()), "lost"),
        (lambda cache, a, b: cache.root.child((1,)), "nothing needs"),
        (lambda cache, a, b: a.path[1].pages.clear(), "disagree"),
        (lambda cache, a, b: a.tokens.reverse(), "other tokens"),
        (lambda cache, a, b: cache.open([1], 0), "open leases"),
        (_share, "is shared"),
        (_swap, "another prefix"),
    ],
)
def test_the_integrity_check_notices(damage, message, engine, prompts):
    for prompt in prompts(22, 22):
        engine.submit(prompt, GO_ON)
    engine.step()
    engine.check_integrity()
    damage(engine.cache, *engine.scheduler.running.values())
    with pytest.raises(CacheCorrupt, match=message):
        engine.check_integrity()
    engine.scheduler.requests.clear()  # a damaged cache cannot be released
    for group in engine.cache.groups:
        group.holders.clear()


def test_the_command(engine, tiny, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(map(str, pytestconfig.getini("pythonpath"))))

    def run(*arguments):
        command = [sys.executable, "-m", "trueup", "generate", tiny["qwen2"], *arguments, "--device", "cpu"]
        return subprocess.run(command, capture_output=True, timeout=120, check=False)

    [expected] = engine.generate([engine.chat_prompt([{"role": "user", "content": "hi"}])], max_tokens=9)
    done = run("hi", "--chat", "--max-tokens", "9", "--decode-backend", "torch", "--no-prefix-cache")
    assert (done.returncode, done.stdout.decode()) == (0, expected.text + "\n")
    refused = run("")
    assert (refused.returncode, refused.stderr.strip()) == (2, b"trueup: the prompt is empty")
