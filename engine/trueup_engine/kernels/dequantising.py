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
    return 2.0**24 if COMPILED and dtype == tl.bfloat16 and encoding in ("e4m3", "e2m1") else 1.0


@triton.constexpr_function
def _assembly(encoding, field, dtype, scale_dtype):
    """PTX for two 16-bit weights at once, from the words $1, the scale's two parts $2 and $3, and an offset $4.

    An integer is set into the last bits of a float whose spacing is 1, and an offset takes that float away. A narrow
    float's bits are set into a bfloat16, which makes it 2^120 or 2^126 times too small. The scale makes up for all of
    that but `lift`, so that it does not overflow. Empty where float16 lacks the range for all this.
    """
    whole = scale_dtype is None or scale_dtype == dtype
    if not COMPILED or not (dtype == tl.bfloat16 or (dtype == tl.float16 and encoding == "uint4" and whole)):
        return ""
    kind, base, one = ("bf16x2", 0x43004300, 0x3F803F80) if dtype == tl.bfloat16 else ("f16x2", 0x64006400, 0x3C003C00)
    fma, signs, nibble = f"fma.rn.{kind}", 0x80008000, 4 * (field % 2)
    # lop3 with 0xEA is (a & b) | c.
    value = {
        "uint4": f"shr.b32 v, $1, {4 * field}; lop3.b32 v, v, 0x000F000F, {base}, 0xEA; {fma} v, v, one, $4;",
        "int8": f"shr.b32 v, $1, {8 * field}; lop3.b32 c, v, 0x00800080, {base | signs}, 0xEA;"
        f"lop3.b32 v, v, 0x007F007F, {base}, 0xEA; {fma} v, v, one, c;",
        "e4m3": f"shl.b32 c, $1, {8 - 8 * field}; {'shr' if field else 'shl'}.b32 v, $1, 4; and.b32 v, v, 0x07F007F0;"
        f"lop3.b32 v, c, {signs}, v, 0xEA;",
        # One multiplication copies the nibble to the sign's place and to the magnitude's.
        "e2m1": f"shr.b32 v, $1, {field // 2 * 8}; and.b32 v, v, {0x000F000F << nibble};"
        f"mul.lo.u32 v, v, {0x1040 >> nibble}; and.b32 v, v, 0x81C081C0;",
    }[encoding]
    if scale_dtype is None and encoding in ("uint4", "int8"):
        scaled = "mov.b32 $0, v;"
    elif whole or scale_dtype == tl.uint8:
        scaled = f"{fma} $0, v, $2, zero;"
    else:
        scaled = f"{fma} c, v, $3, zero; {fma} $0, v, $2, c;"
    return f"{{ .reg .b32 v, c, zero, one; mov.b32 zero, {signs}; mov.b32 one, {one}; {value} {scaled} }}"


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
def _weights(
    packed, scale, zero, FIELD: tl.constexpr, DTYPE: tl.constexpr, ENCODING: tl.constexpr, SCALES: tl.constexpr
):
    ASSEMBLY: tl.constexpr = _assembly(ENCODING, FIELD, DTYPE, SCALES)
    if ASSEMBLY != "":
        raised = scale * (2.0**96 if ENCODING == "e4m3" else 2.0**102 if ENCODING == "e2m1" else 1.0)
        high, offset = raised.to(DTYPE), (-128.0 if tl.bfloat16 == DTYPE else -1024.0) - zero
        operands = [packed, high, (raised - high.to(tl.float32)).to(DTYPE), offset.to(DTYPE)]
        tile = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r,r", operands, high.dtype, True, 2)
    else:
        tile = ((_values(packed, FIELD, ENCODING) - zero) * scale).to(DTYPE)
    return tile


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
    scale = _load_narrow(scales, start, at, place)
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)  # 2^-127 is flushed, as GPUs do
    return scale.to(tl.float32)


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
    SCALES: tl.constexpr = None if scales is None else scales.dtype.element_ty
    packed = tl.load(words + tl.cast(chunk, tl.int64) * rows * 32 + (row[:, None] * 32 + tl.arange(0, 32)[None, :]))
    if GROUP % (32 * FIELDS) == 0:
        start, at = group_start(chunk * FIELDS * 32, rows, GROUP), row[:, None]
    else:  # one load for all the fields: [rows, 1 or 32, FIELDS]
        lane = tl.arange(0, 1 if GROUP % 32 == 0 else 32)[None, :, None]
        column = (chunk * FIELDS + tl.arange(0, FIELDS)[None, None, :]) * 32 + lane
        start, at = 0, group_start(tl.minimum(column, columns - 1), rows, GROUP) + row[:, None, None]
    scale = tl.full(at.shape, 1.0, tl.float32) if scales is None else load_scales(scales, start, at, place)
    zero = tl.zeros(at.shape, tl.float32) if zeros is None else _load_narrow(zeros, start, at, place).to(tl.float32)
    scale, zero, tiles = _by_field(scale, FIELDS), _by_field(zero, FIELDS), ()
    for field in tl.static_range(FIELDS):
        tiles += (_weights(packed, scale[field], zero[field], field, DTYPE, ENCODING, SCALES),)
    if FIELDS == 2:
        whole = tl.join(tiles[0], tiles[1]).permute(0, 2, 1)
    else:
        whole = tl.join(tl.join(tiles[0], tiles[1]), tl.join(tiles[2], tiles[3])).permute(0, 3, 2, 1)
    return whole.reshape(row.shape[0], FIELDS * 32)
