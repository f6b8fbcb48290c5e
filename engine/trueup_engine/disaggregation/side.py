"""What the two engines have in common."""

import logging
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, ClassVar, Literal, NoReturn

from trueup_engine import options
from trueup_engine.disaggregation.identity import difference, identity
from trueup_engine.disaggregation.link import GONE, Letter, Link
from trueup_engine.disaggregation.parts import Mover, parts_of
from trueup_engine.engine import Engine
from trueup_engine.errors import BadOption, Unsupported
from trueup_engine.parallel.crews import under_torchrun

IDLE_SECONDS = 0.02  # for which a step with nothing else to do waits for a letter


class Side(Engine):
    moving: ClassVar[type[Mover]] = Mover

    def __init__(self, path: str | Path, *arguments: Any, handover_timeout: float, **settings: Any) -> None:
        options.require_seconds(handover_timeout=handover_timeout)
        if settings.get("split_layers"):
            raise BadOption("split_layers cannot be used with disaggregation, which takes prefill elsewhere")
        if under_torchrun():
            raise BadOption("disaggregation needs one process that schedules; it cannot run under torchrun")
        self.handover_timeout = handover_timeout
        self.letters: SimpleQueue[Letter] = SimpleQueue()
        self._matched: set[Link] = set()
        super().__init__(path, *arguments, **settings)
        try:
            if self.drafter:
                raise BadOption("disaggregation does not hand over a draft model's keys; speculate='ngram' works")
            self._identity = identity(self.folder, self.dtype, self.kv_dtype)
            self._mover = self.moving(parts_of(self.spec, self.dtype, self.kv_dtype))
        except BaseException:
            Engine.close(self)
            raise

    def update_weights(self, source: Any) -> NoReturn:
        raise Unsupported("a disaggregated engine cannot update its weights: its peers would no longer match")

    def release_memory(self, weights: Literal["keep", "offload", "discard"] = "keep") -> None:
        if weights == "discard":
            raise Unsupported(
                "a disaggregated engine cannot discard its weights, since it takes no update; offload them"
            )
        super().release_memory(weights)

    def read_letters(self, wait: float = 0.0) -> None:
        """Every step does this. It waits up to so many seconds for the first."""
        with suppress(Empty):
            self._open(self.letters.get(timeout=wait))
            for _ in range(self.letters.qsize()):
                self._open(self.letters.get_nowait())

    def _open(self, letter: Letter) -> None:
        link, header = letter.link, letter.header
        if header["kind"] == GONE:
            self._matched.discard(link)
            self._lose(link)
            return
        try:
            if link in self._matched:
                self._read(letter)
            elif not link.failure or header["kind"] == "hello":
                if problem := difference(self._identity, header["identity"]):
                    logging.getLogger(__package__).warning(problem)
                    self._mismatch(link, problem)
                else:
                    self._matched.add(link)
        except (LookupError, OverflowError, TypeError, ValueError) as error:
            self._matched.discard(link)
            link.cut(f"it sent a letter that makes no sense: {error!r:.200}")

    @abstractmethod
    def _read(self, letter: Letter) -> None:
        """From a peer that matches."""

    @abstractmethod
    def _mismatch(self, link: Link, problem: str) -> None: ...

    @abstractmethod
    def _lose(self, link: Link) -> None: ...
