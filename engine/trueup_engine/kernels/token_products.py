"""Hopper's asynchronous product of 64 rows in registers and any multiple of 8 tokens in shared memory.

Gluon's own product takes only powers of two, and two products cost more than one that is as wide as both. So this one
is PTX, and its sums are a tuple of [64, 8] pieces. Gluon does not tell where its buffers are, so the tokens have a
room of their own. It is made of panels of [tokens, 64 inputs], in the tensor cores' swizzle of 128 bytes.
"""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated, misc, annotation-unchecked"
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LINE = gl.constexpr(128)  # bytes of a token in a panel
# Four warps copy 16 tokens at once, with 16 bytes in each thread.
COPYING = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))
_PIECE = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [8, 0]], [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 8]
    )
)


@gluon.jit
def allocate_room(BYTES: gl.constexpr, BESIDE: gl.constexpr):
    """Returns the room, which must be kept alive, and its address. Only one more buffer, of BESIDE bytes, is large.

    Triton lays buffers out from the largest down. Should a mark not be found where that puts it, the kernel traps.
    """
    room = gl.allocate_shared_memory(gl.int32, [BYTES // 1024, 8, 32], gl.NVMMASharedLayout(128, 32))
    room.index(0).store(gl.full([8, 32], 0x7ACE7ACE, gl.int32, gl.BlockedLayout([1, 2], [2, 16], [4, 1], [1, 0])))
    tl.debug_barrier()
    return room, gl.inline_asm_elementwise(
        "{ .reg .pred lost; .reg .b32 mark; mov.u32 mark, global_smem; add.u32 $0, mark, $1;"
        "ld.volatile.shared.u32 mark, [$0]; setp.ne.u32 lost, mark, 0x7ACE7ACE; @lost trap; }",
        "=r,r", [BESIDE if BESIDE > BYTES else 0], gl.int32, False, 1,
    )  # fmt: skip


@gluon.constexpr_function
def _copies(first, panels, panel_bytes, ragged):
    code = "{ .reg .pred live, past; .reg .b64 source; setp.ge.s32 live, $3, 0; mad.wide.u32 source, $3, $4, $2;"
    for nth in range(panels):
        places = f"[$1 + {first * LINE.value + nth * panel_bytes}], [source + {nth * LINE.value}]"
        code += f"setp.le.s32 past, $5, {64 * nth};" * ragged
        code += f"@live cp.async.cg.shared.global {places}, 16{', past' * ragged};"
    return code + "}"


@gluon.jit
def copy_tokens(room, x, rows, stride, left, PANELS: gl.constexpr, RAGGED: gl.constexpr):
    """Starts to copy the first 64 * PANELS inputs of x's `rows`, a tuple of [16, 1], but not where a row is negative.

    If RAGGED, the inputs from `left` on become 0.
    """
    token = gl.arange(0, 16, gl.SliceLayout(1, COPYING))[:, None]
    run = gl.arange(0, 8, gl.SliceLayout(0, COPYING))[None, :]
    target, source = room + (token * LINE + (run ^ token % 8) * 16), (x + 8 * run).to(gl.int64)
    for nth in gl.static_range(len(rows)):
        gl.inline_asm_elementwise(
            _copies(16 * nth, PANELS, 16 * len(rows) * LINE, RAGGED), "=r,r,l,r,r,r",
            [target, source, rows[nth], 2 * stride, left - 8 * run], gl.int32, False, 1,
        )  # fmt: skip


@gluon.jit
def _pieces(tile):
    if tile.shape[1] == 8:
        pieces = (gl.convert_layout(tile, _PIECE, True),)
    else:
        first, second = gl.split(tile.reshape(64, 2, tile.shape[1] // 2).permute(0, 2, 1))
        pieces = _pieces(first) + _pieces(second)
    return pieces


@gluon.jit
def joined(tiles):
    """Side by side. Their number is a power of two."""
    if len(tiles) == 1:
        tile = tiles[0]
    else:
        both = gl.join(joined(tiles[: len(tiles) // 2]), joined(tiles[len(tiles) // 2 :]))
        tile = both.permute(0, 2, 1).reshape(64, 2 * both.shape[1])
    return tile


@gluon.constexpr_function
def _constraints(pieces, others=0):
    """Each thread has four sums of a piece, and they stay in their registers."""
    return ",".join(["=f"] * 4 * pieces + [str(nth) for nth in range(4 * pieces)] + ["r"] * others)


@gluon.constexpr_function
def _floats(count):
    return (gl.float32,) * count


@gluon.constexpr_function
def _products(pieces, steps, dtype):
    """The operands are the sums twice, four registers of weights a step, and four copies each of two numbers."""
    sums, kind = ", ".join(f"${nth}" for nth in range(4 * pieces)), "bf16" if dtype == gl.bfloat16 else "f16"
    panel = 8 * pieces + 4 * steps
    code = f"{{ .reg .pred keep; .reg .b32 start; .reg .b64 tokens; setp.ne.s32 keep, ${panel + 4}, 0;"
    code += "wgmma.fence.sync.aligned;"
    for step in range(steps):
        weights = ", ".join(f"${8 * pieces + 4 * step + nth}" for nth in range(4))
        # The descriptor's upper half has the swizzle, and the 1024 bytes from one eight tokens to the next.
        code += f"add.s32 start, ${panel}, {2 * step}; mov.b64 tokens, {{start, 0x40000040}};"
        code += f"wgmma.mma_async.sync.aligned.m64n{8 * pieces}k16.f32.{kind}.{kind}"
        code += f" {{{sums}}}, {{{weights}}}, tokens, {1 if step else 'keep'}, 1, 1, 0;"
    return code + "wgmma.commit_group.sync.aligned; }"


@gluon.jit
def no_sums(TOKENS: gl.constexpr):
    return (gl.zeros([64, 8], gl.float32, _PIECE),) * (TOKENS // 8)


@gluon.jit
def start_product(sums, weights, start, keep):
    """sums * keep + weights @ tokens. `start` is the address of their first input in a panel, divided by 16.

    The result may go into further products, but nowhere else before `finished`.
    """
    STEPS: gl.constexpr = weights.shape[1] // 16
    operands = sums + _pieces(weights) + (start, gl.to_tensor(keep).to(gl.int32))
    return gl.inline_asm_elementwise(
        _products(len(sums), STEPS, weights.dtype), _constraints(len(sums), 4 * STEPS + 8), operands,
        _floats(len(sums)), False, 4,
    )  # fmt: skip


@gluon.jit
def finished(sums):
    return gl.inline_asm_elementwise(
        "wgmma.wait_group.sync.aligned 0;", _constraints(len(sums)), sums, _floats(len(sums)), False, 4
    )
