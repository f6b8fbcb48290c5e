"""Checked access to a config.json, which remembers what was read so that no setting is dropped silently."""

import math
import re
from collections.abc import Mapping
from typing import Any

from trueup_engine.errors import BadCheckpoint

_REQUIRED: Any = object()

# Tools leave their own notes in configs, so an unknown key is refused only if it names a part of the computation.
_MATHS = re.compile(
    r"rope|rotary|alibi|position|pos_emb|norm|bias|scal(e|ar|ing)|multiplier|cap(ping)?(_|$)|clip|clamp|window|sliding"
    r"|chunk|quant|compress|spars|expert|moe|attn|attention|sink|logit|(^|_)act(_|$)|activation|glu|head|layer|lora"
    r"|residual|causal|mlp|ffn|qk|kv_|embed|(^|_)mup(_|$)|(^|_)eps"
)
_HARMLESS = re.compile(
    r"drop|^_|^output_|^return_|_implementation|_token_ids?$|^use_flash|^pruned_heads$|^chunk_size_feed_forward$"
    r"|^tokenizer_|^initializer_|_version$|^attention_bias$"  # Qwen2's biases are fixed, and its tensors are checked
)


class Config:
    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A null counts as absent."""
        self._read.add(key)
        value = self._values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise BadCheckpoint(f"config.json lacks {self._prefix}{key}")
            return default
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise self.invalid(key, f"it must be of type {kind.__name__}")
        return value

    def positive(self, key: str, kind: type = int, default: Any = _REQUIRED, most: float = 1e30) -> Any:
        value = self.get(key, kind, default)
        if value is not None and not 0 < value < math.inf:
            raise self.invalid(key, "it must be positive and finite")
        if value is not None and value > most:
            raise self.invalid(key, f"it must be at most {most}")
        if value is not None and value < 1e-30:  # dividing by it would overflow
            raise self.invalid(key, "it must be at least 1e-30")
        return value

    def spelling(self, *keys: str) -> str:
        """Whichever of these names for one setting the config uses, or else the first."""
        self._read.update(keys)
        first, *others = [key for key in keys if self._values.get(key) is not None] or keys[:1]
        for key in others:
            if self._values[key] != self._values[first]:
                raise self.invalid(key, f"it must agree with {first}")
        return first

    def section(self, key: str) -> "Config":
        return Config(self.get(key, dict, {}), f"{self._prefix}{key}.")

    def unread(self) -> list[str]:
        return [key for key, value in self._values.items() if key not in self._read and value is not None]

    def refuse_unread_maths(self) -> None:
        for key in self.unread():
            if self._values[key] and _MATHS.search(key.lower()) and not _HARMLESS.search(key):
                raise self.invalid(key, "this setting changes the computation and is not implemented")

    def invalid(self, key: str, why: str) -> BadCheckpoint:
        return BadCheckpoint(f"config.json has {self._prefix}{key} = {self._values.get(key)!r:.200}: {why}")
