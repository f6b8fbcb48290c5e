"""The experts' Triton kernels, each program in a process of its own."""

import pytest
import torch

ON_A_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


@pytest.mark.parametrize(
    "command",
    [
        "expert_kernels.py cpu",
        "compile_experts.py",
        pytest.param("expert_kernels.py cuda", marks=ON_A_GPU),
        pytest.param("hopper_experts.py", marks=[*ON_A_GPU, pytest.mark.skipif(not HOPPER, reason="needs a Hopper")]),
    ],
)
def test_program(command, errors_of):
    assert errors_of(*command.split()) is None
