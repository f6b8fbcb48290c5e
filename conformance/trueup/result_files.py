"""Results as JSON."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trueup.files import write_atomically
from trueup.results import Finding, Record, Result

FORMAT, VERSION = "trueup-results", 1


def result_to_data(result: Result) -> dict[str, Any]:
    return vars(result) | {
        "cases": result.cases,
        "findings": [asdict(finding) for finding in result.findings],
        "records": [record._asdict() for record in result.records],
    }


def result_from_data(data: dict[str, Any]) -> Result:
    stored = {name: value for name, value in data.items() if name != "cases"}
    stored["findings"] = [Finding(**finding) for finding in data["findings"]]
    stored["records"] = [Record(**record) for record in data["records"]]
    return Result(**stored)


def write_results(path: Path, results: Iterable[Result], environment: dict[str, Any] | None = None) -> None:
    document = {"format": FORMAT, "version": VERSION, "environment": environment or {}}
    write_atomically(path, json.dumps(document | {"results": [result_to_data(result) for result in results]}) + "\n")
