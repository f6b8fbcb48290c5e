"""A draft grows level by level, and keeps the nodes whose whole paths are likeliest (Li et al., 2024, EAGLE-2)."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trueup_engine.speculation.drafts import Draft

Path = tuple[int, ...]  # the guessed tokens that lead to a node


@dataclass
class Growth:
    size: int
    depth: int
    branches: int
    scores: dict[Path, float] = field(default_factory=dict)  # log-probabilities, likeliest first

    def add(self, parent: Path, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        if parent and parent not in self.scores:  # its siblings' children have pushed it out
            return
        above = self.scores.get(parent, 0.0)
        children = {(*parent, token): above + min(each, 0.0) for token, each in zip(tokens, logprobs, strict=True)}
        # The sort is stable, so a parent stays ahead of a child that is as likely.
        self.scores = dict(sorted((self.scores | children).items(), key=lambda item: -item[1])[: self.size])

    def frontier(self, level: int) -> list[Path]:
        """The nodes of this level to expand. A child of the last node would have no place."""
        ahead = list(self.scores)[: self.size - 1] if level < self.depth else []
        return [path for path in ahead if len(path) == level][: self.branches]

    def draft(self) -> Draft:
        return Draft.of(*self.scores)
