"""`trueup golden check`: each target in a process of its own, which is replaced whenever it dies."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from trueup.errors import CannotRun, Unavailable
from trueup.goldens import REFERENCE, SUITE
from trueup.goldens.manifest import read_goldens, spelled
from trueup.goldens.request import JUDGE, Request
from trueup.harness.isolation import Died, Isolated
from trueup.harness.worker import LOAD_SECONDS
from trueup.results import Finding, Result, exit_status


def check_goldens(
    folder: Path,
    device: str = "cpu",
    targets: Sequence[str] = (),
    only: Sequence[str] = (),
    timeout: float = 900,  # for one set; an accelerator compiles a variant for nearly every case
    on_set: Callable[[Request], None] = lambda _: None,
) -> Iterator[Result]:
    """One result for each target; by default the reference and every backend. Refuses bad files before any runs."""
    folder, device = folder.resolve(), device.strip().lower()
    stored = read_goldens(folder)
    names = list(dict.fromkeys(spelled(name, stored.sets) for name in only))
    for name in names or stored.sets:
        stored.read(name)
    with closing(Isolated()) as process:
        try:
            process.call("trueup.hardware:prepare_process", device, timeout=LOAD_SECONDS)
            backends = process.call("trueup_engine.backends:backend_names", timeout=LOAD_SECONDS)
        except Died as death:
            raise CannotRun(f"preparing {device} {death}") from None
    for target in targets or (REFERENCE, *backends):
        # A function is one operation's kernel, and a backend has them all.
        sets = names or (["attention"] if ":" in target else list(stored.sets))
        place = "cpu" if target == REFERENCE else device
        yield _check_target([Request(name, target, place, folder=folder) for name in sets], timeout, on_set)


def _check_target(requests: list[Request], timeout: float, on_set: Callable[[Request], None]) -> Result:
    target, device, start = requests[0].target, requests[0].device, time.monotonic()
    result = Result(target, suite=SUITE, hardware=device.partition(":")[0])
    result.dtype = "fp64" if target == REFERENCE else "every dtype"
    process: Isolated | None = None
    try:
        for request in requests:
            on_set(request)
            try:
                if process is None:
                    process = Isolated()
                    process.call("trueup.hardware:prepare_process", device, timeout=LOAD_SECONDS)
                found: Result = process.call(JUDGE, request, timeout=timeout)
            except Died as death:
                summary = f"On the goldens of {request.name}, the code under test {death}."
                replay = shlex.join(request.command())
                found = Result(target, findings=[Finding(summary, death.kind, replay=replay, detail=death.detail)])
            result.records += found.records
            result.findings += found.findings
            result.ran = "emulated" if "emulated" in (result.ran, found.ran) else "device"
            if process and any(finding.kind != "value" for finding in found.findings):
                process.close()
                process = None
    except Unavailable as error:
        result.reason = str(error)
    except CannotRun as error:
        result.verdict, result.reason = "error", str(error)
    finally:
        if process:
            process.close()
    result.seconds = round(time.monotonic() - start, 2)
    result.conclude()
    return result


def check_status(results: Sequence[Result], named: bool) -> int:
    """A backend that cannot run here is normal, unless it was asked for by name."""
    return exit_status(result for result in results if named or result.verdict != "unsupported")
