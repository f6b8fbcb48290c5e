import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from trueup.tiny import write_tiny
from trueup_reference import load_model


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Read-only checkpoints by family. qwen2 has one full and one windowed layer."""
    return {family: write_tiny(family, tmp_path_factory.mktemp(family)) for family in ("llama", "qwen2", "qwen3")}


@pytest.fixture
def prompts():
    rng = np.random.default_rng(0)
    return lambda *lengths: [rng.integers(0, 256, length).tolist() for length in lengths]


@pytest.fixture(scope="session")
def worst_error():
    """The largest gap between the reference's logits and those kept in the completions."""

    def measure(folder, completions):
        reference, gaps = load_model(folder), []
        for completion in completions:
            expected = reference.logits(completion.prompt_token_ids + completion.token_ids[:-1])
            gaps.append(np.abs(expected[-len(completion.logits) :] - completion.logits.numpy()).max())
        return np.max(gaps)

    return measure


@pytest.fixture(scope="session")
def errors_of():
    """Runs one of programs/ where Triton's interpreter was never switched on. None if it succeeds."""

    def run(program, *arguments):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = [sys.executable, program if program == "-c" else Path(__file__).parent / "programs" / program]
        done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True, timeout=600)
        return f"{done.stderr}exit status {done.returncode}" if done.returncode else None

    return run
