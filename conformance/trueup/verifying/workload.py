"""The requests that every check sends, and what comes back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from trueup.draws import Draws
from trueup_engine.spec import ModelSpec
from trueup_reference import Call
from trueup_reference.parts.vision import Image

# Names and numbers recur, so a trained model looks far back and is sure of what it finds there.
SENTENCES = (
    "The ferry Marguerite leaves pier 47 at 6:35, and the ferry Oskar leaves pier 12 at 9:10.",
    "Locker 8215 holds a green kettle; locker 3906 holds two maps of Tasmania.",
    "To reach pier 47 by 6:35, take the kettle from locker 8215 and follow the canal north.",
    "def area(width, height):\n    return width * height\n",
    "Which ferry leaves pier 12? The ferry Oskar does, at 9:10, with two maps of Tasmania.",
    "Water boils at 100 degrees and freezes at 0, so the kettle is of little use in winter.",
)
LEAST_TOKENS = 24
_SPAN = 8


@dataclass(frozen=True)
class Request:
    name: str
    prompt: list[int]
    arrival: int  # the step before which it is submitted
    new_tokens: int
    scored_from: int = 0  # the first position whose logits are wanted; a prefix hit ends before it
    images: tuple[Image, ...] = ()  # in the order of their tokens


@dataclass(frozen=True)
class Transcript:
    """One request as it ran."""

    name: str
    tokens: list[int]  # all that went through the model: the prompt, and the output but for its last token
    logits: np.ndarray  # [positions, vocabulary], for the last of those tokens
    prompt_length: int
    cached: int = 0  # tokens that the prefix cache supplied
    # What the engine chose in a discrete call, in the given shape, and masked where that is unknown. None if all is.
    choices: Callable[[Call, tuple[int, ...]], np.ma.MaskedArray] | None = None
    images: tuple[Image, ...] = ()  # in the order of their tokens

    @property
    def scored_from(self) -> int:
        return len(self.tokens) - len(self.logits)

    def place(self, position: int) -> str:
        phase = "decoded" if position >= self.prompt_length else "in the prompt"
        return f"position {position} ({phase}) of {self.name}"


def identical(first: Mapping[int, Transcript], second: Mapping[int, Transcript]) -> bool:
    """Whether two runs of one workload gave the same logits, bit for bit."""
    pairs = zip(first.values(), second.values(), strict=False)
    return len(first) == len(second) and all(np.array_equal(a.logits, b.logits, equal_nan=True) for a, b in pairs)


def step_tokens(longest: int) -> int:
    """Cuts the long prompt into three chunks."""
    return longest // 3 + 7


def design(
    vocabulary: int,
    encode: Callable[[str], list[int]] | None,
    longest: int,
    page_size: int,
    draws: Draws,
    spec: ModelSpec | None = None,
) -> tuple[Request, ...]:
    """Five requests that overlap.

    The long prompt is chunked while the short one decodes. A third decodes across a page's edge. The fourth starts
    like the long one, and parts from it within a page. The last arrives when others have left their pages dirty. The
    batch of decoding requests shrinks and grows again, so graphs are replayed with padding and with new contents.

    If `spec` has recurrent layers, the fourth parts from the long one at its last page's end, where a snapshot is
    always kept. If it has chunked attention, a sixth takes a cached prefix within a chunk, and decodes into the next.
    """

    def noise(count: int) -> list[int]:
        return draws.integers(vocabulary, count).tolist()

    def prompt(count: int) -> list[int]:
        """Half is text if there is a tokenizer. In the rest, random tokens alternate with copies of earlier spans."""
        text = " ".join(SENTENCES[index] for index in draws.permutations(len(SENTENCES)))
        tokens = [token for token in encode(text) if token < vocabulary][: count // 2] if encode else []
        while len(tokens) < count:
            tokens += noise(_SPAN // 2)
            start = int(draws.integers(len(tokens), 1)[0])
            tokens += tokens[start : start + _SPAN]
        return tokens[:count]

    long = prompt(longest)
    mixers = [layer.mixer for layer in spec.layers if layer.mixer] if spec else []
    shared, arrival = max(1, min(32, longest // 2) // page_size) * page_size, 4
    if any(mixer.recurrent_state for mixer in mixers):  # its chunks end with pages, so the long prompt takes more steps
        shared, arrival = (longest - 1) // page_size * page_size, 6
    requests = [
        Request("the short request", prompt(5), arrival=0, new_tokens=7),
        Request("the long request", long, arrival=0, new_tokens=9, scored_from=max(0, longest - 160)),
        Request("the request at a page's edge", prompt(max(page_size, 16) - 1), arrival=1, new_tokens=6),
        Request("the request with a cached prefix", long[: shared + 3] + noise(6), arrival, 6, scored_from=shared),
        Request("the late request", noise(1), arrival=9, new_tokens=3),
    ]
    chunks = [state.retention.chunk for mixer in mixers if (state := mixer.state) and state.retention.chunk]
    if chunks and (end := longest // chunks[0] * chunks[0] - 3) > 0:
        requests.append(Request("the request at a chunk's edge", long[: end - 1] + noise(1), 5, 6, scored_from=end - 1))
    return tuple(requests)
