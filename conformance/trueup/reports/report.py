"""The verdict on some runs, and its grounds. Every format renders this one object."""

from collections.abc import Sequence

from trueup.reports.comparison import Section, compare
from trueup.reports.matrix import Matrix, alike, grouped
from trueup.result_files import Run
from trueup.result_schema import parse_shard
from trueup.results import Result, run_status
from trueup.words import counted, some

VERDICTS = ("Conforms", "Does not conform", "No verdict")  # by exit status


class Report:
    def __init__(
        self,
        runs: Sequence[Run],
        baseline: Sequence[Run] | None = None,
        *,
        all_shards: bool = True,
        strict: bool = False,  # grown errors and slowdowns are regressions too
    ) -> None:
        self.runs, self.baseline = runs, baseline
        results = [result for run in runs for result in run.results]
        self.matrix = Matrix(results)
        self.changes: list[Section] = compare(baseline, runs, strict) if baseline is not None else []
        self.gaps = _interruptions(runs) + (_missing_shards(runs) if all_shards else [])  # why results may be missing
        if not any(map(_checked, runs)):
            self.gaps.append("nothing was checked")
        else:
            self.gaps += _idle(runs)
        if baseline is not None:
            self.gaps += _baseline_gaps(baseline)
        self.notes = _notes(runs, baseline or ())
        own = run_status(results)
        regressed = any(section.gates and section.changes for section in self.changes)
        self.status = 1 if own == 1 or regressed else 2 if self.gaps else own
        self.verdict = VERDICTS[self.status]
        if self.status == 1 and own != 1:
            self.verdict = "Regressed"
        elif self.status == 0 and not self.matrix.device.cases:
            self.verdict = "Conforms in emulation only"

    @property
    def grounds(self) -> str:
        """One sentence."""
        failed, errors = len(self.matrix.by_state["fail"]), len(self.matrix.by_state["error"])
        unmet, known = len(self.matrix.unmet), len(self.matrix.by_state["known"])
        changes = [counted(len(section.changes), section.noun) for section in self.changes if section.changes]
        device, emulated = self.matrix.device, self.matrix.emulated
        checked = [f"{counted(device.cases, 'case')} on {', '.join(device.hardware)}"] if device.cases else []
        checked += [f"{counted(emulated.cases, 'case')} emulated"] if emulated.cases else []
        compared = self.baseline is not None and (changes or not self.gaps)
        parts = (
            failed and f"{counted(failed, 'item')} failed",
            errors and f"{counted(errors, 'item')} could not run",
            unmet and f"{counted(unmet, 'required cell')} did not run on the device",
            *self.gaps[:3],
            not self.status and " and ".join(checked),
            known and counted(known, "known failure"),
            compared and f"against the baseline, {', '.join(changes) or 'no change'}",
        )
        return "; ".join(part for part in parts if isinstance(part, str)) + "."

    @property
    def failures(self) -> list[list[Result]]:
        """Those that decide the verdict come first."""
        return alike(result for name in ("fail", "error", "known") for result in self.matrix.by_state[name])


def run_name(run: Run) -> str:
    environment = run.environment
    devices = some(sorted({device["name"] for device in environment.get("devices", ())}))
    name = devices or environment.get("cpu") or "an unrecorded machine"
    return name + (f", shard {shard}" if (shard := environment.get("shard")) else "")


def _interruptions(runs: Sequence[Run]) -> list[str]:
    return [
        f"the run on {run_name(run)} stopped early, after {counted(len(run.results), 'item')}"
        for run in runs
        if not run.complete
    ]


def _checked(run: Run) -> bool:
    return any(result.cases for result in run.results)


def _idle(runs: Sequence[Run]) -> list[str]:
    """Such a run exits with 2 by itself, which only another run of its cells makes good. A shard may be empty."""
    checked = {result.cell for run in runs for result in run.results if result.cases}
    return [
        f"the run{_of(run)} on {run_name(run)} checked nothing"
        for run in runs
        if run.complete and not run.environment.get("shard") and checked.isdisjoint(each.cell for each in run.results)
    ]


def _of(run: Run) -> str:
    return f" of {some(targets)}" if (targets := sorted({result.target for result in run.results})) else ""


def _baseline_gaps(baseline: Sequence[Run]) -> list[str]:
    """What a baseline lacks cannot be seen to be lost, so "no change" would claim too much."""
    if not any(map(_checked, baseline)):
        return ["the baseline checked nothing, so nothing could be compared"]
    gaps = _interruptions(baseline) + _missing_shards(baseline) + _idle(baseline)
    return [f"the baseline is not whole: {gap}" for gap in gaps]


def _missing_shards(runs: Sequence[Run]) -> list[str]:
    """Shards belong together if they divide the same profile alike, on machines with the same kinds of device."""

    def family(run: Run) -> tuple[int, str, str]:
        kinds = sorted({device["hardware"] for device in run.environment.get("devices", ())})
        return parse_shard(run.environment["shard"])[1], run.environment.get("profile", ""), "+".join(kinds) or "cpu"

    gaps = []
    for (count, _, kinds), shards in grouped((run for run in runs if run.environment.get("shard")), family).items():
        present = {parse_shard(run.environment["shard"])[0] for run in shards}
        if absent := [f"{index}/{count}" for index in range(1, count + 1) if index not in present]:
            gaps.append(f"the {kinds} run lacks shard {some(absent)}")
    return gaps


def _notes(runs: Sequence[Run], baseline: Sequence[Run]) -> list[str]:
    def values(of: Sequence[Run], key: str) -> list[str]:
        return sorted({run.environment[key] for run in of if run.environment.get(key)})

    notes = []
    if len(commits := values(runs, "commit")) > 1:
        notes.append(f"these runs tested different commits: {some([commit[:10] for commit in commits])}")
    before, now = values(baseline, "profile"), values(runs, "profile")
    if before and now and before != now:
        notes.append(f"the baseline ran profile {some(before)}, and these runs {some(now)}")
    return notes
