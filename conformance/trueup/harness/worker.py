"""Keeps a kernel in a process of its own, so that a crash, a hang or a poisoned device costs one case."""

import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

from trueup.contract import Case
from trueup.errors import CannotRun
from trueup.harness.subject import Loaded, Outcome, Subject, Trial

LOAD_SECONDS = 300.0
LOG_TAIL = 3000


def default_timeout(device: str) -> float:
    """Seconds until a call counts as hung. Vendor libraries compile for minutes on a first call."""
    return 30.0 if device == "cpu" else 300.0


def _serve(*arguments: Any) -> None:
    from trueup.harness.child import serve

    serve(*arguments)


class Worker:
    def __init__(self, subject: Subject, timeout: float | None = None) -> None:
        self.subject = subject
        self.timeout = timeout or default_timeout(subject.device)
        self.history: list[Case] = []  # what the current process has been given
        self._log = tempfile.NamedTemporaryFile(prefix="trueup-")  # noqa: SIM115
        self._running: tuple[BaseProcess, Connection] | None = None
        try:
            self.loaded = self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> Loaded:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["trueup.harness.child"])
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self.subject, theirs, self._log.name, dict(os.environ)))
        process.start()
        theirs.close()
        self._running, self.history = (process, ours), []
        answer = self._receive(LOAD_SECONDS)
        if isinstance(answer, Outcome):
            answer = CannotRun(f"cannot load {self.subject.target}: {answer.message}\n{answer.detail}".strip())
        if isinstance(answer, CannotRun):
            self.stop()
            raise answer
        return answer

    @property
    def running(self) -> bool:
        return self._running is not None

    def run(self, trial: Trial) -> Outcome:
        if self._running is None:
            self._start()
        assert self._running
        self._log.truncate(0)
        self.history.append(trial.case)
        with suppress(OSError):  # a process that died since its last answer is reported below
            self._running[1].send(trial)
        outcome: Outcome = self._receive(self.timeout * (4 if trial.explain else 1))
        if self.subject.device != "cpu" and (outcome.kind == "exception" or outcome.verdict == "error"):
            self.stop()  # a device error sticks to its process
        return outcome

    def _receive(self, seconds: float) -> Any:
        assert self._running
        process, connection = self._running
        if wait([connection, process.sentinel], seconds):
            with suppress(EOFError, OSError):
                if connection.poll():
                    return connection.recv()
            process.join(5)
            code = process.exitcode or 0
            ending = f"crashes with {signal.Signals(-code).name}" if code < 0 else f"exits with status {code}"
            outcome = Outcome("fail", "crash", f"the kernel's process {ending}", self._log_tail())
        else:
            os.kill(process.pid or 0, signal.SIGUSR1)
            time.sleep(0.2)  # for its traceback to be written
            message = f"the kernel hangs: no result after {seconds:g} s (--timeout allows more)"
            outcome = Outcome("fail", "hang", message, self._log_tail())
        self.stop()
        return outcome

    def _log_tail(self) -> str:
        text = Path(self._log.name).read_text(errors="replace").partition("\nExtension modules:")[0]
        return "\n".join(line for line in text.splitlines() if "/multiprocessing/" not in line)[-LOG_TAIL:].strip()

    def stop(self) -> None:
        """Ends the process and its children. The next trial gets a fresh one."""
        if self._running:
            process, connection = self._running
            assert process.pid
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            connection.close()
            self._running = None

    def close(self) -> None:
        self.stop()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
