import json
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from trueup.cli import build_app
from trueup.detection import measuring
from trueup.detection.catching import catch
from trueup.detection.scores import OURS, RULES, Alarms, Catch, Fault, Measurement
from trueup.detection.tables import report
from trueup.errors import CannotRun
from trueup.harness.isolation import Isolated

ATTENTION = "trueup.faults.attention:"


def peers_on(target, case):
    """What the rules say of one case, as they are asked when they count false alarms."""
    with closing(Isolated()) as process:
        return process.call("trueup.detection.peers:alarms", {ATTENTION + target: [f"attention:{case}"]}, timeout=300)


def test_the_command_reports_who_caught_what(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(measuring, "SHARD", 8)
    arguments = ["--match", "the window holds one key more", "--honest-cases", "20", "--json", tmp_path / "f.json"]
    run = CliRunner().invoke(build_app(), ["faults", *map(str, arguments), "--markdown"])
    assert run.exit_code == 0, run.output
    assert "| Window off by one | 1 | 1 | 1 | 1 | 1 | 1 |" in run.output and "| attention | 0 of 20 |" in run.output
    (caught,) = json.loads((tmp_path / "f.json").read_text())["catches"]
    assert (caught["suite"], caught["group"], sorted(caught["rules"])) == ("attention", "window", sorted(RULES))
    assert all("census" not in case for case in caught["rules"].values())


def test_an_engine_fault_is_caught_and_has_no_peers():
    measurement = measuring.measure(["engine"], "rope-base", honest_cases=5)
    (caught,) = measurement.catches
    assert (caught.verdict, caught.suite, caught.rules, measurement.alarms) == ("caught", "models", {}, {})


def test_a_kernel_that_only_raises_is_not_caught(tmp_path):
    (tmp_path / "k.py").write_text("def norm(x, weight, eps):\n    raise KeyError('typo')\n")
    caught = catch(Fault("typo", "rmsnorm", "Wrong formula", "", f"{tmp_path}/k.py:norm"))
    assert caught.verdict == "wrong reason" and Measurement([], [caught]).status == 1


@pytest.mark.parametrize(
    ("target", "case", "judged", "objecting"),
    [
        ("SplitKV", "requests=9/70,group=2", 1, ()),
        ("WindowTooLong", "requests=9/70,window=4", 1, RULES),
        ("Fp16ThroughBf16", "dtype=fp16,requests=9/70", 1, ("flash-attention",)),
        ("KeyLostAt65536", "requests=1/70000,scores=equal,values=census", 1, ()),
        ("DeclaredNarrowScores", "requests=9/70", 0, ()),
    ],
)
def test_the_rules_on_gaussian_inputs(target, case, judged, objecting):
    assert peers_on(target, case) == (judged, Counter(objecting))


def test_a_miss_or_our_own_false_alarm_exits_1():
    caught = Catch(Fault("F", "attention", "Overlap split", "", ""), "caught")
    theirs = {"attention": Alarms(Counter({OURS: 9, "vLLM": 4}), Counter(vLLM=1))}
    ours = {"attention": Alarms(Counter({OURS: 9}), Counter({OURS: 1}), examples=["k:f::attention:"])}
    assert Measurement([], [caught], theirs).status == 0
    for bad, words in (
        (Measurement([], [caught], ours), "FALSE ALARM: trueup replay k:f::attention:"),
        (Measurement(["Ranks disagree"], [replace(caught, verdict="missed")]), "yet: Ranks disagree.\n\nMISSED: F"),
    ):
        assert bad.status == 1 and words in report(bad, markdown=False)


@pytest.mark.parametrize(("ops", "match"), [(["nonesuch"], ""), ([], "nonesuch")])
def test_selecting_nothing_is_refused(ops, match):
    with pytest.raises(CannotRun, match="nonesuch"):
        measuring.measure(ops, match)
