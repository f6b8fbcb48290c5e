"""A whole model: every sequence goes through one layer before the next layer's weights are read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from trueup_reference.adapter import Merged
from trueup_reference.calls import Call, Observer, Pass
from trueup_reference.checkpoint import CONFIG, Tensors, file_of
from trueup_reference.config import read_json
from trueup_reference.errors import ModelError
from trueup_reference.families import read_decoder
from trueup_reference.parts.core import Decoder, scaled
from trueup_reference.parts.vision import Image, PlacedPass, SeeingDecoder

ELEMENTS_PER_BLOCK = 1 << 20  # of the embedding and the head, each of which can outweigh many layers


def _blocks(decoder: Decoder) -> Iterator[slice]:
    step = max(1, ELEMENTS_PER_BLOCK // decoder.width)
    return (slice(start, min(start + step, decoder.vocabulary)) for start in range(0, decoder.vocabulary, step))


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    tensors: Tensors
    embedding: str  # the names of two tensors, or twice that of a tied one
    head: str

    def logits(
        self, token_ids: ArrayLike, observer: Observer = Call.compute, images: Sequence[Image] = ()
    ) -> np.ndarray:
        """Float64 [tokens, vocabulary]. Each of `images` takes the place of a run of placeholder tokens."""
        return self.logits_of_each([token_ids], [observer], [images])[0]

    def logits_of_each(
        self,
        sequences: Sequence[ArrayLike],
        observers: Sequence[Observer] | None = None,
        images: Sequence[Sequence[Image]] | None = None,
    ) -> list[np.ndarray]:
        """`logits` for separate sequences, each under its own observer, in one pass over the weights."""
        observers = [Call.compute] * len(sequences) if observers is None else observers
        states = self._final_states(sequences, observers, images)
        logits = [np.empty((len(x), self.decoder.vocabulary)) for x in states]
        for index, call in self._head_calls(states):
            logits[index][:, call.columns] = observers[index](call)
        for out in logits:
            out *= self.decoder.logit_scale
        return logits

    def observe(self, sequences: Sequence[ArrayLike], observers: Sequence[Observer]) -> None:
        """The same calls, without the memory for the logits."""
        for index, call in self._head_calls(self._final_states(sequences, observers, None)):
            observers[index](call)

    def _final_states(
        self, sequences: Sequence[ArrayLike], observers: Sequence[Observer], images: Sequence[Sequence[Image]] | None
    ) -> list[np.ndarray]:
        prompts = [self._checked(token_ids) for token_ids in sequences]
        states = [
            observer(Call(None, self.decoder.embedding, "embedding", {}, {"rows": rows}, {}))
            for rows, observer in zip(self._embedded(prompts), observers, strict=True)
        ]
        positions = None
        if isinstance(self.decoder, SeeingDecoder):
            states, positions = self._with_images(prompts, states, observers, images or [()] * len(prompts))
        elif images and any(images):
            raise ModelError("this model has no vision tower, so it takes no images")
        states = self._through(self._scale_embedding, None, states, observers)
        for layer, parts in enumerate(self.decoder.layers):
            for part in parts:
                states = self._through(part, layer, states, observers, positions, self.decoder.layer_prefix)
        return self._through(self.decoder.norm, None, states, observers, feeds_head=True)

    def _head_calls(self, states: Sequence[np.ndarray]) -> Iterator[tuple[int, Call]]:
        """Each with its sequence's index."""
        for block in _blocks(self.decoder):
            weights = {"weight": self.tensors.read(self.head, block)}
            for index, x in enumerate(states):
                yield index, Call(None, self.decoder.head, "linear", {"x": x}, weights, {}, block)

    def encode(self, images: Sequence[Image], observers: Sequence[Observer]) -> list[np.ndarray]:
        """The tower's rows [tokens, width] for each image. A call's `layer` is then the block of the tower."""
        assert isinstance(self.decoder, SeeingDecoder)
        tower = self.decoder.tower
        positions = [tower.patch_positions(image) for image in images]
        states = self._through(tower.embedding, None, [np.asarray(each.patches, float) for each in images], observers)
        for block, parts in enumerate(tower.blocks):
            for part in parts:
                states = self._through(part, block, states, observers, positions, tower.block_prefix)
        return self._through(tower.merger, None, states, observers)

    def _with_images(
        self,
        prompts: list[np.ndarray],
        states: list[np.ndarray],
        observers: Sequence[Observer],
        images: Sequence[Sequence[Image]],
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The embeddings with the images' rows put in, and each token's positions."""
        assert isinstance(self.decoder, SeeingDecoder)
        layouts = [self.decoder.tower.layout(ids, own) for ids, own in zip(prompts, images, strict=True)]
        raw = [(each, by) for own, by in zip(images, observers, strict=True) for each in own if each.encoded is None]
        encoded = iter(self.encode([image for image, _ in raw], [observer for _, observer in raw]))
        filled = []
        for x, observer, own, (spans, _) in zip(states, observers, images, layouts, strict=True):
            rows = x.copy()
            for image, span in zip(own, spans, strict=True):
                rows[span] = next(encoded) if image.encoded is None else image.encoded
            filled.append(observer(Call(None, "image_rows", "image_rows", {"rows": rows}, {}, {})))
        return filled, [positions for _, positions in layouts]

    def _scale_embedding(self, run: Pass, x: np.ndarray) -> np.ndarray:
        return scaled(run, "embedding_scale", x, self.decoder.embedding_scale)

    def _through(
        self,
        part: Callable[[Pass, np.ndarray], np.ndarray],
        layer: int | None,
        states: list[np.ndarray],
        observers: Sequence[Observer],
        positions: list[np.ndarray] | None = None,
        layer_prefix: str = "",
        feeds_head: bool = False,
    ) -> list[np.ndarray]:
        prefix = layer_prefix.format(layer)
        weight = cache(lambda name: self.tensors.read(prefix + name))
        runs = [Pass(layer, weight, observer, self.tensors.cache_scales(prefix), feeds_head) for observer in observers]
        if positions is not None:
            runs = [PlacedPass(**vars(run), positions=own) for run, own in zip(runs, positions, strict=True)]
        return [part(run, x) for run, x in zip(runs, states, strict=True)]

    def _embedded(self, prompts: list[np.ndarray]) -> list[np.ndarray]:
        embedded = [np.empty((len(ids), self.decoder.width)) for ids in prompts]
        for block in _blocks(self.decoder):
            inside = [(block.start <= ids) & (ids < block.stop) for ids in prompts]
            if any(map(np.any, inside)):
                table = self.tensors.read(self.embedding, block)
                for rows, ids, which in zip(embedded, prompts, inside, strict=True):
                    rows[which] = table[ids[which] - block.start]
        return embedded

    def _checked(self, token_ids: ArrayLike) -> np.ndarray:
        ids = np.asarray(token_ids)
        if ids.size == 0:
            raise ModelError("the prompt is empty")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise ModelError(f"a prompt is one list of integer token ids, not {ids.dtype} of shape {ids.shape}")
        if (outside := np.flatnonzero((ids < 0) | (ids >= self.decoder.vocabulary))).size:
            raise ModelError(
                f"token {ids[outside[0]]} at position {outside[0]} is out of range: "
                f"the vocabulary has {self.decoder.vocabulary} tokens"
            )
        return ids.astype(np.int64)


def load_model(path: str | Path, adapter: str | Path | None = None) -> Model:
    """From folders or Hugging Face names. The weights are checked against the config, and stay on disk."""
    decoder = read_decoder(read_json(file_of(path, CONFIG)))
    tensors, shapes = Tensors(path), decoder.shapes()
    embedding, head = f"{decoder.embedding}.weight", f"{decoder.head}.weight"
    if decoder.tied and not {embedding, head} <= tensors.shapes.keys():  # one copy, under either name
        stored, absent = (head, embedding) if head in tensors.shapes else (embedding, head)
        del shapes[absent]
        embedding = head = stored
    tensors.require(shapes, decoder.unused)
    if decoder.tied and embedding != head:
        for block in _blocks(decoder):
            if not np.array_equal(tensors.read(embedding, block), tensors.read(head, block)):
                raise ModelError(f"config.json sets tie_word_embeddings, but {head} differs from {embedding}")
    if adapter is not None:
        tensors = Merged(tensors, adapter, decoder.layer_prefix)
    return Model(decoder, tensors, embedding, head)
