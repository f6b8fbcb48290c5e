"""`trueup tiny`."""

import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from trueup.cli import build_app
from trueup.errors import CannotRun
from trueup.tiny import FAMILIES
from trueup.tiny.servable import servable_sizes, write_servable
from trueup_engine.families import parse_config
from trueup_reference import load_model
from trueup_reference.families import read_decoder


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_sizes_make_a_model(family):
    config = {**FAMILIES[family].config, **servable_sizes(FAMILIES[family].config)}
    assert parse_config(config).hidden_size == read_decoder(config).width == 512


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_transformers_loads_it_and_agrees(tmp_path, family):
    transformers = pytest.importorskip("transformers")
    done = CliRunner().invoke(build_app(), ["tiny", family, str(tmp_path), "--set", "rms_norm_eps=0.02"])
    assert done.exit_code == 0, done.output
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], return_dict=True)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert (model.generation_config.eos_token_id, model.config.rms_norm_eps) == (tokenizer.eos_token_id, 0.02)
    logits = model(torch.tensor([ids])).logits[0].detach().numpy()
    assert np.abs(logits - load_model(tmp_path).logits(ids)).max() < 1e-4
    config = json.loads((tmp_path / "config.json").read_text())
    widths = [config.get(key) for key in ("head_dim", "kv_lora_rank", "qk_rope_head_dim", "v_head_dim")]
    assert widths == ([128, None, None, None] if family == "llama" else [None, 512, 64, 128])


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    for target in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(CannotRun, match="not an empty folder"):
            write_servable("llama", target)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "overrides", [{"num_key_value_heads": 3}, {"hidden_size": "wide"}, {"hiden_size": 64}, {"vocab_size": 10}]
)
def test_bad_settings_leave_nothing(tmp_path, overrides):
    with pytest.raises(CannotRun, match="setting"):
        write_servable("llama", tmp_path / "model", overrides=overrides)
    assert not list(tmp_path.iterdir())
