"""transformers as the oracle of every family, with each float32 step inside it widened to float64."""

import json
import math
from contextlib import contextmanager
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch.overrides import TorchFunctionMode

from trueup.draws import Draws
from trueup_reference import load_model

PROMPT = Draws(0, "prompt").integers(97, 70)
SIZES = {
    "vocab_size": 97,
    "hidden_size": 60,
    "intermediate_size": 44,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "pad_token_id": None,
}


def wider(value):
    return torch.float64 if value is torch.float32 else torch.complex128 if value is torch.complex64 else value


class Widened(TorchFunctionMode):
    """transformers casts norms, RoPE, softmax, routers and recurrent state to float32 whatever the model's dtype."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.frombuffer, torch.Tensor.view, torch.asarray):  # these reinterpret bytes
            return function(*args, **kwargs)
        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wider, args), **{key: wider(value) for key, value in kwargs.items()})


@contextmanager
def in_true_float64():
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Widened(), torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(default)


@pytest.fixture(scope="session")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def true_float64():
    """A context manager. Load a model inside it too, for its RoPE tables."""
    return in_true_float64


@pytest.fixture(scope="session")
def auto_class(transformers):
    def for_config(config):
        sees = hasattr(config, "vision_config")
        return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM

    return for_config


@pytest.fixture(scope="session")
def load_oracle(transformers, auto_class):
    def load(path, **options):
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        model, notes = auto_class(transformers.AutoConfig.from_pretrained(path)).from_pretrained(
            path, dtype=torch.float64, output_loading_info=True, **(eager | options)
        )
        assert not notes["missing_keys"], "transformers would fill these at random"
        return model.double().eval()

    return load


@pytest.fixture(scope="session")
def oracle(load_oracle):
    def logits(path, token_ids=PROMPT, **inputs):
        """`inputs` go to the model's forward."""
        with in_true_float64():
            return load_oracle(path)(torch.tensor(np.array([token_ids])), **inputs).logits[0].numpy()

    return logits


@pytest.fixture(scope="session")
def difference(oracle):
    def largest(path, token_ids=PROMPT, twin=None):
        """Between the reference's logits and transformers', which runs `twin` if it cannot run `path`."""
        return np.abs(load_model(path).logits(token_ids) - oracle(twin or path, token_ids)).max()

    return largest


@pytest.fixture(scope="session")
def rewritten():
    def write(source, folder, config=dict, tensors=dict):
        """A twin of a checkpoint: `config` and `tensors` each map the old dictionary to the new."""
        folder.mkdir(parents=True, exist_ok=True)
        stored = {name: each for file in source.glob("*.safetensors") for name, each in load_file(file).items()}
        changed = {name: np.ascontiguousarray(each) for name, each in tensors(stored).items()}
        save_file(changed, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config(json.loads((source / "config.json").read_text()))))
        return folder

    return write


def loud(name, shape):
    normal = torch.from_numpy(Draws(2, name).normal(*shape))
    if name.endswith("A_log"):  # a slow decay, so that the state remembers
        return 0.3 * normal + math.log(0.5)
    return 0.2 * normal + ("norm" in name) - 2 * name.endswith("dt_bias")


@pytest.fixture(scope="session")
def saved_by_transformers(transformers, auto_class):
    def save(folder, model_type, dtype=torch.float32, **settings):
        """A sharded checkpoint whose every tensor is random. `settings` go over SIZES, and `...` removes a key."""
        settings = {key: value for key, value in (SIZES | settings).items() if value is not ...}
        config = transformers.AutoConfig.for_model(model_type, **deepcopy(settings))  # it edits nested ones
        model = auto_class(config).from_config(config)
        biases = [(name, each) for name, each in model.named_buffers() if "correction_bias" in name]
        for name, tensor in [*model.named_parameters(), *biases]:
            tensor.data = loud(name, tensor.shape)
        model.to(dtype).save_pretrained(folder, max_shard_size="40KB")
        assert (folder / "model.safetensors.index.json").exists()
        return folder

    return save
