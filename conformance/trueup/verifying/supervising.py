"""Runs the checks in a process of their own, so that a backend that crashes or hangs fails the verdict."""

import hashlib
import pprint
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from trueup.errors import CannotRun
from trueup.files import write_atomically
from trueup.harness.isolation import Died, Isolated
from trueup.results import Finding, Result, exit_status
from trueup.verifying.plan import Plan, Stage

_UNTIMED = 7 * 86_400.0  # downloads and the reference take as long as the model is large
_SCRIPT = """\
# Exits with 1 while the fault is there, and with 0 once it is fixed. To debug, add --in-process.
#
{summary}
from trueup.verifying.supervising import reproduce

PLAN = {data}

if __name__ == "__main__":
    reproduce(PLAN)
"""


def verify(
    model: str | Path,
    *,
    timeout: float | None = None,
    failures: Path | None = Path("trueup-failures"),
    on_stage: Callable[[str], None] = lambda _: None,
    **options: Any,
) -> Result:
    """Judges a checkpoint in the engine. `options` are the fields of `Plan`; `timeout` is for one step."""
    plan, start = Plan(str(model), **options), time.monotonic()
    result, process = plan.blank_result(), Isolated()
    stage: Stage | None = Stage("loading")
    with tempfile.TemporaryDirectory(prefix="trueup-") as scratch:
        try:
            process.call("trueup.verifying.checks:prepared_progress", plan, Path(scratch), timeout=_UNTIMED, keep=True)
            while stage:
                on_stage(stage.activity)
                stage, result = process.call(
                    ".__next__", timeout=(timeout or stage.patience) if stage.patience else _UNTIMED
                )
        except Died as death:
            assert stage
            if stage.patience:
                summary = (
                    f"In {stage.activity}, the engine {death}{' (--timeout allows more)' * (death.kind == 'hang')}."
                )
                result.findings.append(Finding(summary, death.kind, detail=death.detail))
            else:
                result.verdict, result.reason = (
                    "error",
                    f"{stage.activity}: the process {death}\n{death.detail}".strip(),
                )
        except CannotRun as error:
            result.verdict, result.reason = "error", str(error)
        finally:
            process.close()
    result.seconds = round(time.monotonic() - start, 2)
    result.conclude()
    if failures:
        add_reproducer(result, plan, failures)
    return result


def add_reproducer(result: Result, plan: Plan, folder: Path) -> None:
    """One script serves all of a result's findings."""
    if not result.findings:
        return
    path = (folder / f"model_{hashlib.sha256(repr(plan).encode()).hexdigest()[:10]}.py").resolve()
    printable = "".join(character if character.isprintable() else " " for character in result.findings[0].summary)
    comment = textwrap.fill(printable, 100, initial_indent="# ", subsequent_indent="# ")
    write_atomically(path, _SCRIPT.format(summary=comment, data=pprint.pformat(asdict(plan), sort_dicts=False)))
    result.findings = [replace(each, reproducer=str(path), replay=plan.command()) for each in result.findings]


def reproduce(data: dict[str, Any]) -> NoReturn:
    """What a reproducer script calls."""
    from rich.console import Console

    from trueup.terminal import print_result

    # On another machine, relative paths start where the script is run.
    plan = Plan(**{name: value for name, value in data.items() if name != "directory" or Path(value).is_dir()})
    if "--in-process" in sys.argv:
        from trueup.verifying.checks import prepared_progress

        with tempfile.TemporaryDirectory(prefix="trueup-") as scratch:
            *_, (_, result) = prepared_progress(plan, Path(scratch))
    else:
        result = verify(**asdict(plan), failures=None)
    print_result(Console(highlight=False), result)
    sys.exit(exit_status([result]))
