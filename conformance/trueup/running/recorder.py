"""The pytest hooks that turn the matrix into items, and their results into files, a summary and an exit status."""

import re
import signal
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from trueup.bundled import bundled
from trueup.errors import CannotRun
from trueup.leftovers import end_with_parent
from trueup.result_files import Journal, result_from_data
from trueup.results import SINGLE_RANK, Result, run_status
from trueup.running.jobs import Job, Settings
from trueup.running.known_failures import read_known_failures
from trueup.running.lab import RESULT, Lab
from trueup.running.markers import marker_names
from trueup.running.matrix import read_matrix
from trueup.running.order import turn


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        option = config.option
        self.out = config.invocation_params.dir / option.trueup_out if option.trueup_out else None
        failures = self.out / "reproducers" if self.out else config.invocation_params.dir / "trueup-failures"
        self.settings = Settings(option.trueup_profile, option.trueup_seed, failures)
        matrix_file = Path(option.trueup_matrix or bundled("ci") / "matrix.toml")
        self.matrix = read_matrix(matrix_file)
        self.required = self.matrix.required(option.trueup_require)
        self.shard = _parse_shard(option.trueup_shard)
        self.lab = Lab(self.settings, self.required, read_known_failures(matrix_file.parent / "known-failures"))
        self.results: list[Result] = []
        self.journal: Journal | None = None
        self.in_charge = not hasattr(config, "workerinput") and not option.collectonly
        self.stopped_early = False
        if hasattr(config, "workerinput"):
            end_with_parent(signal.SIGINT)  # as xdist itself would, five seconds later

    def begin(self) -> None:
        from trueup.environment import describe_environment

        if self.out and self.in_charge:
            shard = f"{self.shard[0]}/{self.shard[1]}" if self.shard else None
            self.journal = Journal(self.out, describe_environment(self.settings.seed, self.settings.profile, shard))
        kinds = sorted({cell.hardware for cell in self.required}) if self.in_charge else []
        if absent := [hardware for hardware in kinds if not self.lab.device_count(hardware)]:
            reason = (
                f"{' and '.join(absent)} is required, but this machine has no such device; emulation does not count"
            )
            self._add_missing_cells(reason)
            self._write(complete=True)
            raise CannotRun(reason)

    def parametrize(self, metafunc: pytest.Metafunc, source: Any) -> None:
        """`source(cells, settings)` gives a test's jobs. It runs at collection, so it should not import torch."""

        def parameters() -> Iterator[Any]:
            for job in source(self.matrix.cells, self.settings):
                yield pytest.param(job, id=job.blank_result().id, marks=list(map(self._marker, marker_names(job))))

        metafunc.parametrize("trueup_job", list(parameters()))

    def _marker(self, name: str) -> pytest.MarkDecorator:
        if not any(line.partition(":")[0] == name for line in self.config.getini("markers")):
            self.config.addinivalue_line("markers", f"{name}: trueup's jobs for this target or suite")
        return getattr(pytest.mark, name)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self.shard:
            index, count = self.shard
            jobs = [item for item in items if _job_of(item)]
            others = {item for position, item in enumerate(jobs) if position % count != index - 1}
            self.config.hook.pytest_deselected(items=list(others))
            items[:] = [item for item in items if item not in others]
        if self.config.getoption("maxschedchunk", None) == 1:  # a larger chunk would give one worker all the long jobs
            turns = {item: turn(job) for item in items if (job := _job_of(item))}
            items[:] = sorted(turns, key=turns.__getitem__) + [item for item in items if item not in turns]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and RESULT in item.stash:
            report.trueup = item.stash[RESULT]  # xdist carries a report's attributes to the controller
            item.user_properties.append(("ran", report.trueup["ran"]))  # for pytest's own --junitxml
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        emulated = report.passed and getattr(report, "trueup", {}).get("ran") == "emulated"
        return ("passed", "e", "PASSED (emulated)") if emulated else None

    def record(self, report: pytest.TestReport) -> None:
        if data := getattr(report, "trueup", None):
            self._add(result_from_data(data))
        else:  # a bug of ours or a dead xdist worker must not leave a green report
            self._add(Result(report.nodeid, "error", report.longreprtext, suite="pytest"))

    def _add(self, result: Result) -> None:
        self.results.append(result)
        if self.journal:
            self.journal.add(result)

    def finish(self, session: pytest.Session, exitstatus: int, others_passed: bool) -> int:
        """The exit status. Jobs that all skipped are no success, unless other tests passed beside them."""
        self.lab.close()
        self.stopped_early = bool(exitstatus == pytest.ExitCode.INTERRUPTED or session.shouldfail or session.shouldstop)
        if not self.in_charge:
            return exitstatus
        if not self.shard:
            self._add_missing_cells("required, but not selected")
        if self.journal:
            codes = pytest.ExitCode
            finished = exitstatus in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED)
            return self._write(complete=finished and not self.stopped_early)
        if self.results and exitstatus == 0 and (self.required or not others_passed):
            return run_status(self.results)
        return exitstatus

    def _add_missing_cells(self, reason: str) -> None:
        """Most suites have no jobs on several ranks, so selecting them does not miss a backend's layouts."""
        seen = {result.cell for result in self.results}
        backends = {(result.hardware, result.target) for result in self.results}
        for cell in self.matrix.cells:
            if cell.layout != SINGLE_RANK and (cell.hardware, cell.target) in backends:
                continue
            result = Job(cell, "matrix", "").blank_result()
            if cell in self.required and result.cell not in seen:
                result.required, result.reason = True, reason
                self._add(result)

    def _write(self, *, complete: bool) -> int:
        from trueup.reports import write_reports

        return write_reports([self.journal.finish(complete)], self.out) if self.journal and self.out else 2

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        from rich.console import Console

        from trueup.reports.terminal import print_summary

        if self.results:
            console = Console(force_terminal=terminalreporter.hasmarkup, highlight=False)
            with console.capture() as summary:
                print_summary(console, self.results)
            terminalreporter.section("trueup")
            terminalreporter.write(summary.get())
        if self.stopped_early:
            terminalreporter.line("The run stopped early: the other items were not checked.", red=True)
        elif self.journal and not self.results:
            terminalreporter.line("Nothing was checked: no item matches the selection.", red=True)
            if self.config.option.markexpr:
                terminalreporter.line("Markers are in lower case, with _ for -, as in: cuda and bf16 and flash_attn")
        if self.journal and self.out:
            terminalreporter.line(f"results.json, report.html, junit.xml and report.md are in {self.out}")


def _job_of(item: pytest.Item) -> Job | None:
    return item.callspec.params.get("trueup_job") if hasattr(item, "callspec") else None


def _parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,5})\s*/\s*(\d{1,5})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise CannotRun(f"bad shard {text!r}: write i/n with i from 1 to n, as in 2/4")
    return int(match[1]), int(match[2])
