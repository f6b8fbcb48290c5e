"""A parallel layout, as users spell it, and the rules that it must keep."""

import re
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any

from trueup_engine.errors import BadOption

MOST_RANKS = 1024
_WORDS = MappingProxyType({"overlap": ("off", "on"), "padding": ("auto", "sum", "max"), "head": ("group", "all")})


@dataclass(frozen=True)
class Layout:
    """docs/reference/layouts.md says what each setting does."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    dense: int = 0  # ranks that split a dense MLP; 0 is tp
    redundant: int = 0  # further copies of experts, in each layer
    rebalance: int = 0  # steps between new placements of the experts; 0 is never
    overlap: str = "off"
    padding: str = "auto"
    head: str = "group"

    @classmethod
    def parse(cls, text: str | None) -> "Layout":
        """Like "tp=4,dp=2". An axis that is left out has size 1."""
        defaults = {field.name: field.default for field in fields(cls)}
        given: dict[str, Any] = {}
        for part in "=".join(map(str.strip, str(text or "").lower().split("="))).replace(",", " ").split():
            key, _, value = part.partition("=")
            if key not in defaults:
                raise BadOption(f"cannot read {part!r} in layout {text!r}: the settings are {', '.join(defaults)}")
            if key in given:
                raise BadOption(f"layout {text!r} gives {key} twice")
            if key in _WORDS and value not in _WORDS[key]:
                raise BadOption(f"in layout {text!r}, {key} must be {' or '.join(_WORDS[key])}")
            if key not in _WORDS and not (re.fullmatch("[0-9]{1,6}", value) and int(value) >= int(defaults[key])):  # type: ignore[arg-type]
                raise BadOption(f"in layout {text!r}, {key} must be a whole number of at least {defaults[key]}")
            given[key] = value if key in _WORDS else int(value)
        return cls(**given)

    def __post_init__(self) -> None:
        for axis in ("dp", "ep", "dense"):
            self.require(self.tp % (getattr(self, axis) or 1) == 0, f"{axis} must divide tp")
        self.require(self.ranks <= MOST_RANKS, f"tp x pp must be at most {MOST_RANKS}")
        self.require(self.ep > 1 or not (self.redundant or self.rebalance), "redundant and rebalance need ep above 1")
        self.require(self.ranks > 1 or self.overlap == "off", "overlap hides communication, so it needs several ranks")

    def require(self, holds: object, rule: str) -> None:
        if not holds:
            raise BadOption(f"layout {self} is impossible: {rule}")

    def __str__(self) -> str:
        changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return ",".join(f"{name}={getattr(self, name)}" for name in changed or ["tp"])

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    @property
    def lane_size(self) -> int:
        """The ranks of one attention group. Each such lane has its own requests and cache."""
        return self.tp // self.dp

    @property
    def scatters(self) -> bool:
        """Whether, between parts, each rank holds only its own rows. In plain TP all hold all."""
        return self.tp > 1 and (self.dp > 1 or self.ep > 1 or self.pp > 1 or self.dense not in (0, self.tp))
