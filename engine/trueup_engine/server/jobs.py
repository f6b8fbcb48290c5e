"""The event loop's side of a request that the engine is working on."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from trueup_engine import Engine, SamplingParams, Update
from trueup_engine.server.replies import ApiError

Work = list[tuple[Any, SamplingParams]]  # a prompt and its parameters, for each choice
News = list[tuple[int, Update]]  # with the index of the choice
Item = tuple[int, Update] | ApiError | None  # None: the job was admitted

# An event takes about 25 us, during which the engine's thread cannot run Python. This holds that to a twentieth.
_PAUSE_PER_STREAM = 500e-6
_LONGEST_PAUSE = 0.1


class Job:
    """One HTTP request's choices. `prepare` runs on the engine's thread, since it has to tokenize."""

    def __init__(self, prepare: Callable[[Engine], Work], choices: int, streamed: bool) -> None:
        self.prepare, self.choices, self.streamed = prepare, choices, streamed
        self.arrived = time.monotonic()
        self.request_ids: list[int] = []  # this and `heard` belong to the engine's thread
        self.heard = False
        self.unfinished = choices
        self.changed = asyncio.Event()
        self._news: News = []
        self._error: ApiError | None = None
        self._has_text = False

    async def news(self) -> News:
        """Everything since the last call. A streamed job first hears that it was admitted, which may be no news."""
        await self.changed.wait()
        news, self._news = self._news, []
        if self._error and not news:
            raise self._error
        if not self._error:
            self.changed.clear()
        self.unfinished -= sum(update.completion is not None for _, update in news)
        return news

    def tell(self, item: Item) -> bool:
        """Whether it is urgent, as all is but the tokens between the first text and the end."""
        if not isinstance(item, tuple):
            self._error = item
            return True
        self._news.append(item)
        urgent = not self._has_text or item[1].completion is not None
        self._has_text = self._has_text or bool(item[1].text)
        return urgent


Letter = tuple[Job, Item]


class Courier:
    """Wakes jobs for their news. When many streams are fast, it lets a few tokens gather for each."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._behind: set[Job] = set()
        self._pausing = False

    def deliver(self, letters: list[Letter]) -> None:
        for job, item in letters:
            if job.tell(item):
                job.changed.set()
                self._behind.discard(job)
            else:
                self._behind.add(job)
        if not self._pausing:
            self._wake()

    def _wake(self) -> None:
        self._pausing = bool(self._behind)
        if self._pausing:
            self.loop.call_later(min(len(self._behind) * _PAUSE_PER_STREAM, _LONGEST_PAUSE), self._wake)
        while self._behind:
            self._behind.pop().changed.set()
