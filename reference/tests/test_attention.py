import tracemalloc

import mpmath
import numpy as np
import pytest

from trueup_reference import attention, merge_states

TREE = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], dtype=bool)
OPTIONS = [
    {},
    {"causal": False},
    {"window": 3},
    {"chunk": 4},
    {"softcap": 1.5},
    {"sinks": np.array([0.5, -1.0, 3.0, 2.0])},
    {"k_scale": np.array([0.5, 1.7]), "v_scale": np.array([3.0, 0.3])},
    {"tree_mask": TREE},
    {"tree_mask": TREE, "window": 2},
    {"tree_mask": TREE, "chunk": 3},
    {"window": 4, "chunk": 6, "softcap": 2.0, "sinks": np.array([0.5, -1.0, 3.0, 2.0])},
]


def inputs(queries, keys, heads=4, kv_heads=2, dk=3, dv=2):
    rng = np.random.default_rng(0)
    shapes = ((queries, heads, dk), (keys, kv_heads, dk), (keys, kv_heads, dv))
    return [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]


def exact_row(q, k, v, scale, i, h, causal=True, window=None, chunk=None, softcap=None, **arrays):
    """The contract, read literally, for one query and head."""
    prefix, g, tree = len(k) - len(q), h // (q.shape[1] // k.shape[1]), arrays.get("tree_mask")
    k_scale, v_scale = (mpmath.mpf(arrays[name][g] if name in arrays else 1) for name in ("k_scale", "v_scale"))

    def position(j):
        return j if tree is None or j < prefix else prefix + int(tree[j - prefix].sum()) - 1

    weights, p = {}, position(prefix + i)
    for j in range(len(k)):
        if (causal and j > prefix + i) or (tree is not None and j >= prefix and not tree[i, j - prefix]):
            continue
        if (window and p - position(j) >= window) or (chunk and position(j) // chunk != p // chunk):
            continue
        score = mpmath.fdot(q[i, h].tolist(), k[j, g].tolist()) * k_scale * scale
        weights[j] = mpmath.exp(softcap * mpmath.tanh(score / softcap) if softcap else score)
    total = sum(weights.values()) + (mpmath.exp(arrays["sinks"][h]) if "sinks" in arrays else 0)
    out = [sum(w * float(v[j, g, c]) for j, w in weights.items()) * v_scale / total for c in range(v.shape[2])]
    return [float(x) for x in (*out, mpmath.log(total))]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options) or "plain")
@pytest.mark.parametrize("scale", [0.7, 400.0])
def test_agrees_with_mpmath(options, scale):
    q, k, v = inputs(4, 9)
    out, lse = attention(q, k, v, scale, **options)
    with mpmath.workdps(60):
        exact = np.array([[exact_row(q, k, v, scale, i, h, **options) for h in range(4)] for i in range(4)])
    np.testing.assert_allclose(np.dstack([out, lse]), exact, rtol=1e-12, atol=1e-13)


def test_blocks_do_not_change_the_answer():
    q, k, v = inputs(300, 3000, dk=64, dv=32)
    out, lse = attention(q, k, v, 0.1, window=2500)
    for query in (0, 17, 299):
        seen = slice(2700 + query - 2499, 2701 + query)
        weights = np.exp(0.1 * k[seen, 1].astype(float) @ q[query, 3].astype(float))
        np.testing.assert_allclose(out[query, 3], weights @ v[seen, 1] / weights.sum(), atol=1e-14)
        assert lse[query, 3] == pytest.approx(np.log(weights.sum()), rel=1e-14)


def test_memory_stays_far_below_the_inputs_at_long_contexts():
    q, k, v = inputs(48, 262_144, heads=1, kv_heads=1, dk=128, dv=128)
    tracemalloc.start()
    attention(q, k, v, 0.1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < k.nbytes + v.nbytes


def test_merging_two_halves_gives_the_whole():
    q, k, v = inputs(2, 10)
    halves = [attention(q, k[part], v[part], 1.0, causal=False) for part in (slice(3), slice(3, None))]
    for merged, whole in zip(merge_states(*halves[0], *halves[1]), attention(q, k, v, 1.0, causal=False), strict=True):
        np.testing.assert_allclose(merged, whole, atol=1e-14)


@pytest.mark.parametrize("empty", [-np.inf, np.inf])
def test_an_empty_state_adds_nothing(empty):
    junk, lse = np.full((2, 1, 3), np.nan), np.full((2, 1), empty)
    out, merged = merge_states(junk, lse, np.ones((2, 1, 3)), np.array([[2.0], [empty]]))
    assert out.tolist() == [[[1, 1, 1]], [[0, 0, 0]]]
    assert merged.tolist() == [[2], [-np.inf]]


def test_refuses_what_the_contract_excludes():
    with pytest.raises(ValueError, match="need causal"):
        attention(*inputs(1, 2), 1.0, causal=False, window=2)
    with pytest.raises(ValueError, match="do not fit"):
        attention(*inputs(3, 2), 1.0)
