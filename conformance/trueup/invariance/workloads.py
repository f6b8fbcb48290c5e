"""Requests, when they arrive, and the engine settings to serve them with."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trueup.words import counted

PROMPT_TOKENS = range(256)
# At this temperature all weights are exactly 1. A token then depends on its seed alone, and rounding cannot fork a run.
UNIFORM = 1e30


@dataclass(frozen=True)
class Ask:
    """One request."""

    length: int
    output: int = 1
    shared: int = 0  # it begins with up to this many of the tokens, generated ones included, of an earlier request
    parent: int = 1  # how many requests earlier that is
    edit: int | None = None  # one position at which it differs from that request after all
    scored: bool = False  # logits for the whole prompt, which rules out a prefix hit
    evict: int = 0  # pages to evict from each pool before it arrives
    pause: int | None = None  # steps before the next request arrives; None lets the engine run dry
    abort_after: int | None = None  # steps
    sampling: tuple[tuple[str, float], ...] = (("temperature", UNIFORM),)

    @property
    def first_logit(self) -> int:
        return 0 if self.scored else self.length - 1

    def prompt(self, index: int, earlier: Sequence[Sequence[int]]) -> list[int]:
        tokens = random.Random(index).choices(PROMPT_TOKENS, k=self.length)
        if earlier:
            copied = earlier[max(0, index - self.parent)][: min(self.shared, self.length)]
            tokens[: len(copied)] = copied
        if self.edit is not None and self.edit < self.length:
            tokens[self.edit] = (tokens[self.edit] + 1) % len(PROMPT_TOKENS)
        return tokens

    def params(self, index: int) -> dict[str, Any]:
        wanted = {"logits_from": self.first_logit, "prompt_logprobs": self.scored}
        return dict(self.sampling, max_tokens=self.output, seed=index, ignore_eos=True, **wanted)


@dataclass(frozen=True)
class Workload:
    """The defaults are the plain run: whole prompts, ample pools, no prefix cache and no graphs."""

    asks: tuple[Ask, ...]
    window: int = 8  # or the chunk, in the layers that have one
    page_size: int = 16
    step_tokens: int | None = None
    spare_pages: int | None = None  # beyond the fewest that the longest request needs; None for plenty
    spare_window_pages: int | None = None
    prefix_cache: bool = False
    graphs: bool = False

    @property
    def size(self) -> int:
        """In tokens."""
        return sum(ask.length + ask.output for ask in self.asks)

    def options(self) -> dict[str, Any]:
        """`Engine`'s arguments."""
        size = self.page_size
        pages = [-(-(ask.length + ask.output - 1) // size) for ask in self.asks]
        in_window = min(max(pages), window_pages(self.window, size))
        full = sum(pages) if self.spare_pages is None else max(pages) + self.spare_pages
        windowed = sum(pages) if self.spare_window_pages is None else in_window + self.spare_window_pages
        snapshots = 2 * sum(pages) if self.spare_pages is None else self.spare_pages
        return {
            "page_size": size,
            "step_tokens": self.step_tokens or self.size,
            "pool_tokens": full * size,
            "window_pool_tokens": windowed * size,
            "state_slots": 2 * len(self.asks) + snapshots,
            "prefix_cache": self.prefix_cache,
            "graphs": self.graphs,
        }

    def describe(self, windowed: bool = True) -> str:
        sizes = ", ".join(f"{ask.length}+{ask.output}" for ask in self.asks)
        parts = [f"{counted(len(self.asks), 'request')} ({sizes} tokens)", f"pages of {self.page_size}"]
        parts += [f"a window of {self.window}"] * windowed
        parts += [f"{counted(self.step_tokens, 'token')} a step"] if self.step_tokens else []
        parts += ["a small pool"] * (self.spare_pages is not None)
        parts += ["a small window pool"] * (windowed and self.spare_window_pages is not None)
        return ", ".join(parts + ["the prefix cache"] * self.prefix_cache + ["graph replay"] * self.graphs)


def window_pages(window: int, page_size: int) -> int:
    """The most pages that one query's window can touch."""
    return -(-(window - 1) // page_size) + 1
