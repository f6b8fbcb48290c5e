"""Sampling in two launches: weigh each block of each row, then draw a block and a token in it.

The blocks and the random numbers are those of `portable.sample`, so only a close race ends otherwise.
"""

# Triton reads annotations as instructions.
# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl
from triton.language.extra import libdevice

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.ops import portable

LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite peak, so that a block of -inf weighs 0
FIRST_BLOCK_DRAW = tl.constexpr(portable.SAMPLING_BLOCK)
PEAK, MASS, RAW_PEAK, RAW_MASS, FIELDS = map(tl.constexpr, range(5))  # of `summary`, [rows, FIELDS, blocks]


@triton.jit
def _load_logits(row, token, vocab):
    return tl.load(row + token, mask=token < vocab, other=-float("inf")).to(tl.float32)


@triton.jit
def _peak(values):
    return tl.maximum(tl.max(values, 1), LOWEST)[:, None]


@triton.jit
def _weights(values, peak, temperature):
    return tl.exp((values - peak) * (1 / tl.maximum(temperature, 1e-30)))


@triton.jit(do_not_specialize=["pieces", "blocks"])
def weigh_blocks(
    logits, raw, temperatures, summary, stride, raw_stride, pieces, blocks, vocab,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS blocks. `raw` is None if it is `logits`."""
    piece = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], pieces - 1)
    row, block = (piece // blocks).to(tl.int64), piece % blocks
    token, fields = block * BLOCK + tl.arange(0, BLOCK)[None, :], summary + row * FIELDS * blocks + block
    await_inputs(EARLY)
    temperature = tl.load(temperatures + row)
    values = _load_logits(logits + row * stride, token, vocab)
    peak = _peak(values)
    tl.store(fields + PEAK * blocks, peak)
    tl.store(fields + MASS * blocks, tl.sum(_weights(values, peak, temperature), 1)[:, None])
    if raw is not None:
        values = _load_logits(raw + row * raw_stride, token, vocab)
        peak = _peak(values)
    tl.store(fields + RAW_PEAK * blocks, peak)
    tl.store(fields + RAW_MASS * blocks, tl.sum(tl.exp(values - peak), 1)[:, None])


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _winner(weights, values, drawing, stream, index, first_draw, count):
    """The first to arrive, at exponential times over `weights`, or else the largest value. In range even after NaN."""
    bits = _mix(stream + (index + first_draw + 1).to(tl.uint64) * 0x9E3779B97F4A7C15)
    uniform = ((bits & (2**53 - 1)) + 1).to(tl.float32) * 2.0**-53
    scores = tl.where(drawing, weights / -libdevice.log1p(-tl.minimum(uniform, 1 - 2.0**-24)), values)
    return tl.min(tl.where(scores == _peak(scores), tl.minimum(index, count - 1), count - 1), 1)[:, None]


@triton.jit(do_not_specialize=["rows", "blocks"])
def draw(
    logits, raw, temperatures, seeds, summary, tokens, logprobs, stride, raw_stride, rows, blocks, vocab,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """WIDTH is `weigh_blocks`' BLOCK."""
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], rows - 1).to(tl.int64)
    index, lane = tl.arange(0, BLOCKS)[None, :], tl.arange(0, WIDTH)[None, :]
    fields, exists = summary + row * FIELDS * blocks + index, index < blocks
    await_inputs(EARLY)
    temperature, stream = tl.load(temperatures + row), _mix(tl.load(seeds + row).to(tl.uint64))
    peaks = tl.load(fields + PEAK * blocks, mask=exists, other=LOWEST)
    masses = tl.load(fields + MASS * blocks, mask=exists, other=0.0) * _weights(peaks, _peak(peaks), temperature)
    raw_peaks = tl.load(fields + RAW_PEAK * blocks, mask=exists, other=LOWEST)
    raw_peak = _peak(raw_peaks)
    raw_masses = tl.load(fields + RAW_MASS * blocks, mask=exists, other=0.0) * tl.exp(raw_peaks - raw_peak)

    first = _winner(masses, peaks, temperature > 0, stream, index, FIRST_BLOCK_DRAW, blocks) * WIDTH
    values = _load_logits(logits + row * stride, first + lane, vocab)
    weights = _weights(values, _peak(values), temperature)
    token = first + _winner(weights, values, temperature > 0, stream, lane, 0, tl.minimum(vocab - first, WIDTH))
    tl.store(tokens + row, token)
    chosen = _load_logits(raw + row * raw_stride, token, vocab)
    tl.store(logprobs + row, chosen - raw_peak - tl.log(tl.sum(raw_masses, 1)[:, None]))
