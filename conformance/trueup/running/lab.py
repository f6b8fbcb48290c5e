"""What a suite's test function works with: a device for its job, an isolated process, and a place for the result."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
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


class Lab:
    """One for each pytest process. Consecutive jobs share the isolated process while they can."""

    def __init__(self, settings: Settings, required: frozenset[Cell], known: tuple[KnownFailure, ...]) -> None:
        self.settings, self._required, self._known = settings, required, known
        self._device_counts = {"cpu": 1}
        self.explained: defaultdict[Subject, dict[Failure, Finding]] = defaultdict(dict)
        self._worker: Worker | None = None
        self._process: tuple[str, Isolated] | None = None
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
            # Asking a driver starts threads that a fork would lose, so a process of its own asks.
            asker = Isolated()
            try:
                count = asker.call("trueup.hardware:device_count", hardware, timeout=LOAD_SECONDS)
            except Died as death:
                raise CannotRun(f"looking for a {hardware} device {death}") from None
            finally:
                asker.close()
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
            self.close()
            self._worker = Worker(subject)
        return self._worker

    def isolated(self, result: Result, device: str, function: str, *arguments: Any, timeout: float = 900) -> Any:
        """Calls `module:function` in a process prepared for the device. If that dies, it fails the result: None.

        `.method` calls that of the process's `LayoutChecks`, which keeps ranks from one job to the next.
        """
        try:
            if self._process is None or self._process[0] != device:
                self.close()
                self._process = device, Isolated()
                self._process[1].call("trueup.hardware:prepare_process", device, timeout=LOAD_SECONDS)
            if function.startswith(".") and not self._keeps_ranks:
                self._process[1].call("trueup.layouts.checking:LayoutChecks", timeout=LOAD_SECONDS, keep=True)
                self._keeps_ranks = True
            return self._process[1].call(function, *arguments, timeout=timeout)
        except Died as death:
            self.close()
            result.findings.append(Finding(f"The code under test {death}.", death.kind, detail=death.detail))
            return None
        except CannotRun:
            self.close()  # a device error sticks to its process
            raise

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
        if self._process:
            self._process[1].close()
        self._worker = self._process = None
        self._keeps_ranks = False


def _failure_text(result: Result) -> str:
    lines = [result.reason, "(emulated)" * (result.ran == "emulated")]
    for finding in result.findings:
        lines += [finding.summary, finding.detail, finding.replay and f"replay: {finding.replay}"]
        lines += [finding.reproducer and f"script: {finding.reproducer}"]
    failed = [f"failed: {record.case}" for record in result.records if record.verdict == "fail"]
    return "\n".join(filter(None, lines + failed[:5]))
