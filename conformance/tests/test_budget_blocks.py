"""Budgets are computed in blocks for speed, and must not depend on where those end."""

import numpy as np
import pytest

from trueup.budgets import scans
from trueup.budgets.attention import expected_attention
from trueup_reference import softmax_attention
from trueup_reference.recurrences import delta_rule, mamba2


def assert_same(blocked, whole):
    for ours, right in zip(blocked, whole, strict=True):
        np.testing.assert_allclose(ours.value, right.value, rtol=1e-9)
        np.testing.assert_allclose(ours.spread, right.spread, rtol=1e-9)


def test_attention_in_groups_of_heads(monkeypatch):
    normal = np.random.default_rng(0).standard_normal
    options = softmax_attention.Options(0.3, sinks=normal(10), k_scale=2 + normal(5), v_scale=2 + normal(5))
    sequence = normal((9, 10, 8)), normal((20, 5, 8)), normal((20, 5, 4)), options
    whole = expected_attention(*sequence, "fp32")
    monkeypatch.setattr(softmax_attention, "SCORES_PER_BLOCK", 800)
    assert [heads.stop for heads, _ in softmax_attention.head_groups(*sequence)] == [4, 8, 10]
    assert_same(expected_attention(*sequence, "fp32"), whole)


@pytest.mark.parametrize("kind", ["delta", "kda", "mamba"])
def test_a_scan_in_blocks_of_tokens(kind, monkeypatch):
    normal = np.random.default_rng(0).standard_normal
    q, k, v, gate, rate = normal((50, 2, 8)), normal((50, 2, 8)), normal((50, 2, 4)), normal((50, 2)), normal(2) - 3
    a = normal((50, 2, 8) if kind == "kda" else (50, 2))
    scan = mamba2(v, a, k, q, rate, normal(2), a[0]) if kind == "mamba" else delta_rule(q, k, v, a, gate, rate, a[0])
    state = normal((2, 4, 8))
    whole = scans.expected_scan(scan, state, dtype="bf16")
    monkeypatch.setattr(scans, "_BLOCK", 7)
    assert_same(scans.expected_scan(scan, state, dtype="bf16"), whole)
