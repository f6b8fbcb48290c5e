"""A vision transformer over patches at their own resolution, and rotary positions with several axes.

Both are from Qwen2-VL (Wang et al., 2024), and the windows from Qwen2.5-VL (Bai et al., 2025).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from trueup_reference import operations
from trueup_reference.calls import Pass
from trueup_reference.errors import ModelError
from trueup_reference.parts.attention import Attention
from trueup_reference.parts.core import Decoder, Linear, Part, Shapes, shapes_of
from trueup_reference.rotary import Rotary
from trueup_reference.softmax_attention import attention

QUICK_GELU = 1.702  # Hendrycks and Gimpel's sigmoid approximation
ACTIVATIONS = MappingProxyType(
    {**operations.ACTIVATIONS, "quick_gelu": lambda x: x * operations.sigmoid(QUICK_GELU * x)}
)


def activation(x: np.ndarray, activation: str) -> np.ndarray:
    return ACTIVATIONS[activation](np.asarray(x, np.float64))


def axial_rope(
    q: np.ndarray, k: np.ndarray, positions: np.ndarray, axes: np.ndarray, inv_freq: np.ndarray, factor: float
) -> tuple[np.ndarray, ...]:
    """Pair i turns by positions[:, axes[i]] * inv_freq[i], so each axis in turn rotates its own pairs."""
    for axis, along in enumerate(positions.T):
        q, k = operations.rope(q, k, along, inv_freq * (axes == axis), factor=1 if axis else factor)
    return q, k


def patch_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, windows: np.ndarray, scale: float) -> np.ndarray:
    """A patch sees all those with its own label in `windows`, and no other."""
    out = np.empty(q.shape)
    for label in np.unique(windows):
        inside = windows == label
        out[inside] = attention(q[inside], k[inside], v[inside], scale=scale, causal=False)[0]
    return out


KINDS = MappingProxyType(
    {
        "image_rows": lambda rows: rows,
        "activation": activation,
        "axial_rope": axial_rope,
        "patch_attention": patch_attention,
    }
)


@dataclass(frozen=True, eq=False)
class Image:
    """As transformers' processor gives it: the patches of one token are consecutive, and tokens go row by row."""

    patches: np.ndarray  # [patches, channels * frames * size * size]
    grid: tuple[int, int]  # rows and columns of patches
    encoded: np.ndarray | None = None  # [tokens, width], to stand for the tower's result


@dataclass(frozen=True, kw_only=True)
class PlacedPass(Pass):
    positions: np.ndarray  # [tokens, axes]: time, row and column, or in the tower a patch's row and column


def _rotate(run: Pass, rotary: Rotary, sections: Sequence[int], q: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, ...]:
    assert isinstance(run, PlacedPass)
    settings = {"axes": np.repeat(np.arange(len(sections)), sections), "inv_freq": np.array(rotary.inv_freq)}
    return run("rope", "axial_rope", {"q": q, "k": k}, (), positions=run.positions, factor=rotary.factor, **settings)


