"""`trueup generate --ids`, for holding a port's output beside the engine's."""

import pytest
from typer.testing import CliRunner

from trueup.cli import build_app
from trueup.errors import CannotRun
from trueup.tiny import write_tiny
from trueup_reference import load_model


def generate(folder, prompt, *options):
    arguments = ["generate", str(folder), prompt, "--ids", "--device=cpu", "--max-tokens=3", "--ignore-eos", *options]
    return CliRunner().invoke(build_app(), arguments, catch_exceptions=False).stdout


def test_ids_in_give_the_references_ids_out_without_a_tokenizer(tmp_path):
    folder, tokens = write_tiny("llama", tmp_path), [5, 17, 200]
    for file in folder.glob("tokenizer*"):
        file.unlink()
    for _ in range(3):
        tokens.append(int(load_model(folder).logits(tokens)[-1].argmax()))
    for prompt in ("5 17 200", "[5, 17,200]\r\n"):
        assert generate(folder, prompt) == " ".join(map(str, tokens[3:])) + "\n"


@pytest.mark.parametrize(
    ("arguments", "words"), [(["5 x"], "'x' is not one"), (["5", "--chat"], "does not go with"), (["99999"], "vocab")]
)
def test_what_is_not_a_list_of_its_ids_is_refused(tmp_path, arguments, words):
    with pytest.raises(CannotRun, match=words):
        generate(write_tiny("llama", tmp_path), *arguments)
