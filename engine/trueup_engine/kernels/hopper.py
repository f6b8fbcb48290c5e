"""What the Gluon kernels share. Gluon leaves layouts and pipelines to the kernel, and has no interpreter."""

# Triton reads annotations as instructions.
# mypy: disable-error-code="no-untyped-def"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

# These were renamed after Triton 3.6.
load_box = getattr(tma, "async_load", tma.async_copy_global_to_shared)
load_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
team_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@gluon.constexpr_function
def team_layout(columns):
    """Of the [64, columns] sums of a team, which is the four warps that issue a wgmma together."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def axis(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """The indices along one of three axes."""
    if AXIS == 0:
        index = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        index = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        index = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return index


@gluon.jit
def uniform(value):
    """Shows the compiler that a warp's threads agree, so that it computes with the value once."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def advance(stage, phase, STAGES: gl.constexpr):
    """The next stage of a ring of buffers, and the phase of its barriers."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def await_products(PENDING: gl.constexpr):
    """Until at most so many of this team's asynchronous products are left. Gluon wants a tensor to depend on."""
    hopper.warpgroup_mma_wait(PENDING, deps=(gl.zeros([256], gl.float32, gl.BlockedLayout([2], [32], [4], [0])),))
