"""A verdict says which of a model's lengths its prompts did not reach."""

import pytest

from trueup.tiny import FAMILIES, write_tiny
from trueup.verifying.checks import verify_here
from trueup.verifying.plan import Plan
from trueup.verifying.reach import unreached
from trueup_engine.families import parse_config

PLAIN = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}, "max_position_embeddings": 1 << 17}


def yarn(original):
    return {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": original}}


def notes(family, longest, **changes):
    config = {**FAMILIES[family].config, **PLAIN, **changes}
    return unreached(parse_config(config), config, longest)


@pytest.mark.parametrize(
    ("family", "changes", "enough", "words"),
    [
        ("gpt_oss", {"sliding_window": 4096}, 4097, "sliding window of 4,096"),
        ("llama4", {"attention_chunk_size": 8192}, 8193, "attention chunk of 8,192"),
        ("llama4", {"floor_scale": 8192}, 8192, "8,192 tokens from which the attention temperature"),
        ("deepseek_v32", {"index_topk": 2048}, 2049, "2,048 keys that the indexer keeps"),
        ("qwen3", yarn(4096), 4097, "RoPE's original context of 4,096"),
    ],
)
def test_a_length_is_noted_once_until_a_prompt_reaches_it(family, changes, enough, words):
    [note] = notes(family, enough - 1, **changes)
    assert words in note and note.endswith("--tokens makes one longer")
    assert not notes(family, enough, **changes)


def test_no_advice_is_given_that_cannot_be_followed():
    [note] = notes("qwen3", 160, **yarn(32768))
    assert note.endswith("--tokens cannot go so far")
    assert not notes("gpt_oss", 160, sliding_window=1 << 17)  # no request can fill it


def test_an_indexer_that_keeps_every_key_passes_with_a_note(tmp_path):
    result = verify_here(Plan(str(write_tiny("deepseek_v32", tmp_path, index_topk=64)), "cpu", "fp32", tokens=24))
    assert result.verdict == "pass" and any("its scores decide nothing" in note for note in result.notes)
