import numpy as np
import pytest

from trueup_reference.rounding import FORMATS, largest, round_to, underflow_error, unit_roundoff


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "e4m3", "e5m2"])
def test_every_gap_rounds_to_nearest_with_ties_to_even(dtype):
    width = np.dtype(FORMATS[dtype]).itemsize
    with np.errstate(invalid="ignore"):
        grid = np.arange(2 ** (8 * width - 1), dtype=f"u{width}").view(FORMATS[dtype]).astype(float)
    grid = grid[np.isfinite(grid)]
    low, high = grid[:-1], grid[1:]
    middle = (low + high) / 2
    assert (round_to(grid, dtype) == grid).all()
    assert (round_to(middle, dtype) == np.where(np.arange(len(low)) % 2, high, low)).all()
    # A cast through float32 would take these for ties.
    assert (round_to(np.nextafter(middle, np.inf), dtype) == high).all()
    assert (round_to(-np.nextafter(middle, 0), dtype) == -low).all()
    assert underflow_error(dtype) == middle[0]
    assert unit_roundoff(dtype) == middle[low == 1][0] - 1


def test_overflow_saturates_only_when_asked():
    assert np.isnan(round_to(1000.0, "e4m3"))
    assert round_to(1e6, "e5m2") == np.inf
    assert round_to([1000.0, -np.inf], "e4m3", saturate=True).tolist() == [448, -448] == [largest("e4m3"), -448]
