"""Makes Triton compile kernels for a GPU that is not there."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from trueup_engine.kernels import interpreter


def compile_in_place_of_launching(on_kernel, capability=90):
    """For the rest of this process, a launch only compiles its kernel, and gives it to `on_kernel`."""
    interpreter.enable, target = lambda: None, GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    triton.JITFunction.__getitem__ = lambda self, grid: (
        lambda *args, **kwargs: on_kernel(self.run(*args, grid=grid, warmup=True, **kwargs))
    )
