"""What a suite's test function works with: a device for its job, an isolated process, and a place for the result."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import pytest

from trueup.errors import CannotRun, Unavailable
from trueup.harness.isolation import Died, Isolated
from trueup.harness.shrinking import Failure
from trueup.harness.subject import Subject
from trueup.harness.worker import LOAD_SECONDS, Worker
from trueup.result_files import result_to_data
from trueup.results import Finding, Result
from trueup.running.jobs import Job, Settings
from trueup.running.known_failures import KnownFailure, known_reason
from trueup.running.matrix import Cell

RESULT = pytest.StashKey[dict[str, Any]]()
PREPARE = "trueup.hardware:prepare_process"
OWN_BACKENDS = ("torch", "triton")


class Lab:
    """One for each pytest process. Consecutive jobs of a backend share the isolated process."""

    def __init__(self, settings: Settings, required: frozenset[Cell], known: tuple[KnownFailure, ...]) -> None:
        self.settings, self._required, self._known = settings, required, known
        self._device_counts = {"cpu": 1}
        self.explained: defaultdict[Subject, dict[Failure, Finding]] = defaultdict(dict)
        self._absences: dict[tuple[str, str], str] = {}  # by backend and device: why it is not installed, or nothing
        self._serving = "", ""  # the target and device of the one process, which the worker holds if there is one
        self._worker: Worker | None = None
        self._process: Isolated | None = None
        self._keeps_ranks = False

    def run(self, item: pytest.Item, job: Job, work: Callable[[Result, str], None]) -> None:
        """`work` fills in the result, given the device to use. The pytest item then passes, fails or skips with it."""
        result, start = job.blank_result(), time.monotonic()
        try:
            device = self._device(job.cell)
            work(result, device)
            if result.ran == "not run":
                result.ran = "device"
            if device.partition(":")[0] != job.cell.hardware:
                result.ran = "emulated"
        except Unavailable as error:
            result.reason = str(error)
        except CannotRun as error:
            result.verdict, result.reason = "error", str(error)
        if self._process and any(finding.kind == "exception" for finding in result.findings):
            self.close()  # a device error sticks to its process
        result.seconds = round(time.monotonic() - start, 3)
        result.conclude()
        result.required, result.known = job.cell in self._required, known_reason(result, self._known)
        item.stash[RESULT] = result_to_data(result)
        if result.verdict == "unsupported":
            pytest.skip(f"not run: {result.reason}")
        if result.verdict == "fail" and result.known:
            pytest.xfail(result.known)
        if result.verdict != "pass":
            pytest.fail(_failure_text(result), pytrace=False)

    def device_count(self, hardware: str) -> int:
        if hardware not in self._device_counts:
            try:
                # Asking a driver starts threads that a fork would lose, so a process of its own asks.
                with closing(Isolated()) as asker:
                    count = asker.call("trueup.hardware:device_count", hardware, timeout=LOAD_SECONDS)
            except Died as death:
                raise CannotRun(f"looking for a {hardware} device {death}") from None
            self._device_counts[hardware] = count
        return self._device_counts[hardware]

    def _device(self, cell: Cell) -> str:
        if not (count := self.device_count(cell.hardware)):
            if not cell.emulated:
                raise Unavailable(f"no {cell.hardware} device")
            return "cpu"
        xdist_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
        return "cpu" if cell.hardware == "cpu" else f"{cell.hardware}:{xdist_worker % count}"

    def worker(self, subject: Subject) -> Worker:
        if self._worker is None or self._worker.subject != subject:
            if self._keeps_ranks or not subject.is_backend:
                self.close()
            self._worker = Worker(subject, process=self._take_process(subject.target, subject.device))
        return self._worker

    def isolated(self, result: Result, device: str, function: str, *arguments: Any, timeout: float = 900) -> Any:
        """Calls `module:function` in a process prepared for the device. If that dies, it fails the result: None.

        `.method` calls that of the process's `LayoutChecks`, which keeps ranks from one job to the next.
        """
        self._process = process = self._take_process(result.target, device)
        try:
            if process is None:
                self._process = process = Isolated()
                process.call(PREPARE, device, timeout=LOAD_SECONDS)
            if function.startswith(".") and not self._keeps_ranks:
                process.call("trueup.layouts.checking:LayoutChecks", timeout=LOAD_SECONDS, keep=True)
                self._keeps_ranks = True
            return process.call(function, *arguments, timeout=timeout)
        except Died as death:
            self.close()
            result.findings.append(Finding(f"The code under test {death}.", death.kind, detail=death.detail))
            return None
        except Unavailable:
            raise
        except CannotRun:
            self.close()  # a device error sticks to its process
            raise

    def _take_process(self, target: str, device: str) -> Isolated | None:
        """The last job's, if that had this target and device. A new one takes seconds to set up an accelerator."""
        # On a CPU, a process that has once interpreted a kernel labels all its results as emulated.
        serving = "" if target in OWN_BACKENDS and device != "cpu" else target, device
        if self._serving != serving:
            if target not in OWN_BACKENDS and ":" not in target:
                self._require_backend(target, device)
            self.close()
        process = self._worker.release() if self._worker else self._process
        self._serving, self._worker, self._process = serving, None, None
        return process

    def _require_backend(self, backend: str, device: str) -> None:
        if (key := (backend, device)) not in self._absences:
            self._absences[key] = ""
            # Each of a broken backend's jobs explains that. An accelerator is left alone, as it is slow to set up.
            with suppress(Died, CannotRun), closing(Isolated()) as asker:
                if device == "cpu":
                    asker.call(PREPARE, device, timeout=LOAD_SECONDS)
                self._absences[key] = asker.call("trueup.harness.targets:why_absent", *key, timeout=LOAD_SECONDS)
        if self._absences[key]:
            raise Unavailable(self._absences[key])

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
        if self._process:
            self._process.close()
        self._worker = self._process = None
        self._keeps_ranks = False


def _failure_text(result: Result) -> str:
    lines = [result.reason, "(emulated)" * (result.ran == "emulated")]
    for finding in result.findings:
        lines += [finding.summary, finding.detail, finding.replay and f"replay: {finding.replay}"]
        lines += [finding.reproducer and f"script: {finding.reproducer}"]
    failed = [f"failed: {record.case}" for record in result.records if record.verdict == "fail"]
    return "\n".join(filter(None, lines + failed[:5]))
