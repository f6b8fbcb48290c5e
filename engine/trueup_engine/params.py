"""What a request asks for."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

from trueup_engine.errors import BadRequest

_LARGEST = 1e30  # still finite in float32


@dataclass(frozen=True)
class SamplingParams:
    """docs/reference/engine-api.md says what each field means."""

    max_tokens: int | None = 32
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    logits_from: int | None = None
    adapter: str | None = None

    def __post_init__(self) -> None:
        for name in ("max_tokens", "logits_from"):
            if getattr(self, name) is not None:
                self._number(name, int, 0, math.inf)
        if self.seed is not None:
            self._number("seed", int, -(2**63), 2**64 - 1)
        self._number("top_k", int, 0, 2**63 - 1)
        self._number("top_logprobs", int, 0, math.inf)
        self._number("temperature", float, 0, _LARGEST)
        self._number("top_p", float, 0, 1)
        self._number("min_p", float, 0, 1)
        self._number("repetition_penalty", float, 1e-6, 1e6)
        self._number("presence_penalty", float, -1e6, 1e6)
        self._number("frequency_penalty", float, -1e6, 1e6)
        stop = (self.stop,) if isinstance(self.stop, str) else _as_tuple("stop", self.stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise BadRequest(f"stop must hold strings that are not empty, not {self.stop!r:.200}")
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", _as_tuple("stop_token_ids", self.stop_token_ids))

    @cached_property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @cached_property
    def only_draws(self) -> bool:
        """Whether it wants no more of a step than a token, drawn at some temperature."""
        filtered = self.temperature and (self.top_k or self.top_p < 1 or self.min_p)
        extras = self.penalised or self.top_logprobs or self.prompt_logprobs or self.logits_from is not None
        return not (filtered or extras)

    def updated(self, changes: dict[str, Any]) -> "SamplingParams":
        known = [field.name for field in fields(self)] if changes else []
        for name in changes:
            if name not in known:
                raise BadRequest(f"unknown sampling parameter {name!r}; known are {', '.join(known)}")
        return replace(self, **changes) if changes else self

    def _number(self, name: str, kind: type, least: float, most: float) -> None:
        value: Any = getattr(self, name)
        fits: Any = not isinstance(value, bool) and isinstance(value, Integral if kind is int else Real)
        if not (fits and least <= value <= most):
            bounds = f"of at least {least:g}" if most > 1e18 and least == 0 else f"from {least:g} to {most:g}"
            raise BadRequest(f"{name} must be {'an integer' if kind is int else 'a number'} {bounds}, not {value!r}")
        object.__setattr__(self, name, kind(value))


def _as_tuple(name: str, values: Any) -> tuple[Any, ...]:
    if values is not None and not isinstance(values, Iterable):
        raise BadRequest(f"{name} must be a list, not {values!r}")
    return () if values is None else tuple(values)
