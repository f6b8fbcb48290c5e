"""From an image file to patches, as the checkpoint's preprocessor_config.json says."""

import io
import math
import os
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trueup_engine.errors import BadCheckpoint, BadRequest
from trueup_engine.families.config import Config
from trueup_engine.images import Image
from trueup_engine.parts.tower import TowerSpec
from trueup_engine.small_files import read_json

MOST_PIXELS = 64_000_000  # of a file, by its header
MOST_ASPECT = 200
# Pillow reads many more, some of them by starting other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_CLIP_MEAN, _CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]


@dataclass(frozen=True, eq=False)
class Preprocessor:
    patch: int
    merge: int
    pixels: tuple[int, int] | None  # the least and the most after resizing, if it resizes
    resample: int  # Pillow's number of the filter
    levels: np.ndarray  # float32 [3, 256]: what the model gets for each byte of each colour

    @classmethod
    def read(cls, folder: Path, tower: TowerSpec) -> "Preprocessor":
        name = "processor_config.json"
        if not (values := read_json(folder / name, required=False).get("image_processor")):
            values = read_json(folder / (name := "preprocessor_config.json"))
        try:
            return cls._of(Config(values), tower)
        except BadCheckpoint as error:
            raise BadCheckpoint(str(error).replace("config.json", name, 1)) from None

    @classmethod
    def _of(cls, config: Config, tower: TowerSpec) -> "Preprocessor":
        cutting = (
            ("patch_size", tower.patch, 14),
            ("merge_size", tower.merge, 2),
            ("temporal_patch_size", tower.frames, 2),
        )
        for key, needed, default in cutting:
            if config.positive(key, int, default) != needed:
                raise config.invalid(key, f"the model needs {needed}")
        size = config.section("size")
        least, most = (
            config.positive(key, int, size.positive(edge, int, size.positive(key, int, default)))
            for key, edge, default in (("min_pixels", "shortest_edge", 3136), ("max_pixels", "longest_edge", 1003520))
        )
        if (resample := config.get("resample", int, 3)) not in range(6):
            raise config.invalid("resample", "Pillow's filters are 0 to 5")
        scale = config.positive("rescale_factor", float, 1 / 255) if config.get("do_rescale", bool, True) else 1
        levels = np.tile((np.arange(256) * scale).astype(np.float32), (3, 1))
        if config.get("do_normalize", bool, True):
            levels = (levels - _colours(config, "image_mean", _CLIP_MEAN)) / _colours(config, "image_std", _CLIP_STD)
        pixels = (least, most) if config.get("do_resize", bool, True) else None
        return cls(tower.patch, tower.merge, pixels, resample, levels)

    def __call__(self, source: Any, most_tokens: int) -> Image:
        """From a file's bytes, its path, or an image of Pillow's."""
        try:
            import PIL.Image
        except ImportError:
            raise BadRequest("reading an image needs Pillow: pip install 'trueup[vision]'") from None
        given = isinstance(source, PIL.Image.Image)
        if not given and not isinstance(source, bytes | bytearray | str | os.PathLike):
            raise BadRequest(f"it must be a file's bytes, a path or a PIL image, not {type(source).__name__}")
        file = io.BytesIO(source) if isinstance(source, bytes | bytearray) else source
        try:
            with nullcontext(source) if given else closing(PIL.Image.open(file, formats=FORMATS)) as picture:
                self._require_small(picture.width, picture.height, most_tokens)
                upright = _in_colour(picture)
        except BadRequest:
            raise
        except PIL.UnidentifiedImageError:
            raise BadRequest(f"it is not a file of these formats: {', '.join(FORMATS)}") from None
        except Exception as error:  # decoders raise many kinds of error on a damaged file
            raise BadRequest(f"it cannot be read: {error}") from None
        return self._cut(np.asarray(upright.resize(self._fitted(*upright.size), self.resample)))

    def _require_small(self, width: int, height: int, most_tokens: int) -> None:
        if width * height > MOST_PIXELS:
            raise BadRequest(f"it has {width} x {height} pixels, above the limit of {MOST_PIXELS:,}")
        if not min(width, height) or max(width, height) > MOST_ASPECT * min(width, height):
            raise BadRequest(f"it has {width} x {height} pixels; one side may be at most {MOST_ASPECT} times the other")
        if (tokens := math.prod(self._fitted(width, height)) // (self.patch * self.merge) ** 2) > most_tokens:
            raise BadRequest(f"it needs {tokens} tokens, and the context has room for {most_tokens}")

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        """The nearest size of whole tokens whose area is within the limits."""
        unit, area = self.patch * self.merge, width * height
        if self.pixels is None:
            if width % unit or height % unit:
                raise BadRequest(f"this checkpoint does not resize, so both sides must be multiples of {unit} pixels")
            return width, height
        least, most = self.pixels
        counts = [round(side / unit) for side in (width, height)]
        if math.prod(counts) * unit**2 > most:
            counts = [max(1, math.floor(side / math.sqrt(area / most) / unit)) for side in (width, height)]
        elif math.prod(counts) * unit**2 < least:
            counts = [math.ceil(side * math.sqrt(least / area) / unit) for side in (width, height)]
        return counts[0] * unit, counts[1] * unit

    def _cut(self, pixels: np.ndarray) -> Image:
        """From bytes [height, width, 3]."""
        rows, columns = (side // self.patch for side in pixels.shape[:2])
        cells = pixels.reshape(rows // self.merge, self.merge, self.patch, -1, self.merge, self.patch, 3)
        patches = cells.transpose(0, 3, 1, 4, 6, 2, 5).reshape(rows * columns, -1)
        return Image(patches, (rows, columns), levels=self.levels)


def _colours(config: Config, key: str, default: list[float]) -> np.ndarray:
    values = config.get(key, list, default)
    if len(values) != 3 or not all(type(each) in (int, float) and (each > 0 or "mean" in key) for each in values):
        raise config.invalid(key, "it must be three numbers, and a deviation must be positive")
    return np.array(values, np.float32)[:, None]


def _in_colour(picture: Any) -> Any:
    """As a viewer shows it: turned by its EXIF tag, and on white where it is transparent."""
    import PIL.Image
    import PIL.ImageOps

    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # `convert` would clip these at 255, and give a white image
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
