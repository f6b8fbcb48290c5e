"""Each parser gives a value or a refusal, whatever it is fed. `--trueup-profile full` tries far more."""

import copy
import json
import shlex
import tomllib
from contextlib import suppress
from dataclasses import fields
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from trueup.bundled import bundled
from trueup.case_ids import case_id, parse_case
from trueup.endpoints.client import Client
from trueup.errors import CannotRun
from trueup.goldens.manifest import read_goldens
from trueup.ops import load_operation, operation_names
from trueup.reports import junit, markdown, page
from trueup.reports.report import Report
from trueup.reproducers import read_reproducer, write_reproducer
from trueup.result_files import Run, read_runs, write_results
from trueup.results import Finding, Record, Result
from trueup.running.known_failures import read_known_failures
from trueup.running.matrix import read_matrix
from trueup.tiny import FAMILIES
from trueup.verifying.plan import Plan
from trueup_engine import EngineError
from trueup_engine.families import parse_config
from trueup_engine.layout import Layout
from trueup_reference import ModelError
from trueup_reference.config import Config
from trueup_reference.families import read_decoder
from trueup_reference.quantisation import read_format

TEXT = st.text(st.characters() | st.sampled_from("<>&\"'`|\\{}%$*#\n\r\0\x1b\ud800"), max_size=12)
SCALARS = st.sampled_from([0, -1, 1, 3, 10**12, 10**400, 1e308, 1e-320, "", "8", "pass", "fail", "cpu"]) | st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), TEXT
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2), max_leaves=4
)


