"""From packed codes to a tile of weights, in registers. `ops.quantised` describes the layout."""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated, misc, annotation-unchecked"
import triton
import triton.language as tl

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.constexpr_function
def fields_of(encoding):
    return 2 if encoding in ("e4m3", "int8") else 4


@triton.constexpr_function
def lift(encoding, dtype):
    """What a tile must still be multiplied by. See `_assembly`."""
    if not COMPILED or dtype != tl.bfloat16:
        return 1.0
    return 2.0**24 if encoding in ("e4m3", "e2m1") else 2.0**6


@triton.constexpr_function
def _assembly(encoding, field, dtype, scale_dtype):
    """PTX for two 16-bit weights at once, from the words $1, a scale's `high` and `low` parts, and a zero `point`.

    A byte in the last bits of a bfloat16 is that integer times 2^-133, and a narrow float's bits, set into a bfloat16,
    are 2^120 or 2^126 times too small. Multiplications make up for all of that but `lift`, so that nothing overflows.
    Float16 lacks the range. There an integer is set into 1024, whose spacing is 1, and otherwise this is empty.
    """
    whole = scale_dtype is None or scale_dtype == dtype
    if not COMPILED or not (dtype == tl.bfloat16 or (dtype == tl.float16 and encoding == "uint4" and whole)):
        return ""
    fma, odd, byte = f"fma.rn.{'bf16x2' if dtype == tl.bfloat16 else 'f16x2'}", field % 2, field // 2
    # 0x7F00 is 2^127 and 0x7D00 is 2^123.
    centred = f"mov.b32 c, 0xFF00FF00; {fma} point, point, c, zero; mov.b32 c, {{}}; {fma} v, v, c, point;".format
    # lop3 with 0xEA is (a & b) | c, and with 0x28 (a ^ b) & c. With 0xE4 it takes a where c has ones, and b elsewhere.
    if dtype == tl.float16:
        value = f"shr.b32 v, $1, {4 * field}; lop3.b32 v, v, 0x000F000F, 0x64006400, 0xEA;"
        value += "add.u32 point, point, 0x64006400; sub.rn.f16x2 v, v, point;"
    elif encoding == "uint4":
        value = f"shr.b32 v, $1, {8 * byte}; and.b32 v, v, {0x000F000F << 4 * odd};"
        value += centred(0x7D007D00 if odd else 0x7F007F00)
    elif encoding == "int8":
        value = f"shr.b32 v, $1, {8 * field}; lop3.b32 v, v, 0x00800080, 0x00FF00FF, 0x28; mov.b32 point, 0x00800080;"
        value += centred(0x7F007F00)
    elif encoding == "e4m3":  # prmt extends each byte's sign
        value = f"prmt.b32 v, $1, 0, {0xB391 if field else 0xA280}; shl.b32 v, v, 4; and.b32 v, v, 0x87F087F0;"
    else:  # two shifts put the signs of a byte's nibbles 6 bits further from their magnitudes, for both at once
        value = "mov.b32 c, $1; shr.b32 v, $1, 6;" if byte else "shl.b32 c, $1, 8; shl.b32 v, $1, 2;"
        value += f"lop3.b32 v, c, v, 0xFE00FE00, 0xE4; shl.b32 v, v, {4 - 4 * odd}; and.b32 v, v, 0x81C081C0;"
    if scale_dtype is None and encoding in ("uint4", "int8"):
        scaled = "mov.b32 $0, v;"
    elif whole or scale_dtype == tl.uint8:
        scaled = f"{fma} $0, v, high, zero;"
    else:
        scaled = f"{fma} c, v, low, zero; {fma} $0, v, high, c;"
    # Each of the two weights brings these as pairs, and gives one half. Where both bring the same, this costs nothing.
    picks = "".join(
        f"xor.b32 c, ${at}, ${at + 1}; and.b32 c, c, 0xFFFF0000; xor.b32 {name}, ${at}, c;"
        for at, name in ((2, "high"), (4, "low"), (6, "point"))
    )
    return f"{{ .reg .b32 v, c, zero, high, low, point; mov.b32 zero, 0x80008000; {picks} {value} {scaled} }}"


@triton.jit
def _values(packed, FIELD: tl.constexpr, ENCODING: tl.constexpr):
    """Of one field's codes, in float32. No integer is converted, since that unit is slow."""
    wide = packed.to(tl.int32)
    if ENCODING == "uint4":
        value = (wide >> 4 * FIELD & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    elif ENCODING == "int8":
        value = (wide >> 8 * FIELD & 255 ^ 0x4B000080).to(tl.float32, bitcast=True) - 8388736.0
    else:
        if ENCODING == "e4m3":
            top = wide << 8 * (1 - FIELD)
            half, bias = top & 0x8000 | top >> 1 & 0x3F80, 256.0
        else:
            top = wide << 4 * (3 - FIELD)
            half, bias = top & 0x8000 | top >> 3 & 0x0E00, 16384.0
        value = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * bias
    return value


@triton.jit
def as_float(scale):
    """A scale's value, in float32."""
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)  # 2^-127 is flushed, as GPUs do
    return scale.to(tl.float32)


@triton.jit
def _twice(value, HALF: tl.constexpr):
    """The "upper" or "lower" half of 32 bits, in both halves. That is free: an fma can read either half twice."""
    PAIR: tl.constexpr = "{upper, upper}; }" if HALF == "upper" else "{lower, lower}; }"
    ASSEMBLY: tl.constexpr = "{ .reg .b16 lower, upper; mov.b32 {lower, upper}, $1; mov.b32 $0, " + PAIR
    return tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [value], tl.int32, True, 1)


