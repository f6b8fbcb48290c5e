"""The activation of an MLP without a gate."""

# Triton reads annotations as instructions.
# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.kernels.rowwise import gated


@triton.jit
def activation(x, out, count, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    values = tl.load(x + place, mask=place < count, other=0).to(tl.float32)
    if ACTIVATION == "quick_gelu":  # noqa: SIM108 (only the chosen branch may be compiled)
        result = values / (1 + tl.exp(-1.702 * values))
    else:
        result = gated(values, 1.0, ACTIVATION)
    tl.store(out + place, result, mask=place < count)
