"""Triton's interpreter, repaired so that kernels compute on a CPU what they compute on a GPU.

One difference is kept: a float32 `tl.dot` is exact here, where a GPU defaults to TF32.
"""

import os
import sys


def enable() -> None:
    """Interpret every Triton kernel of this process from now on. There is no way back."""
    if "triton" in sys.modules and not is_on():
        raise RuntimeError(
            "Triton was imported before its interpreter was switched on, so it cannot run kernels on a CPU. "
            "Call trueup_engine.kernels.interpreter.enable() earlier, or set TRITON_INTERPRET=1."
        )
    os.environ["TRITON_INTERPRET"] = "1"
    import trueup_engine.kernels.repairs  # noqa: F401


def is_on() -> bool:
    """Whether Triton has been imported with its interpreter on."""
    standard = sys.modules.get("triton.language.standard")
    return standard is not None and type(standard.zeros).__name__ == "InterpretedFunction"


def has_run() -> bool:
    """Whether any kernel has been interpreted in this process."""
    interpreter = sys.modules.get("triton.runtime.interpreter")
    return interpreter is not None and hasattr(interpreter.interpreter_builder, "grid_idx")
