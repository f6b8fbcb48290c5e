"""Ascend A2 and A3 through torch_npu. It has not run on an NPU: see docs/hardware.md."""