@triton.jit
def weights_of(packed, scale, zero, FIELD: tl.constexpr, DTYPE: tl.constexpr, ENCODING: tl.constexpr):
    """One field's weights, each divided by `lift` and rounded once. A float32 scale is cut to 16 bits.

    `scale` and `zero` are as stored, or None. This makes no tensor of its own, so Gluon can call it too.
    """
    ASSEMBLY: tl.constexpr = _assembly(ENCODING, FIELD, DTYPE, None if scale is None else scale.dtype)
    RAISE: tl.constexpr = 96 if ENCODING == "e4m3" else 102 if ENCODING == "e2m1" else 0
    EXPONENTS: tl.constexpr = 0x00800080  # the last bit of each, in a pair of bfloat16
    if ASSEMBLY != "":
        if scale is None:
            high, low = (127 + RAISE) * EXPONENTS, 0
        elif scale.dtype == tl.uint8:
            high, low = scale.to(tl.int32) * EXPONENTS + RAISE * EXPONENTS, 0
        elif tl.float16 == DTYPE:
            high, low = _twice(scale.to(tl.int16, bitcast=True).to(tl.int32), "lower"), 0
        else:  # a float32's upper half is a bfloat16
            raised = scale.to(tl.float32) * 2.0**RAISE
            rest = raised - (raised.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
            high, low = _twice(raised, "upper"), _twice(rest, "upper")
        operands = [packed, high, low, 0 if zero is None else _twice(zero.to(tl.int32), "lower")]
        tile = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r,r,r,r,r", operands, DTYPE.value, True, 2)
    else:
        tile = _values(packed, FIELD, ENCODING)
        if zero is not None:
            tile -= zero.to(tl.float32)
        if scale is not None:
            tile *= as_float(scale)
    return tile.to(DTYPE)


@triton.jit
def _load_narrow(base, start, at, place):
    """Triton pipelines no load under four bytes. Given `place`, which is at % 4, this loads the word around each."""
    BITS: tl.constexpr = base.dtype.element_ty.primitive_bitwidth
    if place is not None and BITS < 32:
        if len(at.shape) == 3:
            place = place[:, :, None]
        word = tl.load((base + start).to(tl.pointer_type(tl.int32)) + (at >> 16 // BITS)) >> (place * BITS & 31)
        value = word.to(tl.int8 if BITS == 8 else tl.int16).to(base.dtype.element_ty, bitcast=True)
    else:
        value = tl.load(base + start + at)
    return value


@triton.jit
def load_scales(scales, start, at, place):
    """In float32."""
    return as_float(_load_narrow(scales, start, at, place))


@triton.jit
def group_start(column, rows, GROUP: tl.constexpr):
    """Where the scales of a column's group begin. GROUP is 0 where a row has one scale."""
    return 0 if GROUP == 0 else tl.cast(tl.cast(column, tl.uint32) // GROUP, tl.int32) * rows


@triton.jit
def _by_field(x, FIELDS: tl.constexpr):
    """Splits the third axis, if there is one."""
    if len(x.shape) == 2:
        each = x, x, x, x
    elif FIELDS == 2:
        each = tl.split(x)
    else:
        even, odd = tl.split(x.reshape(x.shape[0], x.shape[1], 2, 2))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        each = first, second, third, fourth
    return each


@triton.jit
def load_weights(
    words, scales, zeros, row, rows, columns, chunk, place,
    DTYPE: tl.constexpr, ENCODING: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """A chunk of the rows `row`, [len(row), 64 or 128], with each weight divided by `lift` and rounded once.

    Without `scales` they are left out, and the tile is exact. What lies past the last column is finite, but not 0.
    """
    FIELDS: tl.constexpr = fields_of(ENCODING)
    packed = tl.load(words + tl.cast(chunk, tl.int64) * rows * 32 + (row[:, None] * 32 + tl.arange(0, 32)[None, :]))
    if GROUP % (32 * FIELDS) == 0:
        start, at = group_start(chunk * FIELDS * 32, rows, GROUP), row[:, None]
    else:  # one load for all the fields: [rows, 1 or 32, FIELDS]
        lane = tl.arange(0, 1 if GROUP % 32 == 0 else 32)[None, :, None]
        column = (chunk * FIELDS + tl.arange(0, FIELDS)[None, None, :]) * 32 + lane
        start, at = 0, group_start(tl.minimum(column, columns - 1), rows, GROUP) + row[:, None, None]
    scale = None if scales is None else _by_field(_load_narrow(scales, start, at, place), FIELDS)
    zero = None if zeros is None else _by_field(_load_narrow(zeros, start, at, place), FIELDS)
    tiles = ()
    for field in tl.static_range(FIELDS):
        own_scale = None if scale is None else scale[field]
        own_zero = None if zero is None else zero[field]
        tiles += (weights_of(packed, own_scale, own_zero, field, DTYPE, ENCODING),)
    if FIELDS == 2:
        whole = tl.join(tiles[0], tiles[1]).permute(0, 2, 1)
    else:
        whole = tl.join(tl.join(tiles[0], tiles[1]), tl.join(tiles[2], tiles[3])).permute(0, 3, 2, 1)
    return whole.reshape(row.shape[0], FIELDS * 32)
