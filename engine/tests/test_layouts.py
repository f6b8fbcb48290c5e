"""Several ranks as users meet them. The suite `layouts` judges their numbers."""

import importlib.util
import sys

import numpy as np
import pytest
import torch

from trueup.tiny import write_tiny
from trueup_engine import BadCheckpoint, BadOption, BadRequest, Engine, RankFailed, RankPool
from trueup_engine.layout import Layout
from trueup_engine.parallel.experts import place_experts
from trueup_engine.parallel.journal import END, Collective, Journal, agree, disagreement, read_journal

SAMPLED = {"max_tokens": 10, "temperature": 0.8, "seed": 3, "ignore_eos": True, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def pool():
    with RankPool(4) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_tiny("qwen3_moe", tmp_path_factory.mktemp("moe"))


def test_spellings():
    assert Layout.parse(" TP = 4, dp=2 ,Overlap=ON") == Layout(tp=4, dp=2, overlap="on")
    assert str(Layout.parse("dp=2,pp=1,tp=4")) == "tp=4,dp=2"
    assert str(Layout.parse(None)) == "tp=1"


@pytest.mark.parametrize(
    ("layout", "rule"),
    [
        ("tp=4,dp=3", "dp must divide tp"),
        ("tp=2,ep=4", "ep must divide tp"),
        ("tp=4,dense=3", "dense must divide tp"),
        ("tp=3", "3 ranks cannot split 8 query heads"),
        ("pp=3", "at most the model's 2 layers"),
        ("tp=2,ep=2", "this llama model has none"),
        ("tp=2,redundant=2", "need ep above 1"),
        ("overlap=on", "several ranks"),
        ("tp=2,tp=4", "twice"),
        ("tp=0", "at least 1"),
        ("tp=2,padding=some", "auto or sum or max"),
        ("tp=999999", "at most 1024"),
        ("tp=128,dp=128", "use torchrun"),
        ("cp=2", "the settings are tp, pp"),
    ],
)
def test_an_impossible_layout_is_refused_with_its_rule(layout, rule, tiny):
    with pytest.raises(BadOption, match=rule):
        Engine(tiny["llama"], "cpu", layout=layout)


def test_experts_must_fill_the_ranks(moe):
    with pytest.raises(BadOption, match=r"ep must divide the .* experts plus redundant"):
        Engine(moe, "cpu", layout="tp=2,ep=2,redundant=1")


def test_each_rank_needs_a_share_of_the_vocabulary(tmp_path):
    with pytest.raises(BadOption, match="each rank needs one of the 3 tokens"):
        Engine(write_tiny("llama", tmp_path, vocab_size=3), "cpu", layout="tp=4")


def test_ranks_take_a_function_from_any_file_and_pass_on_that_it_declines(tiny, tmp_path, monkeypatch):
    file = tmp_path / "json.py"
    file.write_text(
        "from beside import WHY\n"
        "def attention(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale):\n"
        "    raise NotImplementedError(WHY)\n"
    )
    (tmp_path / "beside.py").write_text("WHY = 'only in bf16'")
    monkeypatch.syspath_prepend(tmp_path)
    with RankPool(2) as ranks:
        spec = importlib.util.spec_from_file_location("under_another_name", file)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        with monkeypatch.context() as patch, pytest.raises(BadOption, match="defined in the main script"):
            patch.setattr(module.attention, "__module__", "__main__")
            Engine(tiny["llama"], "cpu", backend=module.attention, layout="tp=2", ranks=ranks)
        with (
            Engine(tiny["llama"], "cpu", backend=module.attention, layout="tp=2", ranks=ranks) as engine,
            pytest.raises(RankFailed, match="only in bf16") as failure,
        ):
            engine.generate([[1, 2]])
    assert isinstance(failure.value.__cause__, NotImplementedError) and not ranks.folder.exists()


def test_an_interrupted_step_loses_nothing(pool, tiny, prompts, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    asked = prompts(20, 3)
    with Engine(tiny["llama"], "cpu", layout="tp=2,pp=2", ranks=pool) as engine:
        wanted = engine.generate(asked, **SAMPLED)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(pool, "wait", interrupt)
            engine.generate(asked[::-1], **SAMPLED)
        assert [each.token_ids for each in engine.generate(asked, **SAMPLED)] == [each.token_ids for each in wanted]
        engine.check_integrity()


def test_bad_input_leaves_the_ranks_usable(pool, tiny, tmp_path):
    surplus = write_tiny("llama", tmp_path)
    config = surplus / "config.json"
    config.write_text(config.read_text().replace('"mlp_bias": true', '"mlp_bias": false'))
    with pytest.raises(BadCheckpoint, match="surplus tensors"):
        Engine(surplus, "cpu", layout="pp=2", ranks=pool)
    with pytest.raises(BadOption, match="importable"):
        Engine(
            tiny["llama"],
            "cpu",
            backend=lambda q, k_cache, v_cache, page_table, q_lens, kv_lens, scale: q,
            layout="tp=2",
        )
    with Engine(tiny["llama"], "cpu", layout="tp=2,dp=2", ranks=pool) as engine:
        with pytest.raises(BadOption, match="no other engine"):
            Engine(tiny["llama"], "cpu", layout="tp=2", ranks=pool)
        with pytest.raises(BadRequest, match="lane must be from 0 to 1"):
            engine.submit([1], lane=2)
        with pytest.raises(BadOption, match="needs ep"):
            engine.rebalance()
        assert len(engine.generate([[1, 2]], max_tokens=2, ignore_eos=True)[0].token_ids) == 2


@pytest.mark.parametrize("layout", ["pp=2", "tp=2,pp=2,dp=2,overlap=on"])
def test_a_pipeline_under_pressure_gives_a_single_ranks_tokens(layout, pool, tiny, prompts):
    asked = prompts(20, 3, 17, 9, 25, 12, 6, 22)
    with Engine(tiny["qwen2"], "cpu") as alone:
        wanted = alone.generate(asked, prompt_logprobs=True, **SAMPLED)
    small = {"page_size": 4, "pool_tokens": 48, "step_tokens": 16}
    with Engine(tiny["qwen2"], "cpu", layout=layout, ranks=pool, graphs=True, **small) as engine:
        doomed = engine.submit(asked[0], **SAMPLED)
        ids, done, most_flying = [engine.submit(each, prompt_logprobs=True, **SAMPLED) for each in asked], {}, 0
        while engine.busy:
            done |= {update.request_id: update.completion for update in engine.step() if update.completion}
            most_flying = max(most_flying, 1 + len(engine._loop.flying))
            if any(doomed in step.request_ids for task in engine._loop.flying for step in task.steps):
                engine.abort(doomed)
            engine.check_integrity()
        stats = engine.stats()
    assert doomed not in done and most_flying == 2 and stats.preemptions and not stats.pools["full"].held
    assert [done[key].token_ids for key in ids] == [each.token_ids for each in wanted]
    scores = [[each.logprob for c in run for each in c.prompt_logprobs] for run in (map(done.get, ids), wanted)]
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_a_request_goes_to_the_lane_that_has_its_prefix(pool, tiny, prompts):
    [shared] = prompts(40)
    with Engine(tiny["llama"], "cpu", layout="tp=2,dp=2", ranks=pool) as engine:
        engine.submit(shared, max_tokens=1, lane=1)
        engine.step()
        assert engine.generate([[*shared, 5]], max_tokens=1)[0].cached_tokens == 32
        for _ in range(20):
            engine.submit(shared)
        assert min(len(lane.requests) for lane in engine.lanes) >= 7


def test_rebalancing_while_serving_moves_experts_and_no_token(pool, moe, prompts):
    asked = prompts(30, 8, 19)
    with Engine(moe, "cpu") as alone:
        wanted = alone.generate(asked, **SAMPLED)
    seen = []
    with Engine(moe, "cpu", layout="tp=2,dp=2,ep=2,redundant=2,rebalance=3", ranks=pool, graphs=True) as engine:
        engine.trace = lambda _: seen.append(str(engine.stats().placements))
        got = engine.generate(asked, **SAMPLED)
    assert [each.token_ids for each in got] == [each.token_ids for each in wanted]
    assert len(set(seen)) > 2


def test_a_placement_copies_the_busiest_experts_and_evens_the_work():
    load = np.array([1000, 900, 10, 10, 400, 400, 10, 10])
    placement = place_experts(load, 4, 3)
    copies = np.bincount(placement.ravel())
    work = (load / copies)[placement].sum(1)
    assert copies.min() == 1 and copies[:2].sum() == 6
    assert work.max() < 1.1 * work.mean()


def test_deterministic_mode_holds_across_ranks(pool, tiny, prompts):
    asked = prompts(33, 7, 50)
    with Engine(
        tiny["qwen3"], "cpu", "bf16", layout="tp=4", ranks=pool, deterministic=True, prefix_cache=False
    ) as engine:
        assert torch.equal(engine.logits(asked)[0], engine.logits(asked[:1])[0])


def least_bytes(layout, spec):
    """For each token, summed over the ranks, in float32: what any way of doing this layout must send."""
    row, layers, size = 4 * spec.hidden_size, len(spec.layers), layout.lane_size
    sums = 2 * (size - 1) * (layers + 1) + 2 * ((layout.dense or layout.tp) - 1) * layers
    return row * (sums + layout.pp - 1) + 4 * spec.vocab_size * (size - 1) / size


@pytest.mark.parametrize(
    "layout", ["tp=2", "tp=4", "pp=2", "tp=2,pp=2", "tp=4,dp=2", "tp=4,dp=4", "tp=4,dp=4,dense=1", "tp=4,overlap=on"]
)
def test_a_layout_sends_no_more_than_it_must(layout, pool, tiny, prompts):
    with Engine(tiny["llama"], "cpu", layout=layout, ranks=pool) as engine:
        engine.logits(prompts(*[32] * 4))
        assert sum(engine.stats().sent_bytes) / 128 == pytest.approx(least_bytes(engine.layout, engine.spec), rel=0.01)


def test_a_token_goes_once_to_each_rank_that_has_one_of_its_experts(pool, moe, prompts):
    traces = []
    with Engine(moe, "cpu", layout="tp=4,dp=4,ep=4,dense=1", ranks=pool, trace=traces.append) as engine:
        engine.logits(prompts(*[32] * 4))
        routing, sent = engine.spec.layers[0].mlp.routing, sum(engine.stats().sent_bytes)
    holder = np.argsort(place_experts(np.zeros(routing.experts), 4, routing.experts // 4).ravel()) // (
        routing.experts // 4
    )
    trips = sum(
        len(set(holder[ids]) - {trace.rank})
        for trace in traces
        for record in trace.records
        if record.op == "expert_choice"
        for ids in record.outputs["out"].tolist()
    )
    least = trips * 2 * 4 * engine.spec.hidden_size
    assert least < sent < 1.05 * least  # the rest is ids, weights and counts


def test_a_graphs_calls_are_noted_when_it_is_replayed(tmp_path):
    journal, call = Journal(tmp_path / "journal"), Collective("all_reduce", "a", (0, 1), "2 rows", 8)
    journal.begin(7)
    graph = journal.captured(lambda: journal.note(call) or (lambda x: x + 1))
    with (tmp_path / "journal").open("rb", 0) as file:
        assert journal.calls == read_journal(file, 7) == []
        assert graph(1) == 2 and journal.calls == read_journal(file, 7) == [call]
    journal.close()


def test_journals_name_the_first_call_that_differs():
    first, second = (Collective("all_reduce", name, (0, 1), "2 rows") for name in "ab")
    elsewhere = Collective("all_gather", "c", (0, 2), "1 row")
    assert disagreement({0: [first, elsewhere, second, END], 1: [first], 2: []}) is None
    assert "rank 0 calls all_reduce of a (2 rows), where rank 1 calls all_reduce of b" in disagreement(
        {0: [first], 1: [second]}
    )
    assert agree([[first, elsewhere, second], [first, second], [elsewhere]])
    assert not agree([[first, second], [second, first]]) and not agree([[first], []]) and not agree([[], [first]])
    assert "rank 1 calls no further collective" in disagreement({0: [first, second], 1: [first, END]})
