"""Runs the checks in a process of their own, so that a backend that crashes or hangs fails the verdict."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trueup.errors import CannotRun
from trueup.harness.isolation import Died, Isolated
from trueup.harness.scripts import by_file, refuse_while_importing
from trueup.leftovers import scratch_folder
from trueup.reproducers import with_reproducer
from trueup.results import Finding, Result, exit_status
from trueup.typed import as_typed, require_arguments, require_seconds
from trueup.verifying.plan import Plan, Stage

_UNTIMED = 7 * 86_400.0  # downloads and the reference take as long as the model is large


def verify(
    model: str | Path,
    *,
    timeout: float | None = None,
    failures: Path | None = Path("trueup-failures"),
    on_stage: Callable[[str], None] = lambda _: None,
    **options: Any,
) -> Result:
    """Judges a checkpoint in the engine. `options` are the fields of `Plan`; `timeout` is for one step."""
    require_seconds(timeout=timeout)
    require_arguments(Plan, given := as_typed({"model": model, **options}), "verify")
    refuse_while_importing()
    plan, start = Plan(**given), time.monotonic()
    plan = replace(plan, backend=plan.backend and by_file(plan.backend))
    result, process = plan.blank_result(), Isolated()
    stage: Stage | None = Stage("loading")
    with scratch_folder() as scratch:
        try:
            process.call("trueup.verifying.checks:prepared_progress", plan, scratch, timeout=_UNTIMED, keep=True)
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
    result.findings = with_reproducer(result.findings, folder, "model", {"plan": asdict(plan)}, plan.command())


def replay_model(plan: dict[str, Any], in_process: bool) -> int:
    from rich.console import Console

    from trueup.terminal import print_result

    require_arguments(Plan, plan := as_typed(plan), "the reproducer's plan is damaged")
    # On another machine, relative paths start where the script is run.
    stored = Plan(**{name: value for name, value in plan.items() if name != "directory" or Path(value).is_dir()})
    if in_process:
        from trueup.verifying.checks import prepared_progress

        with scratch_folder() as scratch:
            *_, (_, result) = prepared_progress(stored, scratch)
    else:
        result = verify(**asdict(stored), failures=None)
    print_result(Console(highlight=False), result)
    return exit_status([result])
