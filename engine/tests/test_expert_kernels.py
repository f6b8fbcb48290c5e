"""The experts' Triton kernels, each program in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize(
    "command",
    [
        "expert_kernels.py cpu",
        "compile_experts.py",
        pytest.param("expert_kernels.py cuda", marks=[pytest.mark.cuda, NO_GPU]),
    ],
)
def test_program(command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    program, *arguments = command.split()
    subprocess.run([sys.executable, Path(__file__).parent / "programs" / program, *arguments], check=True, timeout=600)
