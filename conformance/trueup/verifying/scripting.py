"""A random draft is almost never accepted. This proposer knows what a request will draw, and errs on purpose."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trueup_engine import Draft, DraftLogits, Engine, Proposer
from trueup_engine.request import Request

_OWN_TURN = 4  # every so many drafts are those of the engine's own proposer


@dataclass
class Guessed:
    """One request's speculation."""

    accepted: list[int] = field(default_factory=list)  # of each draft that was verified
    own: dict[int, Draft] = field(default_factory=dict)  # the engine's proposals, by the tokens then known
    logits: list[DraftLogits] = field(default_factory=list)  # of its draft model


class Script(Proposer):
    """Drafts take turns at every accepted length, with wrong branches before and after the right one.

    `outputs` has what each prompt gave without drafts. Without them it guesses nothing, which is how they are found.
    """

    def __init__(self, engine: Engine, branches: int, outputs: Mapping[tuple[int, ...], Sequence[int]]) -> None:
        """It takes the place of the engine's proposer, and of any earlier script."""
        assert engine.speculator
        before = engine.speculator.proposer
        self.inner: Proposer = before.inner if isinstance(before, Script) else before
        self.guessed: dict[int, Guessed] = defaultdict(Guessed)
        self._outputs, self._vocabulary = outputs, engine.spec.vocab_size
        self._decoys = min(branches - 1, engine.speculator.tokens // 2)
        self.depth = engine.speculator.tokens - self._decoys
        self._drafts: dict[tuple[int, int], Draft] = {}
        self._scripted = self._continued = 0
        engine.speculator.proposer = self
        engine.on_draft = lambda each: self.guessed[each.request_id].logits.append(each)

    def propose(self, request: Request) -> Draft:
        key = request.id, len(request.tokens)
        if key not in self._drafts:
            own = self.guessed[request.id].own[len(request.tokens)] = self.inner.propose(request)
            coming = self._coming(request)
            takes_own = own and len(self._drafts) % _OWN_TURN == _OWN_TURN - 1
            self._drafts[key] = Draft.of() if not coming else own if takes_own else self._erring(coming)
        return self._drafts[key]

    def continuation(self, request: Request, count: int) -> Sequence[int]:
        """For a head start. Each of its places takes its turn at being wrong, and then none is."""
        tokens, place = list(self._coming(request)[:count]), self._continued % (count + 2)
        self._continued += 1
        if place < len(tokens):
            tokens[place] = (tokens[place] + 1) % self._vocabulary
        return tokens

    def verified(self, request: Request, accepted: int) -> None:
        self.guessed[request.id].accepted.append(accepted)

    def _coming(self, request: Request) -> Sequence[int]:
        output = self._outputs.get(tuple(request.tokens[: request.prompt_length]), ())
        return output[len(request.tokens) - request.prompt_length :]

    def _erring(self, coming: Sequence[int]) -> Draft:
        """What follows a wrong token is right again, so accepting it is a visible mistake."""
        turn, self._scripted = self._scripted, self._scripted + 1
        right, path = self.depth - turn % (self.depth + 1), list(coming[: self.depth])

        def wrong(place: int, by: int) -> list[int]:
            return [*path[:place], (coming[place] + by) % self._vocabulary]

        if right < len(path):
            path = wrong(right, 1) + path[right + 1 :]
        decoys = [wrong((turn // 2 + index) % len(path), 2 + index) for index in range(self._decoys)]
        before = max(0, self._decoys - turn % 3 * (turn % 2))
        return Draft.of(*decoys[:before], path, *decoys[before:])
