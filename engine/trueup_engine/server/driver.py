"""The one thread that calls the engine, and the way between it and the event loop.

The loop sends commands through a queue. The thread answers with one batch of news per step, so that the loop is woken
once however many requests there are.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from trueup_engine import BadRequest, Engine, EngineError, SamplingParams, Update
from trueup_engine.server.metrics import Metrics
from trueup_engine.server.replies import ApiError

_log = logging.getLogger(__package__)
Work = list[tuple[Any, SamplingParams]]  # a prompt and its parameters, for each choice
News = list[tuple[int, Update]]  # with the index of the choice


class Job:
    """One HTTP request's choices. `prepare` runs on the engine's thread, since it has to tokenize."""

    def __init__(self, prepare: Callable[[Engine], Work], choices: int, streamed: bool) -> None:
        self.prepare, self.choices, self.streamed = prepare, choices, streamed
        self.arrived = time.monotonic()
        self.request_ids: list[int] = []  # this and `heard` belong to the engine's thread
        self.heard = False
        self.unfinished = choices
        self._news: News = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    async def news(self) -> News:
        """Everything since the last call. A streamed job first hears that it was admitted, which may be no news."""
        await self._changed.wait()
        news, self._news = self._news, []
        if self._error and not news:
            raise self._error
        if not self._error:
            self._changed.clear()
        self.unfinished -= sum(update.completion is not None for _, update in news)
        return news

    def tell(self, item: tuple[int, Update] | ApiError | None) -> None:
        if isinstance(item, ApiError):
            self._error = item
        elif item:
            self._news.append(item)
        self._changed.set()


_Letter = tuple[Job, tuple[int, Update] | ApiError | None]


def _deliver(letters: list[_Letter]) -> None:
    for job, item in letters:
        job.tell(item)


class Driver:
    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine = engine
        self.metrics = Metrics()
        self.stats = engine.stats()  # as of the last step, for other threads
        self.failure: str | None = None  # why the engine can never step again
        self._max_queue = max_queue
        self._deadline = math.inf
        self._stopped = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._owners: dict[int, tuple[Job, int]] = {}
        self._letters: list[_Letter] = []

    @property
    def unavailable(self) -> ApiError | None:
        if self.failure:
            return ApiError(503, f"the engine has failed: {self.failure}", "engine_failed")
        return ApiError(503, "the server is shutting down", "shutting_down") if self._deadline < math.inf else None

    def require_room(self, choices: int) -> None:
        if error := self.unavailable:
            raise error
        if self.stats.waiting + choices > self._max_queue:
            raise ApiError(429, f"the queue is full: its limit is {self._max_queue} choices", "queue_full")

    def submit(self, job: Job) -> None:
        self._loop = asyncio.get_running_loop()
        self._commands.put(partial(self._admit, job))

    def cancel(self, job: Job) -> None:
        self._commands.put(partial(self._abort, job))

    def drain(self, seconds: float) -> None:
        """Admit nothing more, and fail whatever is still open after `seconds`. Safe in a signal handler."""
        self._deadline = time.monotonic() + seconds

    def stop(self) -> None:
        self.drain(0)
        self._commands.put(partial(setattr, self, "_stopped", True))

    def run(self) -> None:
        """Serve on this thread until `stop`."""
        while not self._stopped:
            try:
                self._turn()
            except Exception as error:
                self._recover(error)
            self._post()

    def _turn(self) -> None:
        # Only the commands that are here now, so that a flood of them cannot hold up the steps.
        for _ in range(self._commands.qsize() or not self._owners):
            self._commands.get()()
        if self._owners and time.monotonic() >= self._deadline:
            self._fail_all(ApiError(503, "the server shut down before this request ended", "shutting_down"))
        if self._owners:
            self._post()
            self._step()

    def _step(self) -> None:
        started = time.monotonic()
        updates = self.engine.step()
        self.stats, now = self.engine.stats(), time.monotonic()
        self.metrics.step_seconds.inc(now - started)
        for update in updates:
            if update.request_id not in self._owners:
                continue
            job, index = self._owners[update.request_id]
            if not job.heard:
                job.heard = True
                self.metrics.first_token_seconds.observe(now - job.arrived)
            if update.completion:
                del self._owners[update.request_id]
                self.metrics.ended(update.completion, now - job.arrived)
            if update.completion or job.streamed:
                self._letters.append((job, (index, update)))

    def _admit(self, job: Job) -> None:
        """All of a job's choices, or none."""
        try:
            self.require_room(job.choices)
            for index, (prompt, params) in enumerate(job.prepare(self.engine)):
                job.request_ids.append(self.engine.submit(prompt, params))
                self._owners[job.request_ids[-1]] = job, index
        except Exception as error:
            self._letters.append((job, _refusal(error)))
            self._abort(job)
        else:
            self.stats = self.engine.stats()
            if job.streamed:
                self._letters.append((job, None))

    def _abort(self, job: Job) -> None:
        if request_ids := [each for each in job.request_ids if self._owners.pop(each, None)]:
            for request_id in request_ids:
                if completion := self.engine.abort(request_id):
                    self.metrics.ended(completion, time.monotonic() - job.arrived)
            self.stats = self.engine.stats()

    def _fail_all(self, error: ApiError) -> None:
        jobs = dict.fromkeys(job for job, _ in self._owners.values())
        self._letters += [(job, error) for job in jobs]
        for job in jobs:
            self._abort(job)

    def _recover(self, error: Exception) -> None:
        """Which request broke a step is unknown, so all fail. The engine goes on only if its pages still add up."""
        _log.error("the engine raised an error", exc_info=error)
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, EngineError):
            self.failure = cause
        try:
            self._fail_all(self.unavailable or ApiError(500, f"a step of the engine failed: {cause}", "step_failed"))
            self.engine.check_integrity()
        except Exception:
            self.failure = cause
            self._owners.clear()

    def _post(self) -> None:
        letters, self._letters = self._letters, []
        if letters and self._loop:
            with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
                self._loop.call_soon_threadsafe(_deliver, letters)


def _refusal(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, BadRequest):
        return ApiError(400, str(error), "invalid_value")
    _log.error("a request could not be admitted", exc_info=error)
    return ApiError(500, f"the request could not be admitted: {type(error).__name__}: {error}")
