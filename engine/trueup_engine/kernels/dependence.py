"""Programmatic dependent launch: a kernel starts while earlier ones run, and waits before it reads their results."""

# Triton reads annotations as instructions.
# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def admit_next(EARLY: tl.constexpr):
    """Lets the next kernel in at once, for a program that waits for its weights before it calls `await_inputs`."""
    if EARLY:
        cuda.gdc_launch_dependents()


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    """Every program must call this before it stores anything, or loads what a kernel of this package wrote.

    A kernel then ends only after all those before it, so waiting for the last one is waiting for all. The next kernel
    is let in first, so several may be waiting at once. None can starve an earlier one of room: it starts only when
    every program of that one has come this far.
    """
    if EARLY:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


@triton.jit
def prefetch(places):
    """Into the L2 cache, which is coherent, so it may come before `await_inputs`. Not for the interpreter."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [places.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )
