"""Draft models: NextN (DeepSeek-AI, 2024), EAGLE (Li et al., 2024) and EAGLE-3 (Li et al., 2025).

Each is one decoder layer. Its row i joins the features of position i with the embedding of token i + 1, and predicts
token i + 2. The features are the target's where it has run, and further on the draft's own outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import safe_open

from trueup_reference.calls import Call, Observer, Pass
from trueup_reference.checkpoint import CONFIG, Tensors, file_of
from trueup_reference.config import Config, read_json
from trueup_reference.errors import ModelError
from trueup_reference.families import read_decoder
from trueup_reference.model import Model
from trueup_reference.parts.attention import Attention
from trueup_reference.parts.core import Linear, Part, Residual, RMSNorm
from trueup_reference.parts.vision import Image

MAPS = ("d2t", "t2d")


class Head(Protocol):
    def features(self, run: Pass, layers: Sequence[np.ndarray], last: np.ndarray) -> np.ndarray:
        """From the output of each of the target's layers, and its normalised last hidden state."""

    def __call__(self, run: Pass, tokens: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next features, and the input of the head."""


@dataclass(frozen=True)
class NextN:
    layer: tuple[Part, ...]
    norm: RMSNorm

    def features(self, run: Pass, layers: Sequence[np.ndarray], last: np.ndarray) -> np.ndarray:
        return last

    def __call__(self, run: Pass, tokens: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        halves = replace(self.norm, name="enorm")(run, tokens), replace(self.norm, name="hnorm")(run, features)
        x = Linear("eh_proj", 2 * self.norm.width, self.norm.width)(run, np.concatenate(halves, 1))
        for part in self.layer:
            x = part(run, x)
        x = replace(self.norm, name="shared_head.norm")(run, x)
        return x, x


@dataclass(frozen=True)
class Eagle:
    fc: Linear
    attention: Part
    mlp: Part

    def features(self, run: Pass, layers: Sequence[np.ndarray], last: np.ndarray) -> np.ndarray:
        return last

    def __call__(self, run: Pass, tokens: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self.fc(run, np.concatenate([tokens, features], 1))
        x = self.mlp(run, run("attention_residual", "add", {"x": self.attention(run, x), "residual": x}))
        return x, x


@dataclass(frozen=True)
class Eagle3(Eagle):
    norm: RMSNorm
    taps: Sequence[int]

    def features(self, run: Pass, layers: Sequence[np.ndarray], last: np.ndarray) -> np.ndarray:
        return self.fc(run, np.concatenate([layers[index] for index in self.taps], 1))

    def __call__(self, run: Pass, tokens: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        named = {"input_layernorm": tokens, "hidden_norm": features}
        joined = np.concatenate([replace(self.norm, name=name)(run, half) for name, half in named.items()], 1)
        x = self.mlp(run, run("attention_residual", "add", {"x": self.attention(run, joined), "residual": features}))
        return x, replace(self.norm, name="norm")(run, x)


@dataclass(frozen=True)
class DraftModel:
    target: Model
    head: Head
    tensors: Tensors
    prefix: str  # of its layer's tensors
    token_ids: np.ndarray  # the target's token for each of its logits

    def logits(
        self,
        known: Sequence[int],
        guessed: Sequence[int] = (),
        observer: Observer = Call.compute,
        images: Sequence[Image] = (),
    ) -> np.ndarray:
        """Float64 [tokens - 1, its vocabulary]. Row i follows token i + 1, of `known` and then `guessed`.

        The calls for the nth guess have the layer number of the draft layer plus n.
        """
        depth, weight = len(self.target.decoder.layers), cache(self._weight)
        runs = [
            Pass(depth + n, weight, observer, self.tensors.cache_scales(self.prefix)) for n in range(len(guessed) + 1)
        ]
        features = self.head.features(runs[0], *self._target_states(known[:-1], observer, images))
        table = self._table("embed_tokens.weight", self.target.embedding)
        tokens = table[np.array([*known[1:], *guessed])]
        for run in runs:
            outputs, x = self.head(run, tokens[: len(features)], features)
            features = np.concatenate([features, outputs[-1:]])
        return runs[-1]("head", "linear", {"x": x}, {"weight": self._table("lm_head.weight", self.target.head)})

    def _weight(self, name: str) -> np.ndarray:
        return self.tensors.read(self.prefix + name if self.prefix + name in self.tensors.shapes else name)

    def _table(self, own: str, shared: str) -> np.ndarray:
        brought = not isinstance(self.head, NextN) and own in self.tensors.shapes
        return self.tensors.read(own) if brought else self.target.tensors.read(shared)

    def _target_states(
        self, tokens: Sequence[int], observer: Observer, images: Sequence[Image]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        outputs: dict[int | None, np.ndarray] = {}

        def watch(call: Call) -> Any:
            result = observer(replace(call, feeds_head=False))
            if call.layer is not None or call.feeds_head:
                outputs[call.layer] = result
            return result

        self.target.logits(tokens, watch, images)
        return [outputs[layer] for layer in range(len(self.target.decoder.layers))], outputs[None]


class EagleTensors(Tensors):
    """Besides its weights, EAGLE-3 stores the maps between the two vocabularies."""

    def _set_aside(self, name: str) -> bool:
        return name in MAPS or super()._set_aside(name)

    def offsets(self) -> np.ndarray | int:
        if "d2t" not in self._files:
            return 0
        with safe_open(self._files["d2t"], framework="numpy") as file:
            return file.get_tensor("d2t")


def load_draft(target: Model, source: str | Path) -> DraftModel:
    """`source` is "nextn", or the folder or Hugging Face name of an EAGLE checkpoint."""
    decoder = target.decoder
    if source == "nextn":
        prefix = decoder.layer_prefix.format(len(decoder.layers))
        if f"{prefix}eh_proj.weight" not in target.tensors.shapes:
            raise ModelError(f"missing tensor: a NextN layer has {prefix}eh_proj.weight")
        nextn = NextN(decoder.layers[-1], decoder.norm)
        return DraftModel(target, nextn, target.tensors, prefix, np.arange(decoder.vocabulary))
    values, tensors = read_json(file_of(source, CONFIG)), EagleTensors(source)
    [(first, mlp)] = read_decoder({**values, "architectures": None, "sliding_window": None}).layers
    assert isinstance(first, Residual) and isinstance(first.body, Attention)
    if "fc.weight" not in tensors.shapes:
        raise ModelError("missing tensor: an EAGLE checkpoint has fc.weight")
    fc = Linear("fc", tensors.shapes["fc.weight"][1], decoder.width, "fc.bias" in tensors.shapes)
    if "midlayer.hidden_norm.weight" not in tensors.shapes:
        return DraftModel(target, Eagle(fc, first.body, mlp), tensors, "layers.0.", np.arange(decoder.vocabulary))
    inputs_of = 2, len(decoder.layers) // 2, len(decoder.layers) - 3
    taps = (values.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids") or [n - 1 for n in inputs_of]
    token_ids = np.arange(Config(values).count("draft_vocab_size", decoder.vocabulary)) + tensors.offsets()
    return DraftModel(target, Eagle3(fc, first.body, mlp, first.norm, taps), tensors, "midlayer.", token_ids)
