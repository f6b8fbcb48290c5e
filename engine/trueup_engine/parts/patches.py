"""Several images as one batch of patches, and attention within each image or window."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.images import Image
from trueup_engine.runs import enumerate_runs
from trueup_engine.trace import Recorder


class Segments:
    """Runs of patches that see only each other. To a backend each is a request, whose keys fill pages of their own."""

    def __init__(self, lengths: np.ndarray, spec: AttentionSpec, backend: Backend) -> None:
        self.lengths, self.backend, self.page_size = lengths, backend, spec.page_size
        lengths, total = lengths.astype(np.int32), int(lengths.sum())
        pages = -(-lengths // spec.page_size)
        owner, offset = enumerate_runs(pages * spec.page_size)
        sources = np.minimum((lengths.cumsum() - lengths)[owner] + offset, total - 1)
        table = np.minimum((pages.cumsum() - pages)[:, None] + np.arange(pages.max()), pages.sum() - 1)
        buffers = Buffers(spec.device)
        self.sources = buffers.upload("sources", sources.astype(np.int64))  # the patch in each slot
        batch = Ragged(lengths, lengths, table.astype(np.int32), total, pool_pages=int(pages.sum()))
        self.plan = backend.plan(spec, batch, buffers)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each is [patches, heads, width]."""
        k_cache, v_cache = (each.index_select(0, self.sources).unflatten(0, (-1, self.page_size)) for each in (k, v))
        return self.backend.run(self.plan, q, k_cache, v_cache)[0]


class Packing:
    """Images lie one after another, and within an image its windows do. The patches of a token stay together."""

    def __init__(self, images: Sequence[Image], merge: int, window: int | None) -> None:
        """`window` is a side in tokens."""
        self.images, self.unit = images, merge * merge
        self.tokens = np.array([len(image.patches) // self.unit for image in images])
        owner, index = enumerate_runs(self.tokens)
        place = np.stack(np.divmod(index, np.array([image.grid[1] // merge for image in images])[owner]))
        labels = np.ravel_multi_index((owner, *place // (window or len(index))), (len(images), *place.max(1) + 1))
        self.order = labels.argsort(kind="stable")  # for each packed token, its place in the given order
        self.restored = self.order.argsort()
        inside = np.indices((merge, merge)).reshape(2, 1, -1)
        self.positions = (place[:, self.order, None].astype(np.int64) * merge + inside).reshape(2, -1)
        self.image_lengths = self.tokens * self.unit
        self.window_lengths = np.unique(labels, return_counts=True)[1] * self.unit

    def pack(self, x: Tensor) -> Tensor:
        return _reordered(x, self.order)

    def unpack(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each image's rows in their given order, be they tokens or patches."""
        return _reordered(x, self.restored).split((self.tokens * (len(x) // len(self.order))).tolist())

    def recorder(self, records: Sequence[Recorder]) -> Any:
        """Files each image's tensors whole, as one row of its own recorder, under "image.DIGEST[.BLOCK].OP"."""
        return partial(self._record, records)

    def _record(
        self, records: Sequence[Recorder], block: int | None, op: str, *sides: Mapping[str, Tensor | None], **_: Any
    ) -> None:
        parts = [{name: self.unpack(x) for name, x in side.items() if x is not None} for side in sides]
        for index, (image, record) in enumerate(zip(self.images, records, strict=True)):
            inputs, outputs = ({name: each[index][None] for name, each in side.items()} for side in parts)
            record(None, record_name(image.digest, block, op), inputs, outputs)


def record_name(digest: str, block: int | None, op: str) -> str:
    return f"image.{digest[:16]}.{op}" if block is None else f"image.{digest[:16]}.{block}.{op}"


def _reordered(x: Tensor, tokens: np.ndarray) -> Tensor:
    return x.unflatten(0, (len(tokens), -1)).index_select(0, Buffers(x.device).upload("order", tokens)).flatten(0, 1)
