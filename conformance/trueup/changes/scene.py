"""Serves requests while the engine changes, and notes which model each of their logits must have come from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from trueup.draws import Draws
from trueup.verifying.images import draw_image, engine_prompt
from trueup.verifying.workload import Transcript
from trueup.violations import Violation
from trueup_engine import Completion, Engine

_SCORED = 3  # of a prompt's last positions; the rest may come from the cache
_MOST_STEPS = 200


class Version(NamedTuple):
    weights: Path
    adapter: Path | None = None


@dataclass
class _Asked:
    name: str
    length: int
    outputs: int
    versions: list[tuple[int, Version, str]]  # each from a position on, with words for it
    streamed: int = 0


@dataclass
class Scene:
    engine: Engine
    weights: Path  # in force
    seed: int
    adapters: dict[str, Path] = field(default_factory=dict)
    transcripts: list[tuple[Version, Transcript]] = field(default_factory=list)
    _asked: dict[int, _Asked] = field(default_factory=dict)

    def __post_init__(self) -> None:
        spec = self.engine.spec
        self._images = (draw_image(spec, 2, 2, Draws(self.seed, "image")),) if spec.vision else ()

    def load(self, name: str, folder: Path) -> None:
        self.engine.load_adapter(name, folder)
        self.adapters[name] = folder

    def ask(self, name: str, length: int, adapter: str | None = None, outputs: int = 4) -> None:
        """Prompts of one length are equal, and go to one lane. For a vision model, each starts with an image."""
        engine = self.engine
        tokens = Draws(self.seed, f"prompt {length}").integers(engine.spec.vocab_size, length).tolist()
        if vision := engine.spec.vision:
            tokens = [vision.image_token] * 4 + [token ^ (token == vision.image_token) for token in tokens[4:]]
        request = engine.submit(
            engine_prompt(tokens, self._images),
            lane=length // 4 % len(engine.lanes),
            adapter=adapter,
            max_tokens=outputs,
            ignore_eos=True,
            logits_from=length - _SCORED,
        )
        version = Version(self.weights, self.adapters[adapter] if adapter else None)
        self._asked[request] = _Asked(name, length, outputs, [(length - _SCORED, version, "")])

    def run(self, tokens: int | None = None) -> list[Completion]:
        """Until every request has ended, or has so many tokens."""
        ended: list[Completion] = []
        for _ in range(_MOST_STEPS):
            if all(tokens and each.streamed >= tokens for each in self._asked.values()):
                return ended
            for update in self.engine.step():
                self._asked[update.request_id].streamed += 1
                if update.completion:
                    self._note(self._asked.pop(update.request_id), update.completion)
                    ended.append(update.completion)
        raise Violation(f"the requests have not ended after {_MOST_STEPS} steps", "hang")

    @contextmanager
    def changing(self, weights: Path, words: str) -> Iterator[None]:
        """Around calls after which `weights` are in force, also for the requests that are decoding."""
        yield
        self.weights = weights
        for lane in self.engine.lanes:
            for key, request in lane.requests.items():
                versions = self._asked[key].versions
                versions.append((len(request.tokens) - 1, versions[-1][1]._replace(weights=weights), f", {words}"))

    def _note(self, asked: _Asked, completion: Completion) -> None:
        tokens, logits = completion.prompt_token_ids + completion.token_ids, completion.logits
        if logits is None or (len(completion.token_ids), len(logits)) != (asked.outputs, asked.outputs + _SCORED - 1):
            found = f"{len(completion.token_ids)} of {asked.outputs} tokens and the reason {completion.finish_reason!r}"
            raise Violation(f"{asked.name} ends with {found}, or lacks logits")
        first, bounds = asked.length - _SCORED, [start for start, _, _ in asked.versions] + [len(tokens) - 1]
        for (start, stop), (_, version, words) in zip(pairwise(bounds), asked.versions, strict=True):
            if start < stop:
                facts = logits[start - first : stop - first].numpy(), asked.length, completion.cached_tokens
                self.transcripts.append(
                    (version, Transcript(asked.name + words, tokens[:stop], *facts, images=self._images))
                )
