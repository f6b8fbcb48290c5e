"""Images' rows, RoPE with several axes, attention among patches, and an activation without a gate."""

from itertools import permutations
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup.budgets.core import FLUSHED, Expected
from trueup.budgets.model import Formats
from trueup.budgets.vision import expected_activation, expected_axial_rope, expected_patch_attention
from trueup.verifying.kinds import Evidence, Kind, Mistakes, in_dtype
from trueup_reference import Model
from trueup_reference.parts.vision import ACTIVATIONS


def _activation(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    for other in ACTIVATIONS:
        yield f"it computes {other}, not {evidence.call.settings['activation']}", {"activation": other}


def _axial_rope(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    call = evidence.call
    positions, axes = call.settings["positions"], call.settings["axes"]
    count = positions.shape[1]
    names, sections = ("time", "row", "column")[-count:], np.bincount(axes, minlength=count).tolist()
    given = evidence.read("inputs.positions", positions.shape)
    if given is not None and (wrong := np.flatnonzero((given != positions).any(axis=1))).size:
        got, right = (tuple(each[wrong[0]].astype(int).tolist()) for each in (given, positions))
        where = f"{'token' if count == 3 else 'patch'} {wrong[0]}"
        yield f"it is given ({', '.join(names)}) = {got} for {where}, not {right}", {"positions": given}
    yield "nothing is rotated", {"positions": 0 * positions}
    yield f"every pair follows the {names[0]}", {"axes": 0 * axes}
    for order in permutations(range(count)):
        yield f"its sections follow {', '.join(names[each] for each in order)}", {"axes": np.array(order)[axes]}
    # Each pair's axis is the one under which its two channels come out best.
    pairs, tried = len(axes), [call.compute(axes=0 * axes + axis)[evidence.index] for axis in range(count)]
    errors = np.square(np.array(tried) - actual)[..., : 2 * pairs].reshape(count, -1, pairs).sum(axis=1)
    fitted = errors.argmin(axis=0)
    how = f"in sections of {np.bincount(fitted, minlength=count).tolist()}"
    how = how if np.all(np.diff(fitted) >= 0) else f"as {''.join(names[each][0] for each in fitted)}"
    yield f"its pairs follow {', '.join(names)} {how}, not in sections of {sections}", {"axes": fitted}


def _expected_patch_attention(formats: Formats, **arguments: Any) -> Expected:
    return expected_patch_attention(**arguments, dtype=formats.dtype, precision=formats.precision)


def _patch_attention(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    windows = evidence.call.settings["windows"]
    yield "the windows are ignored, and each patch sees its whole image", {"windows": 0 * windows}
    yield "each patch sees only itself", {"windows": np.arange(len(windows))}
    yield "the scores are not scaled", {"scale": 1.0}


def _image_rows(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    right = evidence.expected.value
    sources = {row.tobytes(): index for index, row in enumerate(right)}
    taken = np.array([sources.get(row.tobytes(), index) for index, row in enumerate(actual)])
    if (moved := np.flatnonzero((right[taken] != right).any(axis=1))).size:
        yield f"token {moved[0]} gets the row that belongs to token {taken[moved[0]]}", {"rows": right[taken]}
    yield (
        "the embedding does not hold the tower's rows at the images' placeholders, and the text's elsewhere",
        {"rows": actual},
    )


KINDS = MappingProxyType(
    {
        "image_rows": Kind(
            lambda formats, rows: Expected(rows, np.full(rows.shape, FLUSHED), formats.dtype),
            mistakes=_image_rows,
            exact=True,
        ),
        "activation": Kind(in_dtype(expected_activation), mistakes=_activation),
        "axial_rope": Kind(in_dtype(expected_axial_rope), ("q", "k"), mistakes=_axial_rope),
        "patch_attention": Kind(_expected_patch_attention, mistakes=_patch_attention),
    }
)
