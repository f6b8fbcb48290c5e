"""NextN against transformers' MtpModel, and the EAGLEs against transformers' Llama layer."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from trueup.draws import Draws
from trueup.tiny import write_tiny
from trueup.tiny.drafts import add_nextn, write_eagle
from trueup_reference import ModelError, load_model
from trueup_reference.drafts import load_draft

KNOWN, GUESSED = Draws(0, "known").integers(200, 30).tolist(), [7, 150]


def states_of(model):
    return model(torch.tensor([KNOWN[:-1]]), output_hidden_states=True).hidden_states


def unrolled(layer, features):
    """`layer` maps token ids and features to the next features and the logits."""
    for _ in range(len(GUESSED) + 1):
        outputs, logits = layer(torch.tensor([KNOWN[1:] + GUESSED])[:, : features.shape[1]], features)
        features = torch.cat([features, outputs[:, -1:]], 1)
    return logits[0].numpy()


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_nextn(family, tmp_path, load_oracle, true_float64):
    from transformers.modeling_layers import MtpModel

    folder = add_nextn(family, write_tiny(family, tmp_path))
    with true_float64():
        model = load_oracle(folder)
        model._keys_to_ignore_on_load_unexpected = {r"model\.layers\.2.*"}
        draft = MtpModel.from_pretrained(model).double().eval()

        def layer(ids, features):
            outputs = draft.forward_layer(0, features, 1 + torch.arange(ids.shape[1])[None], None, input_ids=ids)
            return outputs, draft.shared_head(outputs)

        expected = unrolled(layer, states_of(model)[-1])
    assert np.abs(load_draft(load_model(folder), "nextn").logits(KNOWN, GUESSED) - expected).max() < 1e-10


@pytest.mark.parametrize("kind", ["eagle", "eagle3"])
def test_eagle(kind, tmp_path, load_oracle, true_float64):
    from transformers.models.llama import modeling_llama as llama

    target = write_tiny("qwen3", tmp_path, num_hidden_layers=8)
    folder, third = write_eagle(kind, target, tmp_path / "draft"), kind == "eagle3"
    stored = load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("midlayer.").removeprefix("layers.0."): x.double() for name, x in stored.items()}
    config = llama.LlamaConfig(**json.loads((folder / "config.json").read_text()), attn_implementation="eager")

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], config.rms_norm_eps)

    def fc(*parts):
        return torch.nn.functional.linear(torch.cat(parts, -1), tensors["fc.weight"], tensors.get("fc.bias"))

    with true_float64():
        model, block, rotary = (
            load_oracle(target),
            llama.LlamaDecoderLayer(config, 0),
            llama.LlamaRotaryEmbedding(config),
        )
        for name, parameter in block.named_parameters():
            parameter.data = tensors[name] if "proj" in name else parameter.data

        def layer(ids, features):
            if third:
                tokens = norm("input_layernorm", model.model.embed_tokens(ids))
                x, joined = features, torch.cat([tokens, norm("hidden_norm", features)], -1)
            else:
                x = joined = fc(tensors["embed_tokens.weight"][ids], features)
            mask = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)
            x = x + block.self_attn(joined, rotary(x, torch.arange(ids.shape[1])[None]), mask[None, None])[0]
            x = x + block.mlp(norm("post_attention_layernorm", x))
            return x, norm("norm", x) @ tensors["lm_head.weight"].T if third else model.lm_head(x)

        states = states_of(model)  # the input of each layer, and then the normalised output
        expected = unrolled(layer, fc(states[2], states[8 // 2], states[8 - 3]) if third else states[-1])
    draft = load_draft(load_model(target), folder)
    assert np.abs(draft.logits(KNOWN, GUESSED) - expected).max() < 1e-10
    assert not third or draft.token_ids.tolist() == stored["t2d"].nonzero()[:, 0].tolist()


def test_a_missing_nextn_layer_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"layers\.2\.eh_proj"):
        load_draft(load_model(write_tiny("glm4_moe", tmp_path)), "nextn")
