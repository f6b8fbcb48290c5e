"""`trueup verify` on latent and sparse attention."""

import numpy as np
import pytest
import torch

from trueup.budgets.layer_norm import expected_layer_norm
from trueup.engine_faults.latent import FAULTS
from trueup.verifying.checks import verify_here
from trueup.verifying.plan import Plan
from trueup_engine import Engine

CAUSES = {
    "mla-absorbed-scale": "scale is about 0.17, not 0.162, on one route only",
    "mla-expanded-scale": "scale is about 0.17, not 0.162, on one route only",
    "mla-mscale-dropped": "mscale_all_dim is left out",
    "mla-scale-of-the-latent": "from the cache's 80 channels",
    "mla-rope-layout": "the two halves",
    "mla-merge-in-base-2": "only in the long request, only in steps with a prompt",
    "mla-prefix-lost": "only in the long request, only in steps with a prompt",
    "mla-rope-part-in-e5m2": "of k_rope",
    "mla-latents-in-fp8": "more coarsely than bf16",
    "mla-rope-part-not-cast": "of k_rope",
    "mla-latents-as-bytes": "read in another dtype",
    "index-rope-layout": "neighbouring channels, not",
    "index-norm-bias": "the bias is missing",
    "index-weights-ignored": "weights are ignored",
    "index-one-key-short": "at most 23 keys, not 24",
    "index-keys-not-stored": "of index_key",
    "index-cache-stale": "only in decoding steps",
    "sparse-choice-ignored": "position 24",
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_is_found_where_it_is(fault):
    result = fault.detect()
    assert result.verdict == "fail"
    assert result.findings[0].summary.startswith(f"layer {fault.layer}, {fault.op}: ")
    assert CAUSES[fault.name] in result.findings[0].summary


def test_the_default_workload_mixes_both_routes_and_merges_several_chunks():
    plans = []

    def watched(*arguments, **options):
        engine = Engine(*arguments, **options)
        mixer = engine.runner.model.blocks[0].mixer
        attend = mixer.attend
        mixer.attend = lambda *given: plans.append(given[-2]) or attend(*given)
        return engine

    assert verify_here(Plan("tiny:deepseek_v3", "cpu", "fp32", backend="torch"), watched).verdict == "pass"
    assert any(plan.absorbed and len(each.pieces) > 2 for plan in plans for each in plan.expansions)


def test_the_ascend_stand_in_runs_the_published_sizes_and_declines_others():
    assert verify_here(Plan("tiny:deepseek_v2_lite", "cpu", "bf16", backend="ascend", tokens=24)).verdict == "pass"
    assert "576/512 or 192/128" in verify_here(Plan("tiny:deepseek_v32", "cpu", "bf16", backend="ascend")).reason


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16"), (torch.float32, "fp32")]
)
@pytest.mark.parametrize("offset", [0, 30])
def test_honest_layer_norms_keep_to_their_budget(dtype, name, offset):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(*shape, generator=generator).to(dtype) for shape in ((64, 1280), (1280,), (1280,)))
    x += offset
    expected = expected_layer_norm(*(each.double().numpy() for each in (x, weight, bias)), 1e-6, dtype=name)
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    one_pass = ((wide - mean) * (wide.square().mean(-1, keepdim=True) - mean**2 + 1e-6).rsqrt()).to(dtype)
    for out in (torch.nn.functional.layer_norm(x, [1280], weight, bias, 1e-6), one_pass * weight + bias):
        assert expected.used(out.double().numpy()).max() < 0.6
    assert np.max(expected.used((1.05 * one_pass * weight + bias).double().numpy())) > 1
