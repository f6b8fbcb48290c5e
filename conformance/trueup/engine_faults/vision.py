"""Faults in the vision tower, in M-RoPE and in the prefix key. `trueup verify` must name each one's place, in bf16."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trueup.detection.kinds import CONSTANT, DROPPED, ORIGIN, PREFIX, VISION_MASK
from trueup.engine_faults import wrap
from trueup.engine_faults.planting import ModelFault
from trueup_engine.cache.manager import NO_MARKS
from trueup_engine.parts.patches import Segments

Plant = Callable[[Any], None]  # edits a loaded engine


def _blocks(engine: Any) -> list[Any]:
    return engine.runner.model.tower.tower.blocks


def _with_mask(block: int, change: Callable[[Tensor], Tensor]) -> Plant:
    """The block attends under a dense mask, which `change` makes from the right one."""

    def attend(segments: Segments, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        labels = torch.from_numpy(np.arange(len(segments.lengths)).repeat(segments.lengths))
        q32, k32, v32 = (each.transpose(0, 1).float() for each in (q, k, v))
        mask = change(labels[:, None] == labels)
        return functional.scaled_dot_product_attention(q32, k32, v32, mask).transpose(0, 1).to(q.dtype)

    def plant(engine: Any) -> None:
        right = _blocks(engine)[block]

        def faulty(x: Tensor, segments: Segments, run: Any) -> Tensor:
            return right(x, partial(attend, segments), run)

        faulty.windowed = right.windowed  # type: ignore[attr-defined]
        _blocks(engine)[block] = faulty

    return plant


def _without_the_last_row(mask: Tensor) -> Tensor:
    return functional.pad(mask[:-1], (0, 0, 0, 1))


def _with_block(block: int, **changes: Any) -> Plant:
    return lambda engine: vars(_blocks(engine)[block]).update(changes)


def _with_sections(layer: int, sections: tuple[int, ...]) -> Plant:
    def plant(engine: Any) -> None:
        mixer = engine.runner.model.blocks[layer].mixer
        mixer.spec = replace(mixer.spec, sections=sections)

    return plant


def _no_shift_in_decoding(engine: Any) -> None:
    wrap(
        engine.runner,
        "prepare",
        lambda real, step, buffers: real(step if step.eager else replace(step, media=()), buffers),
    )


def _chunks_restart_the_image(engine: Any) -> None:
    def prepare(real: Callable[..., Any], *arguments: Any) -> Any:
        run = real(*arguments)
        pieces = [each._replace(tokens=slice(each.tokens.stop - each.tokens.start)) for each in run.media.pieces]
        return replace(run, media=run.media._replace(pieces=pieces))

    wrap(engine.runner, "prepare", prepare)


def _images_not_in_the_key(engine: Any) -> None:
    def request(real: Callable[..., Any], *arguments: Any) -> Any:
        made = real(*arguments)
        made.marks = NO_MARKS
        return made

    wrap(engine.intake, "request", request)


def _silu_in_the_merger(engine: Any) -> None:
    engine.runner.model.tower.tower.merger.activation = "silu"


# fmt: off
FAULTS = (
    ModelFault("vision-mask-leaks", VISION_MASK, "a patch sees the other images of its batch",
               "qwen2_vl", "tower block 1, attention", _with_mask(1, torch.ones_like)),
    ModelFault("vision-mask-inverted", VISION_MASK, "the mask of windows has the wrong polarity",
               "qwen2_5_vl", "tower block 0, attention", _with_mask(0, torch.logical_not)),
    ModelFault("vision-mask-empty-row", VISION_MASK, "the mask ends one patch early, so the last patch sees nothing",
               "qwen2_vl", "tower block 1, attention", _with_mask(1, _without_the_last_row)),
    ModelFault("vision-mask-causal", DROPPED, "attention among patches is causal",
               "qwen2_vl", "tower block 0, attention", _with_mask(0, torch.tril)),
    ModelFault("vision-windows-everywhere", DROPPED, "a block that must see the whole image keeps to windows",
               "qwen2_5_vl", "tower block 1, attention", _with_block(1, windowed=True)),
    ModelFault("vision-rope-rows-only", CONSTANT, "all of a patch's pairs turn by its row",
               "qwen2_5_vl", "tower block 1, rope", _with_block(1, sections=(16, 0))),
    ModelFault("merger-activation", DROPPED, "the merger takes the blocks' activation, not GELU",
               "qwen2_5_vl", "the tower, activation", _silu_in_the_merger),
    ModelFault("mrope-sections", CONSTANT, "M-RoPE's sections are read in reverse",
               "qwen2_vl", "layer 1, rope", _with_sections(1, (7, 6, 3))),
    ModelFault("mrope-delta-dropped", ORIGIN, "after the prompt, positions count an image's tokens",
               "qwen2_vl", "layer 0, rope", _no_shift_in_decoding),
    ModelFault("image-restarts-in-chunk", ORIGIN, "a chunk that starts inside an image takes its first rows",
               "qwen2_vl", "image_rows", _chunks_restart_the_image),
    ModelFault("image-not-in-prefix-key", PREFIX, "equal tokens share pages whatever their images",
               "qwen2_vl", "images in the prefix key", _images_not_in_the_key),
)
# fmt: on
