"""A matrix times one vector. A program loads its ROWS rows of weights while the kernels before it still run."""

# Triton reads annotations as instructions, and its tuples grow at compile time.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
import triton
import triton.language as tl

from trueup_engine.kernels.dependence import await_inputs
from trueup_engine.kernels.rowwise import inverse_rms, keep, load_float, paired_rows, store_gated


@triton.jit(do_not_specialize=["outputs"])
def matvec(
    x, weight, bias, out, outputs, residual, total, norm_weight, eps, normed, opened,
    ACTIVATION: tl.constexpr, INPUTS: tl.constexpr, PART: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """With a `norm_weight`, every program normalises x + residual first, and one stores `total` and `normed`.

    With an ACTIVATION, its results go to `opened`.
    """
    row, live = paired_rows(outputs, ROWS, ACTIVATION)
    lane, stores = tl.arange(0, PART)[None, :], tl.program_id(0) == 0
    rows = weight + row.to(tl.int64)[:, None] * INPUTS
    weights, gains = (), ()
    for first in tl.static_range(0, INPUTS, PART):
        inside = first + lane < INPUTS
        weights += (tl.load(rows + first + lane, mask=inside, other=0.0, eviction_policy="evict_first"),)
        if norm_weight is not None:
            gains += (tl.load(norm_weight + first + lane, mask=inside, other=0.0),)
    await_inputs(EARLY)

    # All the loads come before any store, which would keep the later ones waiting.
    parts = ()
    for first in tl.static_range(0, INPUTS, PART):
        part = load_float(x + first + lane, first + lane < INPUTS)
        if residual is not None:
            part += load_float(residual + first + lane, first + lane < INPUTS)
        parts += (part,)
    if norm_weight is not None:
        summed, squares = (), tl.zeros([1, PART], tl.float32)
        for i in tl.static_range(len(parts)):
            part = parts[i]
            if residual is not None:
                part = keep(total + i * PART + lane, part, stores & (i * PART + lane < INPUTS))
            summed += (part,)
            squares += part * part
        parts, inverse = summed, inverse_rms(squares, INPUTS, eps)

    for i in tl.static_range(len(parts)):
        part = parts[i]
        if norm_weight is not None:
            part = part * inverse * gains[i].to(tl.float32)
            part = keep(normed + i * PART + lane, part, stores & (i * PART + lane < INPUTS))
        if i == 0:
            products = weights[i].to(tl.float32) * part
        else:
            products += weights[i].to(tl.float32) * part
    result = tl.sum(products, 1)
    if bias is not None:
        result += load_float(bias + row, live)
    result = keep(out + row, result, live)
    if ACTIVATION is not None:
        store_gated(opened, result[None, :], True, outputs // 2, ACTIVATION)
