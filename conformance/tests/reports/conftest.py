import sys

import pytest

from trueup.cli import main
from trueup.result_files import Journal
from trueup.results import Finding, Record, Result


@pytest.fixture
def item():
    """Builds a result whose cases pass, except for those numbered in `failing` and `declined`."""

    def build(target="torch", *, cases=20, used=0.2, each=0.01, failing=(), declined=(), ids="attention:", **fields):
        def record(number):
            name = f"{ids}{number}"
            if number in declined:
                return Record(name, "declined", note="head size 80")
            share = 50.0 if number in failing else used(number) if callable(used) else used
            seconds = each(number) if callable(each) else each
            return Record(name, "fail" if number in failing else "pass", share, seconds, 2 ** (number % 18))

        result = Result(target, **{"group": "window", "dtype": "bf16", "ran": "device"} | fields)
        result.records = list(map(record, range(cases)))
        if failing and not result.findings:
            picture = ((0.1, 50.0), (0.2, 0.3))
            result.findings = [Finding("It reads a key too many. Twice.", replay="trueup replay X", picture=picture)]
        result.conclude()
        return result

    return build


@pytest.fixture
def saved(tmp_path):
    def save(name, *results, complete=True, **environment):
        journal = Journal(tmp_path / name, environment)
        for result in results:
            journal.add(result)
        journal.finish(complete)
        return tmp_path / name

    return save


@pytest.fixture
def report_command(monkeypatch, capsys, tmp_path):
    """Runs `trueup report` in a scratch folder. Returns its exit status, and its output on one line."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["trueup", "report", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, " ".join("".join(capsys.readouterr()).split())

    return run
