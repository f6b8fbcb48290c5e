"""What a server is asked. Each probe differs from `prefill` in one thing, so a failure names the path at fault.

Most prompts are prefixes of one long sequence, which the reference then computes once.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from trueup.draws import Draws
from trueup.endpoints.dialects import Dialect, Scores
from trueup.errors import CannotRun
from trueup.verifying.workload import design

PREFILL, EDGES, DECODE, CACHED, LOAD = "prefill", "edges", "decode", "cached prefix", "under load"
# In the order in which they are blamed, with what a failure means if those before passed.
PROBES = MappingProxyType(
    {
        PREFILL: "It is wrong alone, on a prompt that it computes afresh",
        EDGES: "Other prompts are right, so it depends on the prompt's length: look at pages, chunks and windows",
        DECODE: "Prefill is right, so look at the decoding kernel, the cache and replayed graphs",
        CACHED: "Prompts that are computed afresh are right, so look at the prefix cache",
        LOAD: "Requests that come alone are right, so look at batching and padding",
    }
)
NEW_TOKENS = 20
ROOM = 2 * NEW_TOKENS  # of the context, after the longest prompt
_MOST_POSITIONS = 320  # judged in one reply; the reference holds the whole vocabulary for each
_SHORT = 48  # a server that scores no prompt is sent each prefix up to this long


@dataclass(frozen=True)
class Reading:
    """One request's answers to one probe."""

    probe: str
    request: str  # in words
    tokens: tuple[int, ...]  # the prompt and the output
    prompt_length: int
    scores: dict[int, Scores]
    cached: int | None = None

    def place(self, position: int) -> str:
        phase = "decoded" if position >= self.prompt_length else "in the prompt"
        return f"position {position} ({phase}) of {self.request}"


@dataclass(frozen=True)
class Material:
    """What prompts are made of."""

    vocabulary: int
    usable: np.ndarray  # ids that are in the tokenizer and not special: a server may refuse or replace the others
    encode: Callable[[str], list[int]] | None
    longest: int
    spans: tuple[int, ...]  # the model's windows and chunks, and the server's page if it is known
    seed: int

    def text(self, label: str, count: int) -> list[int]:
        """Prose, noise and copies of earlier spans."""
        encode, usable = self.encode, self.usable
        indices = encode and (lambda text: np.searchsorted(usable, encode(text)).tolist())
        return usable[design(len(usable), indices, count, 16, Draws(self.seed, label))[1].prompt].tolist()

    def noise(self, label: str, count: int) -> list[int]:
        return self.usable[Draws(self.seed, label).integers(len(self.usable), count)].tolist()

    @property
    def edges(self) -> list[int]:
        """Pages and chunks of prefill are nearly always powers of two."""
        powers = (1 << exponent for exponent in range(3, 16))
        return sorted(edge for edge in {*powers, *self.spans} if 1 < edge < self.longest)


