"""The one thread that calls the engine, and the way between it and the event loop.

The loop sends commands through a queue. The thread answers with one batch of news per step, so that the loop is woken
once however many requests there are.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from trueup_engine import BadRequest, Engine, EngineError
from trueup_engine.server.jobs import Courier, Job, Letter
from trueup_engine.server.metrics import Metrics
from trueup_engine.server.replies import ApiError

_log = logging.getLogger(__package__)


class Driver:
    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine = engine
        self.metrics = Metrics()
        self.stats = engine.stats()  # as of the last step, for other threads
        self.failure: str | None = None  # why the engine can never step again
        self._max_queue = max_queue
        self._deadline = math.inf
        self._stopped = False
        self._courier: Courier | None = None
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._owners: dict[int, tuple[Job, int]] = {}
        self._letters: list[Letter] = []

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
        self._courier = self._courier or Courier()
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
            self._letters.append((job, refusal(error)))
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
        if letters and self._courier:
            with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
                self._courier.loop.call_soon_threadsafe(self._courier.deliver, letters)


def refusal(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, BadRequest):
        return ApiError(400, str(error), "invalid_value")
    _log.error("a request could not be admitted", exc_info=error)
    return ApiError(500, f"the request could not be admitted: {type(error).__name__}: {error}")
