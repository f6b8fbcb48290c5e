"""Triton is switched to its interpreter for good, so each of these runs a program in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROGRAMS = Path(__file__).parent / "programs"
CUDA = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
)


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)
    return done.stderr if done.returncode else None


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_interpreter_and_the_gpu_compute_alike(device):
    assert not python(PROGRAMS / "triton_semantics.py", device)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_recorded_run_follows_later_plans(device):
    assert not python(PROGRAMS / "replay_backend.py", "triton", device)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_fusions_keep_to_the_budgets_of_their_parts(device):
    assert not python(PROGRAMS / "fused_kernels.py", device)


def test_kernels_compile_for_hopper_within_its_memory_and_registers():
    assert not python(PROGRAMS / "compile_for_gpu.py")


def test_loading_backends_leaves_triton_alone_and_a_late_interpreter_is_refused():
    program = """
import sys
from trueup_engine.backends import load_backend
from trueup_engine.kernels import interpreter
load_backend("triton")
assert "triton" not in sys.modules and not interpreter.has_run()
import triton
interpreter.enable()
"""
    assert "RuntimeError: Triton was imported before its interpreter" in python("-c", program)