@dataclass(frozen=True, kw_only=True)
class MultimodalAttention(Attention):
    sections: tuple[int, ...]  # how many pairs follow time, the row and the column

    def rotate(self, run: Pass, rotary: Rotary, q: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        q, k = _rotate(run, rotary, self.sections, q, k)
        return q, k


@dataclass(frozen=True)
class PatchAttention:
    qkv: Linear
    out: Linear
    heads: int
    theta: float
    window: int | None  # the side of a square of patches

    def shapes(self) -> Shapes:
        return shapes_of(self.qkv, self.out)

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        assert isinstance(run, PlacedPass)
        q, k, v = self.qkv(run, x).reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)
        pairs = q.shape[-1] // 4  # for each of the two axes, which have the same frequencies
        inv_freq = (self.theta ** (-np.arange(pairs) / pairs)).tolist()
        q, k = _rotate(run, Rotary(tuple(2 * inv_freq)), (pairs, pairs), q, k)
        row, column = (run.positions // (self.window or len(x))).T
        options = {"windows": row * len(x) + column, "scale": q.shape[-1] ** -0.5}
        heads = run("attention", "patch_attention", {"q": q, "k": k, "v": v}, (), **options)
        return self.out(run, heads.reshape(len(x), -1))


@dataclass(frozen=True)
class PlainMLP:
    up: Linear
    down: Linear
    activation: str

    def shapes(self) -> Shapes:
        return shapes_of(self.up, self.down)

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        return self.down(run, run("activation", "activation", {"x": self.up(run, x)}, activation=self.activation))


@dataclass(frozen=True)
class PatchEmbedding:
    """A convolution whose stride is its size is a linear map of each patch."""

    name: str
    shape: tuple[int, ...]  # [width, channels, frames, size, size]

    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": self.shape}

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        weight = run.weight(f"{self.name}.weight").reshape(self.shape[0], -1)
        return run(self.name, "linear", {"x": x}, {"weight": weight})


@dataclass(frozen=True)
class Merger:
    """Makes one token of each square of patches."""

    norm: Part
    mlp: PlainMLP

    def shapes(self) -> Shapes:
        return shapes_of(self.norm, self.mlp)

    def __call__(self, run: Pass, x: np.ndarray) -> np.ndarray:
        return self.mlp(run, self.norm(run, x).reshape(-1, self.mlp.up.inputs))


@dataclass(frozen=True)
class Tower:
    embedding: PatchEmbedding
    blocks: tuple[tuple[Part, ...], ...]
    merger: Merger
    merge: int  # the side of a token, in patches
    image_token: int
    block_prefix: str = "visual.blocks.{}."

    def shapes(self) -> Shapes:
        return shapes_of(self.embedding, self.merger) | {
            self.block_prefix.format(index) + name: shape
            for index, parts in enumerate(self.blocks)
            for name, shape in shapes_of(*parts).items()
        }

    def patch_positions(self, image: Image) -> np.ndarray:
        """[patches, 2]."""
        rows, columns = (size // self.merge for size in image.grid)
        row, column, down, across = np.indices((rows, columns, self.merge, self.merge)).reshape(4, -1)
        return np.stack([row * self.merge + down, column * self.merge + across], axis=1)

    def layout(self, token_ids: np.ndarray, images: Sequence[Image]) -> tuple[list[slice], np.ndarray]:
        """Each image's tokens, and every token's positions [tokens, 3].

        A token of text has one position on all axes, the next after the largest so far. An image's tokens add their
        row and column to that position. Placeholders after the last image, as a model may generate, are text.
        """
        spans: list[slice] = []
        positions: list[tuple[int, int, int]] = []
        following = 0
        while (at := len(positions)) < len(token_ids):
            rows = columns = 1
            if token_ids[at] == self.image_token and len(spans) < len(images):
                rows, columns = self._tokens(images[len(spans)])
                spans.append(slice(at, at + rows * columns))
                if np.sum(token_ids[spans[-1]] == self.image_token) != rows * columns:
                    raise ModelError(f"image {len(spans) - 1} needs {rows * columns} placeholders from position {at}")
            positions += [(following, following + row, following + column) for row, column in np.ndindex(rows, columns)]
            following += max(rows, columns)
        if len(spans) < len(images):
            raise ModelError(f"the prompt has no placeholders, token {self.image_token}, for image {len(spans)}")
        return spans, np.array(positions)

    def _tokens(self, image: Image) -> tuple[int, int]:
        (rows, columns), values = image.grid, int(np.prod(self.embedding.shape[1:]))
        if min(rows, columns) < 1 or rows % self.merge or columns % self.merge:
            raise ModelError(f"an image's grid is {image.grid}, but its sides must be multiples of {self.merge}")
        if np.shape(image.patches) != (rows * columns, values):
            raise ModelError(f"an image's patches are {np.shape(image.patches)}, not {rows * columns, values}")
        return rows // self.merge, columns // self.merge


@dataclass(frozen=True, kw_only=True)
class SeeingDecoder(Decoder):
    tower: Tower

    def shapes(self) -> Shapes:
        return super().shapes() | self.tower.shapes()