@pytest.fixture
def fuzz(pytestconfig):
    def run(strategy, examples):
        examples *= 40 if pytestconfig.option.trueup_profile == "full" else 1
        effort = settings(
            max_examples=examples,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        return lambda test: effort(given(strategy)(test))()

    return run


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@st.composite
def damaged(draw, document):
    """With one or two values replaced or taken out, at any depth."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        if spots := list(places(document)):
            node, key = spots[draw(st.integers(0, len(spots) - 1))]
            node[key] = draw(VALUES)
            if not draw(st.integers(0, 4)):
                del node[key]
    return document


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def save_toml(path, document):
    path.write_text("\n".join(f"{key} = {toml(value)}" for key, value in document.items()))


def result_saying(text):
    finding = Finding(text, text, text, text, text, text, ((0.1, 50.0), (0.2, 0.3)))
    records = [
        Record(text, "fail", 50.0, 0.1, 8, text),
        Record("b", "pass", 0.2, 0.1, 9),
        Record("c", "declined", note=text),
    ]
    labels = dict.fromkeys(("reason", "suite", "group", "hardware", "dtype", "layout"), text)
    return Result(
        text, "fail", ran="device", **labels, by_layer=[0.1, 2.0], findings=[finding], notes=[text], records=records
    )


def machine_saying(text):
    words = dict.fromkeys(("cpu", "commit", "machine", "system", "profile", "started"), text)
    device = dict.fromkeys(("hardware", "name", "driver"), text)
    return words | {"seed": 0, "cores": 2, "shard": "1/2", "devices": [device], "libraries": {text: text}}


def test_case_ids(fuzz):
    def ids(op):
        names = st.sampled_from([each.name for each in fields(load_operation(op).case_type)])
        values = SCALARS.map(str) | st.text("0123456789/+", max_size=8) | st.sampled_from(["BF16", "half", "e4m3"])
        return st.lists(st.tuples(names, values).map("=".join), max_size=3).map(lambda parts: f"{op}:{','.join(parts)}")

    @fuzz(st.one_of(TEXT, *map(ids, operation_names())), 150)
    def _(text):
        try:
            case = parse_case(text)
        except CannotRun:
            return
        assert parse_case(case_id(case)) == case
        assert case.describe()


def test_layouts(fuzz):
    keys = st.sampled_from([each.name for each in fields(Layout)]) | TEXT
    setting = st.tuples(
        keys, st.sampled_from(["=", " = ", ""]), st.sampled_from(["1", "2", "4", "on"]) | SCALARS.map(str)
    )

    @fuzz(st.lists(setting.map("".join), max_size=3).map(",".join), 100)
    def _(text):
        try:
            layout = Layout.parse(text)
        except EngineError:
            return
        assert Layout.parse(str(layout)) == layout


def test_configs(fuzz):
    @fuzz(st.one_of(*(damaged(json.loads(json.dumps(dict(each.config)))) for each in FAMILIES.values())), 200)
    def _(config):
        with suppress(EngineError):
            assert parse_config(config).layers
        with suppress(ModelError):
            read_format(Config(config))
            assert read_decoder(config).shapes()


def test_matrices_and_known_failures(fuzz, tmp_path):
    @fuzz(damaged(tomllib.loads((bundled("ci") / "matrix.toml").read_text())), 60)
    def _(document):
        save_toml(tmp_path / "matrix", document)
        with suppress(CannotRun):
            matrix = read_matrix(tmp_path / "matrix")
            assert matrix.required(matrix.machines) <= set(matrix.cells)

    @fuzz(damaged({"failure": [{"item": "cpu-*", "case": "*window=8*", "reason": "why"}]}), 40)
    def _(document):
        save_toml(tmp_path / "torch.toml", document)
        with suppress(CannotRun):
            assert not any(each.covers(Result("triton"), "") for each in read_known_failures(tmp_path))


def test_results_that_are_read_can_be_reported(fuzz, tmp_path):
    file = tmp_path / "results.json"
    write_results(file, [result_saying("x")], machine_saying("x"))
    baseline = read_runs(file)

    @fuzz(damaged(json.loads(file.read_text())), 100)
    def _(document):
        file.write_text(json.dumps(document))
        try:
            runs = read_runs(file)
        except CannotRun:
            return
        report = Report(runs, baseline)
        assert ElementTree.fromstring(junit.render(report)).tag == "testsuites"
        assert report.verdict in page.render(report) and report.verdict in markdown.render(report)


def test_golden_manifests(fuzz, tmp_path):
    manifest = json.loads((bundled("golden") / "manifest.json").read_text())
    one = manifest["sets"]["rmsnorm"]

    @fuzz(damaged(manifest | {"sets": {"rmsnorm": one | {"cases": one["cases"][:1]}}}), 60)
    def _(document):
        (tmp_path / "manifest.json").write_text(json.dumps(document))
        with pytest.raises(CannotRun):  # if not for the manifest, then for the files that are absent
            read_goldens(tmp_path).read("rmsnorm")


def test_endpoint_urls(fuzz):
    """Nothing is sent. No message may repeat the password."""
    pieces = st.sampled_from(
        ["http://", "https://", "me:s3cret@", "localhost", "[::1]", "[", ":80", ":99999", "/v1", "?"]
    )

    @fuzz(st.lists(pieces | TEXT, max_size=5).map("".join), 100)
    def _(url):
        try:
            shown = Client(url, 1).url
        except CannotRun as error:
            shown = str(error)
        assert "s3cret" not in shown


class Markup(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.names = set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *(name for name, _ in attributes)}


def test_text_stays_text(fuzz, tmp_path):
    @fuzz(TEXT.map(lambda text: f"{text}<evil evil='\" evil=\"'>]]>\n# evil {text}"), 20)
    def _(text):
        report = Report([Run(machine_saying(text), [result_saying(text)], complete=False)], [Run()])
        assert "evil" not in Markup(page.render(report)).names
        assert ElementTree.fromstring(junit.render(report)).find(".//evil") is None
        assert not any(line.startswith("# evil") for line in markdown.render(report).splitlines())
        assert shlex.split(Plan(text, backend=text).command()) == ["trueup", "verify", text, "--backend", text]
        assert read_reproducer(write_reproducer(tmp_path, "kernel", {"target": text}, text))["target"] == text
