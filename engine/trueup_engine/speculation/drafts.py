"""A request's guessed tokens, and who guesses them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from trueup_engine.request import Request


@dataclass(frozen=True)
class Draft:
    """A tree. Node 0 is the request's last token, and node i + 1 has `tokens[i]` and the parent `parents[i]`."""

    tokens: tuple[int, ...]
    parents: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.parents) or not _is_tree(tuple(self.parents)):
            raise ValueError(f"each token of a draft needs a parent that comes before it, not {self.parents}")

    @classmethod
    def of(cls, *guesses: Sequence[int]) -> "Draft":
        """From continuations, the likeliest first. They share the nodes of a common beginning."""
        nodes: dict[tuple[int, int], int] = {}
        for guess in guesses:
            node = 0
            for token in guess:
                node = nodes.setdefault((node, token), len(nodes) + 1)
        return cls(tuple(token for _, token in nodes), tuple(parent for parent, _ in nodes))

    @classmethod
    def chain(cls, guess: Sequence[int]) -> "Draft":
        return cls(tuple(guess), tuple(range(len(guess)))) if guess else NO_DRAFT

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def paths(self) -> tuple[tuple[int, ...], ...]:
        """For each node, those from the root to it."""
        return _paths(self.parents)

    @property
    def depths(self) -> list[int]:
        return [len(path) - 1 for path in self.paths]

    @property
    def is_chain(self) -> bool:
        return _is_chain(self.parents)

    def child(self, node: int, token: int) -> int | None:
        for index in range(node, len(self.tokens)):
            if self.tokens[index] == token and self.parents[index] == node:
                return index + 1
        return None

    def mask(self) -> np.ndarray:
        """bool [nodes, nodes]: each sees its path."""
        return _mask(self.parents)

    def cut(self, count: int, depth: int) -> "Draft":
        """The first `count` tokens among those no deeper than `depth`."""
        if depth >= len(self.tokens) <= count:
            return self
        return self._only([node for node, level in enumerate(self.depths) if 0 < level <= depth][: max(count, 0)])

    def first_branch(self) -> "Draft":
        branch = [0]
        while branch[-1] in self.parents:
            branch.append(self.parents.index(branch[-1]) + 1)
        return self._only(branch[1:])

    def _only(self, nodes: Iterable[int]) -> "Draft":
        renumbered = {node: index for index, node in enumerate([0, *nodes])}
        kept = list(renumbered)[1:]
        return Draft(tuple(self.tokens[n - 1] for n in kept), tuple(renumbered[self.parents[n - 1]] for n in kept))


@lru_cache(maxsize=1024)
def _is_tree(parents: tuple[int, ...]) -> bool:
    return all(0 <= parent <= index for index, parent in enumerate(parents))


@lru_cache(maxsize=1024)
def _is_chain(parents: tuple[int, ...]) -> bool:
    return parents == tuple(range(len(parents)))


@lru_cache(maxsize=1024)
def _paths(parents: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    paths: list[tuple[int, ...]] = [(0,)]
    for node, parent in enumerate(parents, 1):
        paths.append((*paths[parent], node))
    return tuple(paths)


@lru_cache(maxsize=1024)
def _mask(parents: tuple[int, ...]) -> np.ndarray:
    mask = np.eye(len(parents) + 1, dtype=bool)
    for node, parent in enumerate(parents, 1):
        mask[node] |= mask[parent]
    mask.flags.writeable = False
    return mask


NO_DRAFT = Draft((), ())


class Proposer(ABC):
    """It can only change the speed: the tokens are those that plain decoding draws."""

    @abstractmethod
    def propose(self, request: "Request") -> Draft:
        """What may follow `request.tokens`. It may be asked more than once, and its draft may be cut."""

    def continuation(self, request: "Request", count: int) -> Sequence[int] | None:
        """Up to `count` tokens that may follow `request.tokens`: enough for the step under way, and for one after it.

        That one then gets a head start. None has it wait for `propose`.
        """
        return None if self.propose(request) else ()

    def verified(self, request: "Request", accepted: int) -> None:  # noqa: B027
        """So many tokens of the last draft held."""
