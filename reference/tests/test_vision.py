"""Qwen2-VL and Qwen2.5-VL with images, against transformers."""

import numpy as np
import pytest
import torch

from trueup.draws import Draws
from trueup.tiny import write_tiny
from trueup_reference import ModelError, load_model
from trueup_reference.parts.vision import Image

TEXT = {"vocab_size": 97, "hidden_size": 72, "intermediate_size": 44, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 6, "num_key_value_heads": 3, "bos_token_id": 1, "eos_token_id": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 300.0}
TOWER = {"depth": 3, "num_heads": 3, "patch_size": 2, "temporal_patch_size": 3, "spatial_merge_size": 3}
TOWERS = {
    "qwen2_vl": {"embed_dim": 36, "hidden_size": 72, "mlp_ratio": 3},
    "qwen2_5_vl": {"hidden_size": 36, "out_hidden_size": 72, "intermediate_size": 20, "window_size": 13}
    | {"fullatt_block_indexes": [1], "hidden_act": "gelu_pytorch_tanh", "rope_parameters": {"rope_theta": 50.0}},
}


def prompt_for(model):
    """It starts with an image, and has a tall and a wide one whose last windows are partial."""
    tower, draws, tokens, images = model.decoder.tower, Draws(0, "images"), [], []
    for rows, columns in ((1, 1), (5, 2), (3, 7)):
        grid = rows * tower.merge, columns * tower.merge
        images.append(Image(draws.normal(grid[0] * grid[1], np.prod(tower.embedding.shape[1:])).astype(float), grid))
        tokens += [tower.image_token] * rows * columns + draws.integers(80, 3).tolist()
    return tokens, images


@pytest.fixture
def gap(oracle):
    def largest(path):
        model = load_model(path)
        tokens, images = prompt_for(model)
        theirs = oracle(
            path,
            tokens,
            pixel_values=torch.from_numpy(np.concatenate([each.patches for each in images])),
            image_grid_thw=torch.tensor([[1, *each.grid] for each in images]),
            mm_token_type_ids=(torch.tensor([tokens]) == model.decoder.tower.image_token).int(),
        )
        return np.abs(model.logits(tokens, images=images) - theirs).max()

    return largest


@pytest.mark.parametrize("family", TOWERS)
def test_tiny_checkpoints_in_the_published_spelling(gap, tmp_path, family):
    old = {"rope_parameters": ..., "rope_theta": 40.0, "rope_scaling": {"type": "mrope", "mrope_section": [4, 7, 5]}}
    assert gap(write_tiny(family, tmp_path, tie_word_embeddings=family == "qwen2_vl", **old)) < 1e-10


@pytest.mark.parametrize("family", TOWERS)
def test_checkpoints_that_transformers_saved(gap, saved_by_transformers, tmp_path, family):
    text = TEXT | {"rope_parameters": YARN | {"mrope_section": [1, 3, 2]}, "max_position_embeddings": 64}
    flat = dict.fromkeys([*TEXT, "pad_token_id"], ...)
    settings = {"text_config": text, "vision_config": TOWER | TOWERS[family], "image_token_id": 90}
    assert gap(saved_by_transformers(tmp_path, family, **flat, **settings)) < 1e-10


def test_images_must_fit_their_placeholders(tmp_path):
    model = load_model(write_tiny("qwen2_vl", tmp_path / "sees"))
    tokens, images = prompt_for(model)
    for wrong, cause in (
        (images[::-1], "image 0 needs 21 placeholders"),
        ([*images, images[0]], "no placeholders"),
        ([Image(images[0].patches, (1, 4))], "multiples of 2"),
        ([Image(images[0].patches[:, 1:], (2, 2))], "patches are"),
    ):
        with pytest.raises(ModelError, match=cause):
            model.logits(tokens, images=wrong)
    with pytest.raises(ModelError, match="no vision tower"):
        load_model(write_tiny("qwen2", tmp_path / "blind")).logits(tokens, images=images)
