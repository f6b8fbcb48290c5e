"""The budgets on plain arrays: a real model's activations, derived frequencies, and the test of a distribution."""

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from trueup.budgets.gated_activation import expected_gated_activation
from trueup.budgets.linear import expected_linear
from trueup.budgets.rmsnorm import expected_rmsnorm
from trueup.budgets.rope import expected_rope
from trueup.budgets.sample import candidates
from trueup.draws import Draws
from trueup.dtypes import ARITHMETIC, to_torch
from trueup.faults.gated_activation import RoundsBeforeTheProduct
from trueup.faults.linear import EightRoundedParts
from trueup.faults.rmsnorm import RoundsBeforeTheWeight
from trueup.faults.rope import TableInTheDtype
from trueup_reference import load_model, round_to, token_probabilities
from trueup_reference.config import Config
from trueup_reference.rotary import read_rotary

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUGH = {
    "rmsnorm": (RoundsBeforeTheWeight, expected_rmsnorm),
    "linear": (EightRoundedParts, expected_linear),
    "rope": (TableInTheDtype, expected_rope),
    "gated_activation": (RoundsBeforeTheProduct, expected_gated_activation),
}


def used_by(kernel, budget, arrays, settings, dtype):
    arrays = {name: round_to(array, dtype) for name, array in arrays.items()}
    tensors = {name: torch.tensor(array).to(to_torch(dtype)) for name, array in arrays.items()}
    if "inv_freq" in settings:
        tensors |= {
            "positions": torch.tensor(settings["positions"]),
            "inv_freq": torch.tensor(settings["inv_freq"]).float(),
        }
    actual, expected = kernel(**(settings | tensors)), budget(**arrays, **settings, dtype=dtype)
    pairs = zip(expected, actual, strict=True) if isinstance(actual, tuple) else [(expected, actual)]
    return max(right.used(got.double().numpy()).max() for right, got in pairs)


def test_a_real_models_outliers_raise_no_false_alarm():
    shares, largest = [], []

    def judging(call):
        if call.kind in ROUGH and call.layer in (0, 11, 12, 28, 29):
            largest.extend(np.abs(x).max() for x in call.inputs.values())
            shares.extend(used_by(*ROUGH[call.kind], call.inputs | call.weights, call.settings, d) for d in ARITHMETIC)
        return call.compute()

    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    load_model(SMOL).logits(tokenizer.encode("A few channels of the first token grow very large.").ids, judging)
    assert max(largest) > 10_000
    assert max(shares) < 1


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 1e7},
        {"rope_type": "yarn", "rope_theta": 1e6, "factor": 32.0, "original_max_position_embeddings": 4096},
        {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
@pytest.mark.parametrize("head_dim", [64, 80, 96, 128])
def test_frequencies_derived_in_float32_fit_the_exact_ones(rope, head_dim):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = {"rope_parameters": rope, "head_dim": head_dim, "max_position_embeddings": 131072}
    derived = llama.LlamaRotaryEmbedding(llama.LlamaConfig(**config)).inv_freq
    settings = read_rotary(Config(config), head_dim).settings() | {"positions": np.arange(0, 131072, 997)}
    x = Draws(0, "x").normal(len(settings["positions"]), 1, head_dim)

    def kernel(**arguments):
        return TableInTheDtype(**(arguments | {"inv_freq": derived}))

    assert used_by(kernel, expected_rope, {"q": x, "k": x}, settings, "fp32") < 0.7


def draws_from(probabilities, count, seed):
    return np.searchsorted(probabilities.cumsum(), Draws(seed, "draws").uniform(count) * probabilities.sum())


def test_the_references_distribution_is_one_that_the_budget_allows():
    for seed in range(300):
        draws = Draws(seed, "settings")
        logits = np.round(draws.normal(20) * 2, seed % 3)  # whole numbers tie often
        choices = {
            "temperature": (0, 0.3, 1, 2),
            "top_k": (0, 1, 5, 50),
            "top_p": (1, 0.9, 0.5, 0.01),
            "min_p": (0, 0, 0.1, 1),
        }
        settings = {name: values[draws.integers(4, 1)[0]] for name, values in choices.items()}
        probabilities, allowed = token_probabilities(logits, **settings), candidates(logits, **settings)
        assert (allowed.sure <= (probabilities > 0)).all() and ((probabilities > 0) <= allowed.possible).all()
        assert allowed.used(draws_from(probabilities, 5000, seed)).max() < 0.8


def test_a_bias_of_two_points_shows_in_65537_draws():
    logits = np.log([0.5, 0.3, 0.2])
    assert candidates(logits).used(draws_from(np.array([0.52, 0.28, 0.2]), 65537, 0)).min() > 1


def test_either_side_of_a_tie_may_be_kept_and_nothing_below_it():
    allowed = candidates(np.array([2.0, 1.0, 1.0, 0.99]), top_k=2)
    for kept in ([1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 1, 0]):
        assert allowed.used(draws_from(allowed.weights * kept, 20000, 0)).max() < 1
    assert np.isinf(allowed.used(np.array([3, 4, -1]))).all()
