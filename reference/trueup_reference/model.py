"""A whole model: every sequence goes through one layer before the next layer's weights are read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from trueup_reference.calls import Call, Observer, Pass
from trueup_reference.checkpoint import CONFIG, Tensors, file_of
from trueup_reference.config import read_json
from trueup_reference.errors import ModelError
from trueup_reference.families import read_decoder
from trueup_reference.parts.core import Decoder, scaled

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

    def logits(self, token_ids: ArrayLike, observer: Observer = Call.compute) -> np.ndarray:
        """Float64 [tokens, vocabulary]."""
        return self.logits_of_each([token_ids], [observer])[0]

    def logits_of_each(
        self, sequences: Sequence[ArrayLike], observers: Sequence[Observer] | None = None
    ) -> list[np.ndarray]:
        """`logits` for separate sequences, each under its own observer, in one pass over the weights."""
        observers = [Call.compute] * len(sequences) if observers is None else observers
        prompts = [self._checked(token_ids) for token_ids in sequences]
        states = [
            observer(Call(None, self.decoder.embedding, "embedding", {}, {"rows": rows}, {}))
            for rows, observer in zip(self._embedded(prompts), observers, strict=True)
        ]
        states = self._through(self._scale_embedding, None, states, observers)
        for layer, parts in enumerate(self.decoder.layers):
            for part in parts:
                states = self._through(part, layer, states, observers)
        states = self._through(self.decoder.norm, None, states, observers, feeds_head=True)

        logits = [np.empty((len(x), self.decoder.vocabulary)) for x in states]
        for block in _blocks(self.decoder):
            weights = {"weight": self.tensors.read(self.head, block)}
            for out, x, observer in zip(logits, states, observers, strict=True):
                out[:, block] = observer(Call(None, self.decoder.head, "linear", {"x": x}, weights, {}, block))
        for out in logits:
            out *= self.decoder.logit_scale
        return logits

    def _scale_embedding(self, run: Pass, x: np.ndarray) -> np.ndarray:
        return scaled(run, "embedding_scale", x, self.decoder.embedding_scale)

    def _through(
        self,
        part: Callable[[Pass, np.ndarray], np.ndarray],
        layer: int | None,
        states: list[np.ndarray],
        observers: Sequence[Observer],
        feeds_head: bool = False,
    ) -> list[np.ndarray]:
        prefix = "" if layer is None else self.decoder.layer_prefix.format(layer)
        weight = cache(lambda name: self.tensors.read(prefix + name))
        runs = [Pass(layer, weight, observer, self.tensors.cache_scales(prefix), feeds_head) for observer in observers]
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


def load_model(path: str | Path) -> Model:
    """From a folder or a Hugging Face name. The weights are checked against the config, and stay on disk."""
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
    return Model(decoder, tensors, embedding, head)
