"""The determinism suite finds what it is for, and says where."""

import pytest
import torch

from trueup.determinism import Trial
from trueup.determinism.checking import check
from trueup.engine_faults.batch_dependence import FAULTS
from trueup.errors import Unavailable
from trueup.reproducers import read_reproducer, replay
from trueup_engine.backends import FunctionBackend
from trueup_engine.ops import invariant, portable


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_is_named(fault):
    [finding] = fault.detect().findings
    assert finding.kind == "value"
    assert fault.found_in in finding.summary


def test_a_reproducer_passes_once_the_backend_is_mended(tmp_path, monkeypatch):
    monkeypatch.setattr("trueup.replaying.prepare_process", str)  # it would switch the interpreter on
    [finding] = check(Trial("llama"), tmp_path, FAULTS[0].backend()).findings
    assert replay(read_reproducer(tmp_path / finding.reproducer)) == 0


def test_a_finding_outlives_a_reproducer_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    [finding] = check(Trial("llama"), tmp_path / "file" / "failures", FAULTS[0].backend()).findings
    assert FAULTS[0].found_in in finding.summary
    assert "could not be written" in finding.detail and not finding.reproducer


def test_a_backend_without_the_mode_is_not_run():
    def attention(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale):
        return q

    with pytest.raises(Unavailable, match="no deterministic mode"):
        check(Trial("llama"), backend=FunctionBackend(attention))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_rows_of_an_odd_width_keep_their_bits(activation):
    """The tiny models' widths are all multiples of a vector register's."""
    x = torch.randn(37, 154, generator=torch.Generator().manual_seed(0)) * 4

    def chain(ops, rows):
        return ops.linear(ops.gated_activation(ops.rmsnorm(rows, x[0], 0.1), activation), x[:11, :77], x[1, :11])

    together = chain(invariant, x)
    assert torch.equal(together, torch.cat([chain(invariant, row) for row in x.split(1)]))
    assert (together - chain(portable, x)).norm() < 1e-6 * together.norm()
