"""Guesses that a request goes on as it did where its last tokens stood before."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from trueup_engine.request import Request
from trueup_engine.speculation.drafts import Draft, Proposer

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
    back: int = 0  # how far back the match lies that is being followed, if there is one
    checked: int = 0  # how many tokens the request had when that last held

    def matches(self, tokens: list[int]) -> list[int]:
        """Where the last tokens ended before, the longest match first, and one for each token that followed."""
        if len(tokens) < self.quiet_until:
            return []
        for end in range(self.indexed, len(tokens)):
            self.ends[tuple(tokens[end - _KEY : end])].append(end)
        self.indexed = max(self.indexed, len(tokens))
        ends = self.ends.get(tuple(tokens[-_KEY:]), [])[-_CANDIDATES:]
        if len(ends) < 2:
            return ends
        best: dict[int, int] = {}
        for end in sorted(ends, key=lambda end: (_match(tokens, end), end), reverse=True):
            best.setdefault(tokens[end], end)
        return list(best.values())


class Ngram(Proposer):
    def __init__(self, tokens: int, branches: int) -> None:
        self._tokens, self._branches = tokens, branches
        self._histories: WeakKeyDictionary[Request, _History] = WeakKeyDictionary()

    def propose(self, request: Request) -> Draft:
        if self._branches == 1:
            return Draft.chain(self.continuation(request, self._tokens))
        # The best match gets the most tokens, and each other branch gets one.
        chosen = self._history(request).matches(request.tokens)[: min(self._branches, self._tokens)]
        lengths = [self._tokens - len(chosen) + 1] + [1] * len(chosen)
        return Draft.of(*map(partial(_from, request.tokens), chosen, lengths))

    def continuation(self, request: Request, count: int) -> Sequence[int]:
        tokens, history = request.tokens, self._history(request)
        known, back = len(tokens), history.back
        if known < history.quiet_until:
            return ()
        # While a request goes on as its match did, no other is looked for.
        if not back or tokens[history.checked :] != tokens[history.checked - back : known - back]:
            ends = history.matches(tokens)
            back = history.back = known - ends[0] if ends else 0
        history.checked = known
        return _from(tokens, known - back, count) if back else ()

    def _history(self, request: Request) -> _History:
        return self._histories.get(request) or self._histories.setdefault(request, _History())

    def verified(self, request: Request, accepted: int) -> None:
        history = self._history(request)
        history.quiet_until = 0 if accepted else len(request.tokens) + history.rest
        history.rest = 0 if accepted else min(2 * history.rest + 2, _LONGEST_REST)


def _from(tokens: list[int], start: int, count: int) -> list[int]:
    """A match near the end repeats itself."""
    run = tokens[start : start + count]
    return run if len(run) == count else (run * count)[:count]


def _match(tokens: list[int], end: int) -> int:
    """How many of the last tokens also stand before `end`."""
    most = min(end, _LONGEST_MATCH)
    return next((back for back in range(_KEY, most) if tokens[end - back - 1] != tokens[-back - 1]), most)