class Prober:
    def __init__(self, dialect: Dialect, material: Material, on_stage: Callable[[str], None]) -> None:
        self._dialect, self._material, self._on_stage = dialect, material, on_stage
        self._long = material.text("long", material.longest)
        self.scores_prompts = False

    def readings(self) -> list[Reading]:
        return [*self._alone(), *self._under_load()]

    def _alone(self) -> Iterator[Reading]:
        material, long = self._material, self._long
        self._on_stage("probing prefill")
        first = self._send(PREFILL, "the long prompt", long, NEW_TOKENS)
        self.scores_prompts = len(first.scores) > NEW_TOKENS
        yield from _by_phase(first)
        yield self._send(CACHED, "the long prompt's next turn", [*first.tokens, *material.noise("turn", 3)], 8, False)
        if not self.scores_prompts:
            spaced = np.linspace(_SHORT, len(long), 6, endpoint=False).astype(int).tolist()
            yield from (
                self._prefix(PREFILL, length) for length in sorted({*range(1, _SHORT), *spaced}) if length < len(long)
            )

        self._on_stage("probing the edges")
        yield from (self._prefix(EDGES, edge + offset) for edge in material.edges for offset in (-1, 0, 1))

        self._on_stage("probing decoding")
        for request, prompt in self._decoders():
            decoded = self._send(DECODE, request, prompt, NEW_TOKENS)
            yield from _by_phase(decoded)
            again = self._send(PREFILL, f"{request} and its output, sent as one prompt", decoded.tokens, 1)
            yield _from(again, len(prompt))

        self._on_stage("probing the prefix cache")
        for request, prompt in self._forks():
            self._send(CACHED, "the long prompt", long, 1, False)  # some servers keep only the latest prompt
            yield self._send(CACHED, request, prompt, 8, False)
        yield from (self._prefix(CACHED, edge + offset, False) for edge in material.edges[::-1] for offset in (1, 0))

    def _under_load(self) -> list[Reading]:
        """Requests of many lengths start together and end apart, so batches mix phases, shrink and are padded."""
        self._on_stage("probing under load")
        asks = [("the long prompt", self._long, NEW_TOKENS // 2, True)]
        asks += [(*each, NEW_TOKENS - 3 * index, True) for index, each in enumerate(self._decoders()[:4])]
        asks += [(*each, 5, False) for each in self._forks()]
        asks += [
            (f"a prompt of {length}", self._material.noise(f"load {length}", length), 3 + length, True)
            for length in (1, 2, 9)
        ]
        asks += [
            (f"the first {edge + 1} tokens", self._long[: edge + 1], 1, False) for edge in self._material.edges[:4]
        ]
        with ThreadPoolExecutor(len(asks)) as pool:
            return list(pool.map(lambda ask: self._send(LOAD, *ask), asks))

    def _decoders(self) -> list[tuple[str, list[int]]]:
        """Each decodes across an edge."""
        material = self._material
        short = [(f"a prompt of {length}", material.text(f"decode {length}", length)) for length in (3, 14, 27)]
        lengths = sorted({span - 4 for span in (64, *material.spans) if 32 < span < material.longest})
        return short + [(f"the first {length} tokens", self._long[:length]) for length in lengths]

    def _forks(self) -> list[tuple[str, list[int]]]:
        """They part from the long prompt at a page's last token, and within the next page."""
        edge = max(edge for edge in self._material.edges if edge <= 64 and edge & (edge - 1) == 0)
        shares = (edge - 1, min(edge + 3, len(self._long)))
        return [
            (f"a prompt that shares {shared} tokens", self._long[:shared] + self._material.noise(f"fork {shared}", 6))
            for shared in shares
        ]

    def _prefix(self, probe: str, length: int, cold: bool = True) -> Reading:
        """Its last few positions are those that a last, partial page or chunk holds."""
        return _from(self._send(probe, f"the first {length} tokens", self._long[:length], 1, cold), length - 3)

    def _send(self, probe: str, request: str, prompt: Sequence[int], new_tokens: int, cold: bool = True) -> Reading:
        try:
            reply = self._dialect.complete(list(prompt), new_tokens, cold)
        except CannotRun as error:
            raise CannotRun(f"{error} (in the {probe} probe, on {request})") from None
        if len(reply.output) > new_tokens:
            raise CannotRun(f"the server was asked for {new_tokens} tokens, and gave {len(reply.output)}")
        tokens, vocabulary = (*prompt, *reply.output), self._material.vocabulary
        if outside := {
            token for ids in (tokens, *reply.scores.values()) for token in ids if not 0 <= token < vocabulary
        }:
            raise CannotRun(
                f"the server gave token {min(outside)} and the checkpoint has {vocabulary:,} tokens, so it serves"
                " another model or tokenizer"
            )
        return Reading(probe, request, tokens, len(prompt), self._thinned(reply.scores), reply.cached)

    def _thinned(self, scores: dict[int, Scores]) -> dict[int, Scores]:
        """The start, the end, the edges, and evenly between."""
        stride, longest = -(-2 * self._material.longest // _MOST_POSITIONS), self._material.longest
        if longest <= _MOST_POSITIONS or len(scores) <= _MOST_POSITIONS:
            return scores
        near = {edge + offset for edge in self._material.edges for offset in range(-4, 3)}
        return {
            position: each
            for position, each in scores.items()
            if position < 72 or position >= len(scores) - ROOM or position in near or position % (stride | 1) == 0
        }


def _from(reading: Reading, first: int) -> Reading:
    return replace(reading, scores={position: each for position, each in reading.scores.items() if position >= first})


def _by_phase(reading: Reading) -> tuple[Reading, Reading]:
    prompt = {position: each for position, each in reading.scores.items() if position < reading.prompt_length}
    return replace(reading, probe=PREFILL, scores=prompt), _from(replace(reading, probe=DECODE), reading.prompt_length)
