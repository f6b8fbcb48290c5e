"""Triton is switched to its interpreter for good, so each of these runs a program in a process of its own."""

import pytest
import torch

CUDA = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_interpreter_and_the_gpu_compute_alike(device, errors_of):
    assert not errors_of("triton_semantics.py", device)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_recorded_run_follows_later_plans(device, errors_of):
    assert not errors_of("replay_backend.py", "triton", device)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_fusions_keep_to_the_budgets_of_their_parts(device, errors_of):
    assert not errors_of("fused_kernels.py", device)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_projections_take_empty_and_strided_tensors(device, errors_of):
    assert not errors_of("odd_projections.py", device)


def test_kernels_compile_for_hopper_within_its_memory_and_registers(errors_of):
    assert not errors_of("compile_for_gpu.py")


def test_loading_backends_leaves_triton_alone_and_a_late_interpreter_is_refused(errors_of):
    program = """
import sys
from trueup_engine.backends import load_backend
from trueup_engine.kernels import interpreter
load_backend("triton")
assert "triton" not in sys.modules and not interpreter.has_run()
import triton
interpreter.enable()
"""
    assert "RuntimeError: Triton was imported before its interpreter" in errors_of("-c", program)


def test_a_narrow_recurrent_head_compiles_for_hopper_with_sound_descriptors(errors_of):
    assert not errors_of("compile_recurrent.py")
