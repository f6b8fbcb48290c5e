import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from trueup.tiny import FAMILIES, write_tiny, write_twin
from trueup_reference import load_model


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.twin])
def test_a_quantised_checkpoint_equals_its_plain_twin(family, tmp_path, difference):
    assert difference(write_tiny(family, tmp_path / "stored"), twin=write_twin(family, tmp_path / "twin")) < 1e-10


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path, transformers):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = load_file(write_tiny("gpt_oss-mxfp4", tmp_path) / "model.safetensors")
    name = "model.layers.0.mlp.experts.gate_up_proj"
    theirs = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"], dtype=torch.float64)
    assert np.array_equal(load_model(tmp_path).tensors.read(name), theirs)


def test_fp8_blocks_are_read_as_transformers_reads_them(tmp_path, transformers):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    folder = write_tiny("qwen3-fp8-block", tmp_path, hidden_size=256, intermediate_size=384)
    stored, name = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    theirs = Fp8Dequantize(None)._dequantize_one(stored[name], stored[f"{name}_scale_inv"])
    assert np.array_equal(load_model(folder).tensors.read(name).astype(np.float32), theirs)
