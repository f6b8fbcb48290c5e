"""A kernel in an isolated process, which is replaced whenever it dies."""

from typing import Self

from trueup.contract import Case
from trueup.errors import CannotRun
from trueup.harness.isolation import Died, Isolated
from trueup.harness.subject import Loaded, Outcome, Subject, Trial

LOAD_SECONDS = 300.0


class Worker:
    def __init__(self, subject: Subject, timeout: float | None = None, process: Isolated | None = None) -> None:
        """It begins in `process`, if that is given, and then owns it."""
        self.subject = subject
        # Vendor libraries compile for minutes on a first call.
        self.timeout = timeout or (30.0 if subject.device == "cpu" else 300.0)
        self.history: list[Case] = []  # what the current process has been given
        self._process: Isolated | None = None
        self.loaded = self._start(process)

    def _start(self, process: Isolated | None = None) -> Loaded:
        self._process, self.history = process or Isolated(), []
        try:
            self._process.call("trueup.harness.judge:Judge", self.subject, timeout=LOAD_SECONDS, keep=True)
            return self._process.call(".loaded", timeout=LOAD_SECONDS)
        except Died as death:
            self.stop()
            raise CannotRun(f"importing {self.subject.target} {death}\n{death.detail}".strip()) from None
        except BaseException:
            self.stop()
            raise

    @property
    def running(self) -> bool:
        return self._process is not None

    def run(self, trial: Trial) -> Outcome:
        if self._process is None:
            self._start()
        assert self._process
        self.history.append(trial.case)
        try:
            outcome = self._process.call(".judge", trial, timeout=self.timeout * (4 if trial.explain else 1))
        except Died as death:
            self.stop()
            advice = " (--timeout allows more)" if death.kind == "hang" else ""
            return Outcome("fail", death.kind, f"the kernel {death}{advice}", death.detail)
        except BaseException:
            self.stop()
            raise
        if self.subject.device != "cpu" and outcome.kind == "exception":
            self.stop()  # a device error sticks to its process
        return outcome

    def release(self) -> Isolated | None:
        """Gives up its process, if it has one."""
        process, self._process = self._process, None
        return process

    def stop(self) -> None:
        """The next trial gets a fresh process."""
        if self._process:
            self._process.close()
            self._process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
