import hashlib

import pytest
import torch

import trueup
from trueup.case_ids import case_id, parse_case
from trueup.contract import Scope
from trueup.errors import CannotRun
from trueup.harness.pace import Pace
from trueup.harness.sampling import sample
from trueup.harness.shrinking import shrink
from trueup.ops import load_operation, operation_names
from trueup.ops.attention import OPERATION
from trueup.ops.attention.case import CHOICES, AttentionCase

EVERYTHING = Scope(frozenset(OPERATION.optional), ("bf16", "e4m3"))


@pytest.mark.parametrize("op", operation_names())
def test_ids_round_trip(op):
    operation = load_operation(op)
    scope = Scope(frozenset(operation.optional), ("fp16",))
    for case in [case for _, case in operation.edge_cases(scope)] + sample(operation.strategy(scope), 1):
        assert parse_case(case_id(case)) == case


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("window=3", "not a case id"),
        ("atention:", "unknown operation"),
        ("attention:windw=3", "unknown field 'windw'"),
        ("attention:window=three", "three"),
        ("attention:requests=5/2", "new tokens <= keys"),
        ("attention:requests=5", "bad case id"),
        ("attention:lse=maybe", "neither true nor false"),
        ("attention:softcap=nan", "must be positive"),
        ("attention:requests=1/99999999999", "at most"),
    ],
)
def test_a_bad_id_names_its_cause(text, cause):
    with pytest.raises(CannotRun, match=cause):
        parse_case(text)


def test_stored_ids_keep_their_tensors():
    """Users store case ids. If this digest changes, their reproducers no longer mean what they meant."""
    base = "attention:seed=5,requests=3/40+0/0+1/35,kv_heads=2,group=2"
    ids = [f"{base},{name}={choice}" for name, choices in CHOICES.items() if name != "pool" for choice in choices]
    ids += [f"{base},kv_dtype=e4m3,scales=head,sinks=true,tree=true", "attention:dk=576,dv=512,values=census"]
    digest = hashlib.sha256()
    for text in ids:
        for value in trueup.arguments(text).values():
            is_tensor = isinstance(value, torch.Tensor)
            digest.update(value.double().nan_to_num().numpy().tobytes() if is_tensor else repr(value).encode())
    assert digest.hexdigest()[:16] == "1e2a7b94e1d93d89"


def test_only_named_options_are_tested():
    scope = Scope(frozenset({"window"}), ("bf16",))
    cases = [case for _, case in OPERATION.edge_cases(scope)] + sample(OPERATION.strategy(scope), 0)
    assert {name for case in cases for name in case.parameters()} == {"window"}


def test_the_seed_decides_the_random_cases():
    first, again, other = (sample(OPERATION.strategy(EVERYTHING), seed) for seed in (1, 1, 2))
    assert first == again and sample(OPERATION.strategy(EVERYTHING), 1, most=7) == first[:7]
    assert len(set(first) - set(other)) > 80


def test_an_earlier_call_has_the_same_shapes():
    for _, case in OPERATION.edge_cases(EVERYTHING):
        if case.after in ("contents", "lengths"):
            now, before = (OPERATION.problem(each).arguments("cpu") for each in (case, case.earlier()))
            assert all(value.shape == before[name].shape for name, value in now.items() if hasattr(value, "shape"))
            assert not torch.equal(now["q"], before["q"])


def test_a_huge_pool_reaches_past_int32():
    arguments = trueup.arguments("attention:pool=huge,dk=192,dv=128")
    assert int(arguments["page_table"].min()) * arguments["v_cache"].stride(0) > 2**31


def test_shrinking_finds_the_exact_edge():
    start = AttentionCase(requests=((3, 70), (5, 40000)), kv_heads=4, window=300, sinks=True, scores="peaked", seed=9)
    small = shrink(start, lambda case: case.sinks and case.longest > 16384)
    assert small == AttentionCase(requests=((1, 16385),), sinks=True)


def test_cases_are_fitted_to_a_slow_kernel():
    pace, large = Pace(), AttentionCase(requests=((1, 100_000),))
    pace.record(AttentionCase(requests=((1, 100),)), 50.0)  # compiling
    pace.record(AttentionCase(requests=((1, 1000),)), 0.1)
    assert pace.at_most(large) == pytest.approx(10)
    assert 5000 < pace.fitted(large, 1.0).longest <= 10_000
