"""Results as JSON. docs/reference/reports.md gives the format."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trueup.errors import CannotRun
from trueup.files import write_atomically, writing
from trueup.result_schema import Header, Malformed, parse_shard, read_field, reader
from trueup.results import Result

FORMAT, VERSION = "trueup-results", 1
RESULTS, HTML, JUNIT, MARKDOWN = "results.json", "report.html", "junit.xml", "report.md"
LARGEST_FILE = 1 << 30  # about five million cases
INFINITE_SHARE = 1e9  # JSON has neither infinity nor NaN
_CLOSING = b"]}\n"
_UNFINISHED = json.dumps({"format": FORMAT, "version": VERSION, "complete": False}).removesuffix("}").encode()


@dataclass
class Run:
    environment: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    complete: bool = True  # false if it was killed or interrupted


def result_to_data(result: Result) -> dict[str, Any]:
    return vars(result) | {
        "cases": result.cases,
        "by_layer": list(map(_finite, result.by_layer)),
        "findings": [
            vars(finding) | {"picture": [list(map(_finite, row)) for row in finding.picture]}
            for finding in result.findings
        ],
        "records": [
            record._asdict() | {"used": None if record.used is None else _finite(record.used)}
            for record in result.records
        ],
    }


def result_from_data(data: dict[str, Any]) -> Result:
    return reader(Result)(data)


def write_results(
    path: Path, results: Iterable[Result], environment: dict[str, Any] | None = None, complete: bool = True
) -> None:
    write_atomically(path, _document({"complete": complete, "environment": environment or {}}, _lines(results)))


def write_merged(path: Path, runs: Sequence[Run]) -> None:
    """Every run stays whole, so that the file can be a baseline or be merged again."""
    headers = [{"complete": run.complete, "environment": run.environment} for run in runs]
    lines = (line for index, run in enumerate(runs) for line in _lines(run.results, run=index))
    header = {"complete": all(run.complete for run in runs), "environment": {}, "runs": headers}
    _remove_reports(path)
    write_atomically(path, _document(header, lines))


def _remove_reports(results: Path) -> None:
    """Of earlier results. Were this run interrupted, they would stand beside the new ones."""
    for name in (HTML, JUNIT, MARKDOWN):
        results.with_name(name).unlink(missing_ok=True)


class Journal:
    """Keeps a folder's results.json up to date while the run goes on, marked as incomplete until `finish`."""

    def __init__(self, folder: Path | str, environment: dict[str, Any]) -> None:
        self._path, self._run = Path(folder) / RESULTS, Run(environment, complete=False)
        write_results(self._path, [], environment, complete=False)
        _remove_reports(self._path)

    def add(self, result: Result) -> None:
        (line,) = _lines([result])
        separator = b"," if self._run.results else b""
        self._run.results.append(result)
        with writing(self._path), self._path.open("r+b") as file:
            file.seek(-len(_CLOSING), os.SEEK_END)
            file.write(separator + line + _CLOSING)

    def finish(self, complete: bool) -> Run:
        self._run.complete = complete
        write_results(self._path, self._run.results, self._run.environment, complete)
        return self._run


def results_file(folder_or_file: Path | str) -> Path:
    path = Path(folder_or_file)
    return path / RESULTS if path.is_dir() else path


def read_run(folder_or_file: Path | str) -> Run:
    first, *others = read_runs(folder_or_file)
    if others:
        raise CannotRun(f"{results_file(folder_or_file)} holds {len(others) + 1} merged runs, where one is needed")
    return first


def read_runs(folder_or_file: Path | str) -> list[Run]:
    """The one run of `trueup run` or `trueup check --json`, or all those that `trueup report` merged."""
    path = results_file(folder_or_file)
    document = _load(path)
    try:
        return _runs(document)
    except Malformed as error:
        raise CannotRun(f"{path} is corrupt: {error}") from None


def holds_merged_runs(path: Path) -> bool:
    try:
        return "runs" in _load(path)
    except CannotRun:
        return False


def _finite(share: float) -> float:
    return float(share) if share < INFINITE_SHARE else INFINITE_SHARE


def _lines(results: Iterable[Result], **extra: int) -> Iterable[bytes]:
    return (json.dumps(result_to_data(result) | extra).encode() + b"\n" for result in results)


def _document(header: dict[str, Any], lines: Iterable[bytes]) -> bytes:
    """One result a line, so that the journal can append, and a reader can drop a line that was cut short."""
    opening = json.dumps({"format": FORMAT, "version": VERSION} | header).removesuffix("}") + ', "results": [\n'
    return opening.encode() + b",".join(lines) + _CLOSING


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        if not content.startswith(_UNFINISHED):
            raise
        return json.loads(content.rstrip().rpartition(b"\n")[0] + _CLOSING)  # killed in the middle of `Journal.add`


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise CannotRun(f"{path} does not exist; give a folder from --out, or a file from --json")
    if path.stat().st_size > LARGEST_FILE:
        raise CannotRun(f"{path} is larger than {LARGEST_FILE >> 30} GiB, the limit for a results file")
    content = path.read_bytes()
    try:
        document = _parsed(content)
    except (ValueError, RecursionError) as error:
        raise CannotRun(f"{path} is corrupt, or not a trueup results file: it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise CannotRun(f'{path} is not a trueup results file: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise CannotRun(f"{path} is corrupt: its format version is not a whole number from 1 up")
    if version > VERSION:
        raise CannotRun(f"{path} has format version {version}, newer than this trueup's {VERSION}; upgrade trueup")
    return document


def _runs(document: dict[str, Any]) -> list[Run]:
    merged = "runs" in document
    headers = read_field(document, "runs", list[Header]) if merged else [reader(Header)(document)]
    runs = [Run(header["environment"], complete=header.get("complete", True)) for header in headers]
    if not runs:
        raise Malformed("is empty", "runs")
    for run in runs:
        if shard := run.environment.get("shard"):
            parse_shard(shard)
    for index, result in enumerate(read_field(document, "results", list[Result])):
        owner = document["results"][index].get("run") if merged else 0
        if type(owner) is not int or not 0 <= owner < len(runs):
            raise Malformed("names none of the runs", f"results[{index}].run")
        failed = result.findings or any(record.verdict == "fail" for record in result.records)
        if failed and result.verdict in ("pass", "unsupported"):
            raise Malformed(f"is {result.verdict!r}, but the result holds a failure", f"results[{index}].verdict")
        if not all(0 <= record.size < 2**63 for record in result.records):
            raise Malformed("holds a size that is out of range", f"results[{index}].records")
        runs[owner].results.append(result)
    return runs
