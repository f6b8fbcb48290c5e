"""The operations that have Triton kernels, with the contracts of `trueup_engine.ops.portable`."""

from torch import Tensor

from trueup_engine.kernels import interpreter, load


def _row_blocks(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the launch options: blocks are small on a GPU, to spread out, and large for the interpreter."""
    block = 1 << (width - 1).bit_length()
    per_program = max(1, (1 << 15 if interpreter.is_on() else 1 << 10) // block)
    return (-(-rows // per_program),), {"BLOCK": block, "ROWS": per_program, "enable_fp_fusion": True}


def cache_write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    (tokens, heads, dk), dv = k.shape, v.shape[2]
    rowwise = load("rowwise", k.device)
    grid, block = _row_blocks(tokens * heads, max(dk, dv))
    rowwise.cache_write[grid](
        k, v, k_cache, v_cache, *(None if x is None else x.contiguous() for x in (slots, k_scale, v_scale)),
        k.stride(), v.stride(), k_cache.stride(), v_cache.stride(), tokens * heads, heads, k_cache.shape[1],
        DK=dk, DV=dv, **block,
    )  # fmt: skip


def merge_states(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)
    rowwise = load("rowwise", out.device)
    grid, block = _row_blocks(lse.numel(), out.shape[-1])
    states = (tensor.contiguous() for tensor in (out_a, lse_a, out_b, lse_b))
    rowwise.merge_states[grid](*states, out, lse, lse.numel(), DV=out.shape[-1], **block)
    return out, lse
