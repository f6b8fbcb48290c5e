"""Guesses that a request goes on as it did where its last tokens stood before."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from trueup_engine.request import Request
from trueup_engine.speculation.drafts import NO_DRAFT, Draft, Proposer

_KEY = 3  # tokens that must match. With fewer, most guesses are wrong, and each costs a row
_CANDIDATES = 8  # of the latest matches
_LONGEST_MATCH = 16
_LONGEST_REST = 64


@dataclass
class _History:
    ends: dict[tuple[int, ...], list[int]] = field(default_factory=lambda: defaultdict(list))  # of each n-gram
    indexed: int = _KEY
    rest: int = 0  # tokens to wait after the next useless draft; it doubles, so bad guesses cost almost nothing
    quiet_until: int = 0


class Ngram(Proposer):
    def __init__(self, tokens: int, branches: int) -> None:
        self._tokens, self._branches = tokens, branches
        self._histories: WeakKeyDictionary[Request, _History] = WeakKeyDictionary()

    def propose(self, request: Request) -> Draft:
        tokens, history = (
            request.tokens,
            self._histories.get(request) or self._histories.setdefault(request, _History()),
        )
        if len(tokens) < history.quiet_until:
            return NO_DRAFT
        for end in range(history.indexed, len(tokens)):
            history.ends[tuple(tokens[end - _KEY : end])].append(end)
        history.indexed = max(history.indexed, len(tokens))
        ends = history.ends.get(tuple(tokens[-_KEY:]), [])[-_CANDIDATES:]
        best: dict[int, int] = {}  # by the token that follows
        for end in sorted(ends, key=lambda end: (_match(tokens, end), end), reverse=True):
            best.setdefault(tokens[end], end)
        # A match near the end repeats itself. The best one gets the most tokens, and each other branch gets one.
        chosen = list(best.values())[: min(self._branches, self._tokens)]
        lengths = [self._tokens - len(chosen) + 1] + [1] * len(chosen)
        return Draft.of(
            *(list(islice(cycle(tokens[end : end + n]), n)) for end, n in zip(chosen, lengths, strict=False))
        )

    def verified(self, request: Request, accepted: int) -> None:
        history = self._histories[request]
        history.quiet_until = 0 if accepted else len(request.tokens) + history.rest
        history.rest = 0 if accepted else min(2 * history.rest + 2, _LONGEST_REST)


def _match(tokens: list[int], end: int) -> int:
    """How many of the last tokens also stand before `end`."""
    most = min(end, _LONGEST_MATCH)
    return next((back for back in range(_KEY, most) if tokens[end - back - 1] != tokens[-back - 1]), most)
