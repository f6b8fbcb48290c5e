"""The ways of serving one request, the *subject*. Each makes sure that what it is named after has happened."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from trueup.determinism import Trial
from trueup.errors import CannotRun
from trueup.invariance.workloads import PROMPT_TOKENS
from trueup.violations import Violation
from trueup_engine import Completion, Engine

PAGE = 16
# What the subject's neighbours ask for changes the route that the whole batch takes through the sampler.
_DEMANDING: tuple[dict[str, Any], ...] = ({"top_k": 5}, {"top_p": 0.5, "top_logprobs": 2}, {"presence_penalty": 0.5})


class Scene:
    """One run in one engine. `ids` are the requests whose rows hold the subject's tokens."""

    def __init__(self, trial: Trial, start: Callable[..., Engine], output: list[int] | None = None) -> None:
        """`output` is what the subject generates, once that is known."""
        self.trial, self.output, self._start = trial, output or [], start
        self._random = random.Random(trial.seed)
        self.prompt = self.tokens(trial.prompt)
        self.ids: list[int] = []
        self.first_logit = 0
        self._engine: Engine | None = None
        self._done: dict[int, Completion] = {}

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(PROMPT_TOKENS, k=count)

    def start(self, **options: Any) -> None:
        plain = {"pool_tokens": 8 * (self.trial.prompt + self.trial.output + 4 * PAGE), "graphs": False}
        self._engine = self._start(page_size=PAGE, max_requests=16, **plain | options)

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def neighbour(self, length: int, output: int, **params: Any) -> None:
        self._submit(self.tokens(length), max_tokens=output, **params)

    def subject(self, tokens: list[int] | None = None, **params: Any) -> None:
        params = {"max_tokens": self.trial.output, "logits_from": 0} | params
        self.first_logit = params["logits_from"]
        self.ids.append(self._submit(tokens or self.prompt, **params))

    def finish(self) -> Completion:
        """Serves everything, and returns the last subject's completion."""
        assert self._engine
        limit = 16 * (self.trial.prompt + self.trial.output + 4 * PAGE)
        for _ in range(limit):
            if not self._engine.busy:
                return self._done[self.ids[-1]]
            self._done |= {update.request_id: update.completion for update in self._engine.step() if update.completion}
        raise Violation(f"the engine is still busy after {limit} steps", "hang")

    def _submit(self, tokens: list[int], **params: Any) -> int:
        assert self._engine
        return self._engine.submit(list(tokens), temperature=1.5, seed=self.trial.seed, ignore_eos=True, **params)


def alone(scene: Scene) -> Completion:
    """The yardstick: the prompt in one step, and then a token a step."""
    scene.start()
    scene.subject()
    return scene.finish()


def _prefilled(scene: Scene) -> Completion:
    scene.start()
    scene.subject(scene.prompt + scene.output[:-1], max_tokens=0)
    return scene.finish()


def _batched(scene: Scene) -> Completion:
    scene.start()
    trial = scene.trial
    scene.neighbour(3, trial.output - 1)
    scene.neighbour(trial.prompt + 45, 2)
    scene.subject()
    for index, params in enumerate(_DEMANDING):
        scene.neighbour(1 + 9 * index, trial.output - 1 - index, **params)
    return scene.finish()


def _rechunked(scene: Scene) -> Completion:
    # The last chunk is a single token, and no other ends where a tile is likely to.
    scene.start(step_tokens=(scene.trial.prompt - 1) // 3)
    scene.subject()
    return scene.finish()


def _cached(scene: Scene) -> Completion:
    scene.start()
    scene.neighbour(5, 1)
    scene.subject(scene.prompt[:-3], max_tokens=0)
    scene.finish()
    scene.subject(logits_from=len(scene.prompt) - 3)
    completion = scene.finish()
    _require(completion.cached_tokens > 0, "the prefix cache supplied no token")
    return completion


def _preempted(scene: Scene) -> Completion:
    # An older request needs a new page after two more steps, when the pool is full.
    pages = -(-(scene.trial.prompt + scene.trial.output) // PAGE) + 1
    scene.start(pool_tokens=pages * PAGE, window_pool_tokens=8 * pages * PAGE, prefix_cache=False)
    scene.neighbour(PAGE - 2, 4)
    scene.subject()
    completion = scene.finish()
    _require(completion.preemptions > 0, "the request was not preempted")
    return completion


def _replayed(scene: Scene, **params: Any) -> Completion:
    # Five requests and then three, so that there is padding, and each graph is captured and then replayed.
    scene.start(graphs=True)
    scene.neighbour(7, scene.trial.output)
    scene.subject(**params)
    for output in (scene.trial.output, *[max(3, scene.trial.output // 2)] * 2):
        scene.neighbour(2, output)
    return scene.finish()


def _require(happened: bool, otherwise: str) -> None:
    if not happened:
        raise CannotRun(f"a determinism check would test nothing: {otherwise}")


@dataclass(frozen=True)
class Way:
    words: str  # after "when it is"
    serve: Callable[[Scene], Completion]
    needs_graphs: bool = False


WAYS = MappingProxyType(
    {
        "prefilled": Way("given its own output as a prompt", _prefilled),
        "batched": Way("served beside other requests", _batched),
        "rechunked": Way("prefilled in chunks", _rechunked),
        "cached": Way("served from the prefix cache", _cached),
        "preempted": Way("preempted and recomputed", _preempted),
        "graphs": Way("decoded by graphs, with padding", _replayed, needs_graphs=True),
        # A request that wants its logits keeps the sampler out of the graph.
        "graphed-sampler": Way("sampled in a graph", lambda scene: _replayed(scene, logits_from=None), True),
    }
)
