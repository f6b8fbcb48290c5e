"""Which patches a wrong attention of the tower has let each patch see."""

from collections.abc import Iterator, Sequence

import numpy as np

from trueup.verifying.kinds import Evidence

_FITS = 0.1  # of the error that is to be explained


def mask_mistake(evidence: Evidence, others: Sequence[tuple[np.ndarray, ...]], cells: np.ndarray) -> str | None:
    """`others` are the keys and values of the images that were encoded with this one.

    `cells` labels the patches by the windows that the tower's windowed blocks have.
    """
    call, actual = evidence.call, evidence.actual
    if actual is None:
        return None
    q, k, v = (call.inputs[name] for name in "qkv")
    keys, values = (np.concatenate([own, *(each[index] for each in others)]) for index, own in enumerate((k, v)))
    scores = np.einsum("qhd,khd->hqk", q, keys) * call.settings["scale"]
    error = np.linalg.norm(actual - evidence.expected.value)
    for words, seen in _masks(call.settings["windows"], cells, len(keys)):
        weights = np.exp(scores - scores.max(-1, keepdims=True)) * seen
        out = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)
        if np.linalg.norm(actual - np.nan_to_num(out)) < _FITS * error:
            return words
    wrong = (evidence.expected.used(actual) > 1).any(axis=(1, 2))
    if not np.nan_to_num(actual[wrong]).any():
        return f"the mask hides every key from patch {wrong.argmax()}, whose output is 0 or NaN"
    return None


def _masks(windows: np.ndarray, cells: np.ndarray, keys: int) -> Iterator[tuple[str, np.ndarray]]:
    def same(labels: np.ndarray) -> np.ndarray:
        return np.pad(labels[:, None] == labels, ((0, 0), (0, keys - len(labels))))

    right = same(windows)
    yield "the mask is inverted: each patch sees exactly those that it must not", ~right
    yield "the mask is causal: a patch does not see those after it", right & np.tril(np.ones_like(right))
    yield "it keeps to windows, in a block that must see the whole image", same(cells)
    if keys > len(windows):
        yield "the mask leaks between images: each patch sees all that were encoded together", np.ones_like(right)
