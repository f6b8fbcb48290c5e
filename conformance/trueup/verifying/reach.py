"""What a model does only in sequences that are longer than the prompts, so that a pass says nothing of it."""

from collections.abc import Iterator, Mapping
from typing import Any

from trueup.verifying.driving import MOST_TOKENS
from trueup_engine.parts.attention import SoftmaxAttention
from trueup_engine.parts.latent import LatentAttention
from trueup_engine.spec import ModelSpec


def unreached(spec: ModelSpec, config: Mapping[str, Any], longest: int) -> list[str]:
    """Notes for a verdict whose prompts have up to `longest` tokens."""
    return [
        f"no prompt {what}; " + ("--tokens makes one longer" if length < MOST_TOKENS else "--tokens cannot go so far")
        for length, what in dict.fromkeys(_thresholds(spec, config))
        if longest <= length < spec.context_length
    ]


def _thresholds(spec: ModelSpec, config: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
    for mixer in (layer.mixer for layer in spec.layers):
        if mixer and mixer.state and (span := mixer.state.retention.span):
            kind = "sliding window" if mixer.state.retention.window else "attention chunk"
            yield span, f"fills the {kind} of {span:,} keys"
        if isinstance(mixer, LatentAttention) and mixer.indexer:
            keys = mixer.indexer.top_k
            yield keys, f"has more than the {keys:,} keys that the indexer keeps, so its scores decide nothing"
        if isinstance(mixer, SoftmaxAttention) and mixer.temperature:
            period = mixer.temperature[0]
            yield period - 1, f"has the {period:,} tokens from which the attention temperature changes"
    text = config.get("text_config") or config
    scaling = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if original := scaling.get("original_max_position_embeddings"):
        yield original, f"passes RoPE's original context of {original:,} positions"
