"""The merged weights are PEFT's, for adapters that PEFT itself has saved."""

import json

import numpy as np
import pytest
import torch

from trueup.tiny import write_tiny
from trueup.tiny.adapters import write_adapter
from trueup_reference import ModelError, load_model

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

PATTERNS = {
    "rank_pattern": {r"0\.self_attn\.q_proj": 3, "q_proj": 5, "proj": 7},
    "alpha_pattern": {"^model.*up_proj": 2.5},
}
pytestmark = pytest.mark.filterwarnings("ignore:The following rank_pattern keys")  # "proj" must match nothing
TOKENS = list(range(3, 200, 9))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "r": 4, "lora_alpha": 6, **PATTERNS},
        {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1], "use_rslora": True, "r": 2},
    ],
)
def test_weights_and_logits_equal_those_of_peft(settings, tmp_path):
    folder = write_tiny("llama", tmp_path / "base")
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings)).double().eval()
    adapted.save_pretrained(tmp_path / "adapter")
    model = load_model(folder, adapter=tmp_path / "adapter")
    with torch.no_grad():
        unmerged = adapted(torch.tensor([TOKENS])).logits[0].numpy()
    assert np.abs(model.logits(TOKENS) - unmerged).max() < 1e-4  # transformers' norms and RoPE run in float32
    assert np.abs(load_model(folder).logits(TOKENS) - unmerged).max() > 0.1
    for name, weight in adapted.merge_and_unload().state_dict().items():
        assert np.abs(model.tensors.read(name) - weight.numpy()).max() < 1e-14, name


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 4}, "lora_A.weight has shape"),
    ],
)
def test_what_is_not_plain_lora_is_refused(change, named, tmp_path):
    folder = write_tiny("llama", tmp_path / "base")
    file = write_adapter(folder, tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ModelError, match=named):
        load_model(folder, adapter=file.parent)
