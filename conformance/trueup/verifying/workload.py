"""The requests that every check sends, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trueup.draws import Draws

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


@dataclass(frozen=True)
class Transcript:
    """One request as it ran."""

    name: str
    tokens: list[int]  # all that went through the model: the prompt, and the output but for its last token
    logits: np.ndarray  # [positions, vocabulary], for the last of those tokens
    prompt_length: int
    cached: int = 0  # tokens that the prefix cache supplied

    @property
    def scored_from(self) -> int:
        return len(self.tokens) - len(self.logits)

    def place(self, position: int) -> str:
        phase = "decoded" if position >= self.prompt_length else "in the prompt"
        return f"position {position} ({phase}) of {self.name}"


def step_tokens(longest: int) -> int:
    """Cuts the long prompt into three chunks."""
    return longest // 3 + 7


def design(
    vocabulary: int, encode: Callable[[str], list[int]] | None, longest: int, page_size: int, draws: Draws
) -> tuple[Request, ...]:
    """Five requests that overlap.

    The long prompt is chunked while the short one decodes. A third decodes across a page's edge. The fourth starts
    like the long one, and parts from it within a page. The last arrives when others have left their pages dirty. The
    batch of decoding requests shrinks and grows again, so graphs are replayed with padding and with new contents.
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
    shared = max(1, min(32, longest // 2) // page_size) * page_size
    return (
        Request("the short request", prompt(5), arrival=0, new_tokens=7),
        Request("the long request", long, arrival=0, new_tokens=9, scored_from=max(0, longest - 160)),
        Request("the request at a page's edge", prompt(max(page_size, 16) - 1), arrival=1, new_tokens=6),
        Request("the request with a cached prefix", long[: shared + 3] + noise(6), 4, new_tokens=6, scored_from=shared),
        Request("the late request", noise(1), arrival=9, new_tokens=3),
    )
