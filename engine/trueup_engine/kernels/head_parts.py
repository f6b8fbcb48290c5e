"""A head's channels as a tuple of *parts*, each [rows, a power of two].

Any head size fits with little padding, and the parts share their address arithmetic. PART is the widest.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment"
import triton
import triton.language as tl


@triton.constexpr_function
def _part_size(first, width, widest):
    """Tensor cores take no side shorter than 16."""
    return max(16, 1 << (min(widest, width - first) - 1).bit_length())


@triton.jit
def zero_parts(ROWS: tl.constexpr, WIDTH: tl.constexpr, PART: tl.constexpr, CUTS: tl.constexpr = 1):
    parts = ()
    for first in tl.static_range(0, WIDTH, PART):
        for _ in tl.static_range(CUTS):
            parts += (tl.zeros([ROWS, _part_size(first, WIDTH, PART) // CUTS], tl.float32),)
    return parts


@triton.jit
def load_parts(rows, stride, WIDTH: tl.constexpr, PART: tl.constexpr, OPERAND: tl.constexpr):
    parts = ()
    for first in tl.static_range(0, WIDTH, PART):
        channel = first + tl.arange(0, _part_size(first, WIDTH, PART))[None, :]
        if first + channel.shape[1] <= WIDTH:
            part = tl.load(rows[:, None] + channel * stride)
        else:
            part = tl.load(rows[:, None] + channel * stride, mask=channel < WIDTH, other=0.0)
        parts += (part.to(OPERAND),)
    return parts


@triton.jit
def store_parts(rows, parts, live, WIDTH: tl.constexpr, PART: tl.constexpr):
    for i in tl.static_range(len(parts)):
        channel = i * PART + tl.arange(0, parts[i].shape[1])[None, :]
        tl.store(rows[:, None] + channel, parts[i], mask=live[:, None] & (channel < WIDTH))


@triton.jit
def scaled(parts, gain):
    multiples = ()
    for i in tl.static_range(len(parts)):
        multiples += (parts[i] * gain[:, None],)
    return multiples


@triton.jit
def products(queries, keys, APART: tl.constexpr):
    total = tl.dot(queries[0], tl.trans(keys[0]), input_precision="ieee")
    for i in tl.static_range(1, len(keys)):
        if APART:
            total = tl.fma(tl.dot(queries[i], tl.trans(keys[i]), input_precision="ieee"), 1.0, total)
        else:
            total = tl.dot(queries[i], tl.trans(keys[i]), total, input_precision="ieee")
    return total


@triton.jit
def accumulate(sums, decay, weights, values, WAITS: tl.constexpr = False):
    updated = ()
    for i in tl.static_range(len(sums)):
        total = tl.dot(weights, values[i], sums[i] * decay[:, None], input_precision="ieee")
        if WAITS and i == len(sums) - 1:  # any use of a product makes Triton wait for it
            total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)
        updated += (total,)
    return updated


@triton.jit
def in_half_range(parts):
    """In float16, with each row moved by a power of two to the top of that range, and the factor that undoes it."""
    top = tl.max(tl.abs(parts[0]), 1)
    for i in tl.static_range(1, len(parts)):
        top = tl.maximum(top, tl.max(tl.abs(parts[i]), 1))
    exponent = tl.minimum(2 * 127 + 14 - (top.to(tl.int32, bitcast=True) >> 23), 253)  # with float32's bias
    moved = ()
    for i in tl.static_range(len(parts)):
        moved += ((parts[i] * (exponent << 23).to(tl.float32, bitcast=True)[:, None]).to(tl.float16),)
    return moved, (254 - exponent << 23).to(tl.float32, bitcast=True)


@triton.constexpr_function
def _widening(byte, dtype):
    """PTX that turns one byte of each half of a register into float16. The compiler's own is twice as long."""
    picked = f"prmt.b32 $0, $1, 0, 0x{byte + 2}{byte}; mov.b32 {{low, high}}, $0;"
    return f"{{ .reg .b16 low, high; {picked} cvt.rn.f16x2.{'e5m2' if dtype.is_fp8e5() else 'e4m3'}x2 $0, low; }}"


@triton.jit
def load_pairs(rows, WIDTH: tl.constexpr, PART: tl.constexpr, HOPPER: tl.constexpr):
    """Each part of fp8 rows as its even channels and its odd ones, in float16.

    Values reach the tensor cores transposed, which shared memory does in bulk only for 16-bit elements.
    """
    FP8: tl.constexpr = rows.dtype.element_ty
    pairs = load_parts(rows.to(tl.pointer_type(tl.uint16)), 1, WIDTH // 2, PART // 2, tl.uint16)
    halves = ()
    for i in tl.static_range(len(pairs)):
        for byte in tl.static_range(2):
            if HOPPER:
                half = tl.inline_asm_elementwise(_widening(byte, FP8), "=r,r", [pairs[i]], tl.float16, True, 2)
            else:
                half = (pairs[i] >> 8 * byte).to(tl.uint8).to(FP8, bitcast=True).to(tl.float16)
            halves += (half,)
    return halves


@triton.jit
def interleaved(halves):
    """Parts again, from their even and odd channels."""
    parts = ()
    for i in tl.static_range(0, len(halves), 2):
        parts += (tl.interleave(halves[i], halves[i + 1]),)
    return parts
