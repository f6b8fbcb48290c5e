"""Products with quantised weights, which are dequantised in registers. `ops.quantised` describes their layout."""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs, prefetch

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.constexpr_function
def fields_of(encoding):
    return 2 if encoding in ("e4m3", "int8") else 4


@triton.constexpr_function
def paired(encoding, dtype, scale_dtype):
    """Whether `paired_assembly` serves. float16 lacks the range to hold a scale in two parts."""
    return encoding != "int8" if dtype == tl.bfloat16 else encoding == "uint4" and dtype == scale_dtype == tl.float16


@triton.constexpr_function
def lift(encoding, dtype):
    """What a tile must still be multiplied by. See `paired_assembly`."""
    return 2.0**24 if COMPILED and dtype == tl.bfloat16 and encoding in ("e4m3", "e2m1") else 1.0


@triton.constexpr_function
def paired_assembly(encoding, field, bfloat16, exact_scale):
    """PTX for two 16-bit weights at once, from the words $1, the scale's two parts $2 and $3, and an offset $4.

    A nibble is set into the last bits of a float whose spacing is 1, and the offset takes that float and the zero point
    away. A narrow float's bits are set into a bfloat16, which makes it 2^120 or 2^126 times too small. The scale makes
    up for all of that but `lift`, so that it does not overflow.
    """
    fma, signs = f"fma.rn.{'bf16x2' if bfloat16 else 'f16x2'}", "0x80008000"
    if encoding == "uint4":
        base, one = ("0x43004300", "0x3F803F80") if bfloat16 else ("0x64006400", "0x3C003C00")
        value = f"shr.b32 v, $1, {4 * field}; lop3.b32 v, v, 0x000F000F, {base}, 0xEA; mov.b32 c, {one};"
        value += f"{fma} v, v, c, $4;"
    elif encoding == "e4m3":
        value = f"shl.b32 c, $1, {8 - 8 * field}; {'shr' if field else 'shl'}.b32 v, $1, 4; and.b32 v, v, 0x07F007F0;"
        value += f"lop3.b32 v, c, {signs}, v, 0xEA;"
    else:  # one multiplication copies the nibble to the sign's place and to the magnitude's
        low = 4 * (field % 2)
        value = f"shr.b32 v, $1, {field // 2 * 8}; and.b32 v, v, {0x000F000F << low};"
        value += f"mul.lo.u32 v, v, {0x1040 >> low}; and.b32 v, v, 0x81C081C0;"
    scaled = f"{fma} $0, v, $2, z;" if exact_scale else f"{fma} c, v, $3, z; {fma} $0, v, $2, c;"
    return f"{{ .reg .b32 v, c, z; mov.b32 z, {signs}; {value} {scaled} }}"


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
def _load_narrow(base, start, at, place):
    """Triton pipelines no load under four bytes. Given `place`, which is at % 4, this loads the word around each."""
    BITS: tl.constexpr = base.dtype.element_ty.primitive_bitwidth
    if place is not None and BITS < 32:
        word = tl.load((base + start).to(tl.pointer_type(tl.int32)) + (at >> 16 // BITS)) >> (place * BITS & 31)
        value = word.to(tl.int8 if BITS == 8 else tl.int16).to(base.dtype.element_ty, bitcast=True)
    else:
        value = tl.load(base + start + at)
    return value


@triton.jit
def load_weights(
    words, scales, zeros, row, rows, columns, chunk,
    DTYPE: tl.constexpr, ENCODING: tl.constexpr, GROUP: tl.constexpr, place=None,
):  # fmt: skip
    """A chunk of the rows `row`, [len(row), 64 or 128], with each weight divided by `lift` and rounded once.

    GROUP is 0 where a row has one scale. What lies past the last column is finite, but not 0.
    """
    FIELDS: tl.constexpr = fields_of(ENCODING)
    EXACT: tl.constexpr = scales.dtype.element_ty == DTYPE or scales.dtype.element_ty == tl.uint8
    lane = tl.arange(0, 32)[None, :]
    packed = tl.load(words + tl.cast(chunk, tl.int64) * rows * 32 + (row[:, None] * 32 + lane))
    tiles = ()
    for field in tl.static_range(FIELDS):
        if field == 0 or GROUP % (32 * FIELDS) != 0:
            first, start, at = (chunk * FIELDS + (field // 2 * 2 if GROUP % 64 == 0 else field)) * 32, 0, row[:, None]
            if GROUP % 32 != 0:
                at += tl.minimum(first + lane, columns - 1) // GROUP * rows
            elif GROUP > 0:
                start = tl.cast(first if field == 0 else tl.minimum(first, columns - 1), tl.uint32) // GROUP * rows
            scale = _load_narrow(scales, start, at, place)
            if scale.dtype == tl.uint8:
                scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
            scale = scale.to(tl.float32)
            zero = tl.zeros_like(scale) if zeros is None else _load_narrow(zeros, start, at, place).to(tl.float32)
        if COMPILED and paired(ENCODING, DTYPE, scales.dtype.element_ty):
            raised = scale * (2.0**96 if ENCODING == "e4m3" else 2.0**102 if ENCODING == "e2m1" else 1.0)
            high, offset = raised.to(DTYPE), (-128.0 if tl.bfloat16 == DTYPE else -1024.0) - zero
            operands = [packed, high, (raised - high.to(tl.float32)).to(DTYPE), offset.to(DTYPE)]
            tile = tl.inline_asm_elementwise(
                paired_assembly(ENCODING, field, tl.bfloat16 == DTYPE, EXACT),
                "=r,r,r,r,r",
                operands,
                high.dtype,
                True,
                2,
            )
        else:
            tile = ((_values(packed, field, ENCODING) - zero) * scale).to(DTYPE)
        tiles += (tile,)
    if FIELDS == 2:
        whole = tl.join(tiles[0], tiles[1]).permute(0, 2, 1)
    else:
        whole = tl.join(tl.join(tiles[0], tiles[1]), tl.join(tiles[2], tiles[3])).permute(0, 3, 2, 1)
    return whole.reshape(row.shape[0], FIELDS * 32)


@triton.jit
def quantised_product(
    lefts, live, words, scales, zeros, row, rows, columns, first_chunk, last_chunk,
    ENCODING: tl.constexpr, GROUP: tl.constexpr, ALIGNED: tl.constexpr = False,
):  # fmt: skip
    """Float32 [len(row), len(lefts)], where `lefts` point at tokens' inputs.

    The weights are the left operand, because only that one can go from registers straight into Hopper's tensor cores.
    That takes a warp for each 16 rows: with fewer, Triton sends every tile through shared memory.
    ALIGNED promises that `rows` and the addresses of the scales and zeros are multiples of 4, and is much faster.
    """
    WIDTH: tl.constexpr = 32 * fields_of(ENCODING)
    sums = tl.zeros([row.shape[0], lefts.shape[0]], tl.float32)
    place = None
    if ALIGNED:
        # Triton dequantises in the dot's own layout only what comes from loads and constants. This load reads nothing.
        nowhere = words.to(tl.pointer_type(tl.int32)) + row[:, None]
        place = tl.load(nowhere, mask=row[:, None] < 0, other=row[:, None] & 3)
    for chunk in range(first_chunk, last_chunk):
        tile = load_weights(
            words, scales, zeros, row, rows, columns, chunk, lefts.dtype.element_ty, ENCODING, GROUP, place
        )
        column = chunk * WIDTH + tl.arange(0, WIDTH)[:, None]
        x = tl.load(lefts[None, :] + column, mask=live[None, :] & (column < columns), other=0.0)
        sums = tl.dot(tile, x, sums, input_precision="ieee")
    return sums * lift(ENCODING, lefts.dtype.element_ty)


@triton.jit(do_not_specialize=["tokens", "span"])
def quantised_matmul(
    x, words, scales, zeros, bias, out, tokens, rows, columns, stride, span,
    ENCODING: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, AHEAD: tl.constexpr,
    ALIGNED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """`out` is [splits, tokens, rows], and a split sums over `span` chunks. AHEAD of them are fetched while waiting."""
    across, split = tl.cdiv(tokens, TOKENS), tl.program_id(1)
    token, start = tl.program_id(0) % across * TOKENS + tl.arange(0, TOKENS), tl.program_id(0) // across * ROWS
    nth = start + tl.arange(0, ROWS)
    row = tl.minimum(nth, rows - 1)
    first = split * span
    last = tl.minimum(first + span, tl.cdiv(columns, 32 * fields_of(ENCODING)))
    if EARLY and AHEAD > 0:
        ahead = tl.minimum(first + tl.arange(0, AHEAD), last - 1).to(tl.int64)[:, None]
        prefetch(words + (ahead * rows + tl.minimum(start + 2 * tl.arange(0, ROWS // 2), rows - 1)[None, :]) * 32)
    await_inputs(EARLY)

    live, token = token < tokens, token.to(tl.int64)
    sums = quantised_product(
        x + token * stride, live, words, scales, zeros, row, rows, columns, first, last, ENCODING, GROUP, ALIGNED
    )
    if bias is not None:
        sums += tl.load(bias + row).to(tl.float32)[:, None]
    places = out + (split * tokens + token[None, :]) * rows + nth[:, None]
    tl.store(places, sums, mask=live[None, :] & (nth[:, None] < rows))


@triton.jit(do_not_specialize=["splits"])
def add_splits(parts, bias, out, rows, splits, BLOCK: tl.constexpr, MOST: tl.constexpr, EARLY: tl.constexpr):
    row, split = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, MOST)[:, None]
    token, tokens = tl.program_id(1), tl.num_programs(1)
    offset = 0.0 if bias is None else tl.load(bias + row, mask=row < rows).to(tl.float32)
    await_inputs(EARLY)
    each = tl.load(parts + (split * tokens + token) * rows + row, mask=(split < splits) & (row < rows), other=0.0)
    tl.store(out + token * rows + row, tl.sum(each, 0) + offset, mask=row < rows)


@triton.jit
def dequantise(
    words, scales, zeros, out, rows, columns, ENCODING: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr
):
    chunk, nth = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(nth, rows - 1)
    tile = load_weights(words, scales, zeros, row, rows, columns, chunk, out.dtype.element_ty, ENCODING, GROUP)
    tile = tile.to(tl.float32) * lift(ENCODING, out.dtype.element_ty)
    column = chunk * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + nth.to(tl.int64)[:, None] * columns + column, tile, mask=(nth[:, None] < rows) & (column < columns))
