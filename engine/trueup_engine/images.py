"""Images as a model takes them, and their places in a request. Nothing here needs Pillow or a tokenizer."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trueup_engine.errors import BadRequest


class Image:
    """One image's `pixel_values` [patches, values] and the last two numbers of its `image_grid_thw`. It is copied."""

    def __init__(self, patches: np.ndarray | Tensor, grid: Sequence[int], *, levels: np.ndarray | None = None) -> None:
        """With `levels`, float32 [channels, 256], the patches are one frame of bytes, which stand for those values."""
        try:
            rows, columns = grid.tolist() if isinstance(grid, Tensor) else grid
            values = patches.detach().float().cpu().numpy() if isinstance(patches, Tensor) else patches
            self.patches = np.array(values, np.float32 if levels is None else np.uint8, order="C")
        except (TypeError, ValueError) as error:
            raise BadRequest(f"an image is an array of patches and a grid of (rows, columns): {error}") from None
        if not all(isinstance(side, Integral) and int(side) > 0 for side in (rows, columns)):
            raise BadRequest(f"an image's grid must be two positive integers, not {grid!r}")
        if self.patches.ndim != 2 or len(self.patches) != rows * columns:
            raise BadRequest(f"a grid of {rows} x {columns} needs that many patches, not {self.patches.shape}")
        if levels is None and not np.isfinite(self.patches).all():
            raise BadRequest("an image's patches hold NaN or infinity")
        self.grid, self.levels = (int(rows), int(columns)), levels
        digest = hashlib.sha256(repr((self.grid, self.patches.shape, levels is None)).encode())
        for array in (self.patches,) if levels is None else (self.patches, levels):
            digest.update(array.data)
        self.digest = digest.hexdigest()

    def values(self, frames: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """[patches, channels * frames * size * size]. A still image is the same in each frame."""
        patches = torch.from_numpy(self.patches).to(device)
        if self.levels is None:
            return patches.to(dtype)
        levels = torch.from_numpy(self.levels).to(device, dtype)
        places = patches.view(len(patches), len(levels), 1, -1).int()
        places += 256 * torch.arange(len(levels), device=device)[:, None, None]
        return levels.flatten()[places].expand(-1, -1, frames, -1).flatten(1)


@dataclass(frozen=True)
class ImagePrompt:
    """Token ids in which each image, in order, has one placeholder for each of its tokens."""

    token_ids: Sequence[int] | np.ndarray | Tensor
    images: Sequence[Image] = field(repr=False)

    def __len__(self) -> int:
        return len(self.token_ids)


class Placed(NamedTuple):
    """An image within a request. A position is what RoPE gets; an index counts tokens."""

    image: Image
    start: int  # the index of its first token
    rows: int  # of tokens
    columns: int
    position: int  # of its first token

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def shift(self) -> int:
        """Position less index, for the text that follows."""
        return self.position + max(self.rows, self.columns) - self.stop


class Media(NamedTuple):
    """Some of a request's images, in order."""

    images: tuple[Placed, ...]
    shift: int = 0  # position less index, for the text before them

    @classmethod
    def of(cls, tokens: Sequence[int], images: Sequence[Any], vision: Any) -> "Media":
        """`vision` is the model's `TowerSpec`. Raises `BadRequest` unless the placeholders and the images agree."""
        marked, placed = np.flatnonzero(np.asarray(tokens) == vision.image_token), list[Placed]()
        sizes = [vision.token_grid(image) for image in images]
        if len(marked) != (needed := sum(rows * columns for rows, columns in sizes)):
            raise BadRequest(
                f"the images need {needed} placeholders, token {vision.image_token}, but the prompt has {len(marked)}"
            )
        for index, (image, (rows, columns)) in enumerate(zip(images, sizes, strict=True)):
            own, marked = np.split(marked, [rows * columns])
            if own[-1] - (start := int(own[0])) >= len(own):
                raise BadRequest(f"the {len(own)} placeholders of image {index} are not consecutive")
            placed.append(Placed(image, start, rows, columns, start + (placed[-1].shift if placed else 0)))
        return cls(tuple(placed))

    def within(self, start: int, stop: int) -> "Media":
        """What the tokens of this range need."""
        first = bisect_right(self.images, start, key=lambda each: each.stop)
        last = bisect_left(self.images, stop, key=lambda each: each.start)
        return Media(self.images[first:last], self.images[first - 1].shift if first else self.shift)
