"""What Triton kernels must compute. The same assertions hold for the repaired interpreter and for a GPU.

Usage: python triton_semantics.py cpu|cuda
"""

import itertools
import sys

import torch

from trueup_engine.kernels import interpreter

DEVICE = sys.argv[1]
if DEVICE == "cpu":
    interpreter.enable()
    interpreter.enable()

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

E4M3, E5M2, BF16, FP16, FP32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32
BLOCK = 1024
differences = []


def code_points(dtype):
    """Every value; for float32, every tie between bf16, fp16 and fp8 neighbours and the values on both sides."""
    if dtype == FP32:
        ties = (torch.arange(1 << 16)[:, None] << 16) + torch.tensor([0, 0x1000, 0x3000, 0x8000])
        return torch.cat([ties - 1, ties, ties + 1]).to(torch.int32).view(FP32).flatten()
    return torch.arange(1 << 16).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def same(actual, expected, what):
    actual, expected = actual.cpu().double(), expected.double()
    if (wrong := (actual != expected) & ~(actual.isnan() & expected.isnan())).any():
        differences.append(f"{what}: {wrong.sum()} differ, such as {actual[wrong][0]} for {expected[wrong][0]}")


@triton.jit
def elementwise_kernel(x, y, out, factor, OP: tl.constexpr, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    if OP == "cast":
        result = a.to(out.dtype.element_ty)
    elif OP == "truncate":
        result = a.to(out.dtype.element_ty, fp_downcast_rounding="rtz")
    elif OP == "add":
        result = a + b
    elif OP == "subtract":
        result = a - b
    elif OP == "multiply":
        result = a * b
    elif OP == "negate":
        result = -a
    elif OP == "less":
        result = a < b
    elif OP == "equal":
        result = a == b
    elif OP == "maximum":
        result = tl.maximum(a, b)
    elif OP == "constant":
        result = tl.where(a > 1.5, a * 0.3, -2.7)
    elif OP == "argument":
        result = a * factor
    elif OP == "fma":
        result = tl.fma(a, b, a)
    elif OP == "logic":
        result = (a > 0 and b > 0) or a < -1
    elif OP == "tanh":
        result = libdevice.tanh(a)
    elif OP == "pow":
        result = libdevice.pow(a, b)
    elif OP == "fast_exp":
        result = libdevice.fast_expf(a)
    elif OP == "assembly":
        result = tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=r,r", [a], tl.float32, True, 1)
    tl.store(out + i, result)


def elementwise(op, x, y=None, dtype=FP32):
    out = torch.empty(len(x), dtype=dtype, device=DEVICE)
    size = len(x) if DEVICE == "cpu" and len(x).bit_count() == 1 else BLOCK
    elementwise_kernel[(len(x) // size,)](x.to(DEVICE), (x if y is None else y).to(DEVICE), out, 0.3, op, size)
    return out


def check_casts():
    for source, target in itertools.permutations((E4M3, E5M2, BF16, FP16, FP32), 2):
        if source.itemsize == target.itemsize == 1:
            continue  # the compiler has no such cast
        x = code_points(source)
        if (DEVICE, source, target) == ("cuda", E5M2, BF16):
            x = (
                x.float().nan_to_num(0, 0, 0).to(source)
            )  # Triton 3.6 compiles this cast to give numbers for inf and NaN
        largest = torch.finfo(target).max if target.itemsize == 1 else torch.inf
        same(elementwise("cast", x, dtype=target), x.float().clamp(-largest, largest).to(target), (source, target))
    x = code_points(FP32).nan_to_num()
    same(elementwise("truncate", x, dtype=BF16), (x.view(torch.int32) & -65536).view(FP32), "toward zero")
    whole = torch.arange(-1024, 1024, dtype=torch.int32)
    same(elementwise("cast", whole, dtype=BF16), whole.to(BF16), "int to bf16")
    x = code_points(BF16).nan_to_num()
    same(elementwise("cast", x, dtype=torch.int32), x.double().trunc().clamp(-(2**31), 2**31 - 1), "bf16 to int")


def check_arithmetic():
    for dtype in (BF16, FP16):
        a = code_points(dtype)
        b = a[torch.randperm(len(a))]
        expected = {
            "add": a + b,
            "subtract": a - b,
            "multiply": a * b,
            "negate": -a,
            "less": a < b,
            "equal": a == b,
            "maximum": torch.where(a.isnan() | (b > a), b, a),
            "constant": torch.where(a > 1.5, a * torch.tensor(0.3, dtype=dtype), -2.7),
            "argument": a.float() * 0.3,
            "logic": ((a > 0) & (b > 0)) | (a < -1),
        }
        for op, value in expected.items():
            same(elementwise(op, a, b), value, (op, dtype))
        a, b = (torch.randint(-255, 255, (2, BLOCK)) / 16).to(dtype)
        same(elementwise("fma", a, b), (a.double() * b.double() + a.double()).to(dtype), ("fma", dtype))


def check_library():
    a, b = torch.rand(2, BLOCK) * 4
    for op, value in {"tanh": a.tanh(), "pow": a**b, "fast_exp": a.exp(), "assembly": a.exp2()}.items():
        torch.testing.assert_close(elementwise(op, a, b).cpu(), value)


@triton.jit
def matrix_kernel(x, y, product, folds, total, N: tl.constexpr):
    i = tl.arange(0, N)
    square = i[:, None] * N + i[None, :]
    a, b = tl.load(x + square), tl.load(y + square)
    tl.store(product + square, tl.dot(a, b))
    a = a.to(tl.bfloat16)
    tl.store(folds + i, tl.sum(a, 1))
    tl.store(folds + N + i, tl.min(a, 1))
    tl.store(folds + 2 * N + i, tl.argmax(a, 1))
    tl.store(folds + 3 * N + i, tl.max(tl.cumsum(a, 1), 1))
    tl.atomic_add(total + i % 2, tl.min(a, 1))


def check_products_and_reductions():
    for dtype in (BF16, FP16, E4M3, E5M2):
        a, b = torch.randint(-3, 4, (2, 64, 64)).float()  # every sum is exact
        product, folds = torch.empty(64, 64, device=DEVICE), torch.empty(4, 64, device=DEVICE)
        total = torch.zeros(2, dtype=BF16, device=DEVICE)
        matrix_kernel[(1,)](a.to(dtype).to(DEVICE), b.to(dtype).to(DEVICE), product, folds, total, 64)
        same(product, a @ b, ("dot", dtype))
        same(folds, torch.stack([a.sum(1), a.amin(1), a.argmax(1), a.cumsum(1).amax(1)]), ("reductions", dtype))
        same(total, a.amin(1).view(-1, 2).sum(0), "atomic add")


@triton.autotune([triton.Config({"STEP": 2}, num_warps=warps) for warps in (1, 2)], key=[])
@triton.jit
def loop_kernel(bounds, out, stride: tl.int64, enabled, STEP: tl.constexpr):
    total = tl.full([], 0, tl.int64)
    for i in range(tl.load(bounds), tl.load(bounds + 1), STEP):
        total += i * stride + i.to(tl.int64)
    for i in tl.range(tl.load(bounds + 1), num_stages=2):
        total += i
    if enabled:
        tl.store(out, total)


def check_loops():
    out = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    loop_kernel[(1,)](torch.tensor([3, 8], dtype=torch.int32, device=DEVICE), out, 1 << 30, True)
    assert out.item() == (3 + 5 + 7) * ((1 << 30) + 1) + 28


torch.manual_seed(0)
assert not interpreter.has_run()
for check in (check_casts, check_arithmetic, check_library, check_products_and_reductions, check_loops):
    check()
assert not differences, "\n".join(differences)
assert interpreter.has_run() == (DEVICE == "cpu")
