"""The pytest plugin. It loads in every pytest run of whoever installs trueup, so it waits until a suite needs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from os.path import expanduser
from typing import TYPE_CHECKING

import pytest

from trueup.errors import CannotRun

if TYPE_CHECKING:
    from trueup.running.lab import Lab
    from trueup.running.recorder import Recorder

RECORDER = "trueup-recorder"


def seed(text: str) -> int:
    """Its name stands in the message for a bad one."""
    if int(text) < 0:
        raise ValueError
    return int(text)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("trueup").addoption
    add(
        "--trueup-profile", type=str.lower, choices=("quick", "full"), default="quick", help="full runs many more cases"
    )
    add("--trueup-seed", type=seed, default=0, help="chooses the random cases")
    add("--trueup-out", type=expanduser, metavar="DIR", help="write results.json and the reports here")
    add(
        "--trueup-matrix",
        type=expanduser,
        metavar="FILE",
        help="use this matrix, and the known-failures folder beside it",
    )
    add("--trueup-require", metavar="MACHINE", action="append", default=[], help="its cells must run on the device")
    add("--trueup-shard", metavar="I/N", help="run one of N equal shares of the jobs")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "trueup_jobs(source): parametrises a test over the hardware matrix")
    for hardware in ("cpu", "cuda", "npu"):
        config.addinivalue_line("markers", f"{hardware}: for this hardware")
    for dtype in ("fp32", "fp16", "bf16", "fp8"):
        config.addinivalue_line("markers", f"{dtype}: in this dtype")


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    # Under xdist the controller collects nothing, and first hears of a suite from a worker's report.
    config.pluginmanager.register(_Sentry(config))
    if config.option.trueup_out or config.option.trueup_require or config.option.trueup_matrix:
        with _exit_on_bad_input():
            _recorder(config).begin()


class _Sentry:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.others_passed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "trueup") or (report.failed and self.config.option.trueup_out):
            with _exit_on_bad_input():  # the disk may fill up
                _recorder(self.config).record(report)
        else:
            self.others_passed |= report.passed and report.when == "call"

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self.config.pluginmanager.has_plugin(RECORDER):
            with _exit_on_bad_input():
                session.exitstatus = _recorder(self.config).finish(session, exitstatus, self.others_passed)


@contextmanager
def _exit_on_bad_input() -> Iterator[None]:
    try:
        yield
    except (CannotRun, OSError) as error:
        pytest.exit(str(error), returncode=2)


def _recorder(config: pytest.Config) -> "Recorder":
    from trueup.running.recorder import Recorder

    if not config.pluginmanager.has_plugin(RECORDER):
        with _exit_on_bad_input():
            config.pluginmanager.register(Recorder(config), RECORDER)
    recorder = config.pluginmanager.get_plugin(RECORDER)
    assert isinstance(recorder, Recorder)
    return recorder


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("trueup_jobs"):
        _recorder(metafunc.config).parametrize(metafunc, marker.kwargs["source"])


@pytest.fixture
def trueup_lab(pytestconfig: pytest.Config) -> "Lab":
    return _recorder(pytestconfig).lab
