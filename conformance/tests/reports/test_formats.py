import io
import json
import re
import shutil
import subprocess
from html import unescape
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from trueup.reports import charts, write_reports
from trueup.reports.terminal import print_summary
from trueup.result_files import Run
from trueup.results import Finding

AWKWARD = "<img src=x> [red]a|b[/] `c` **d** @e ]]> {{ 6 * 7 }} \x1b[2J\x00\ud800\n# f"


@pytest.fixture
def everything(item):
    return [
        *(item(dtype=dtype, layout="tp=4,dp=2,ep=2") for dtype in ("fp32", "fp16", "bf16", "fp8")),
        item("some/long/path/to/kernels.py:paged_attention", failing=[3], declined=[5]),
        item(suite="models", group="llama", by_layer=[0.1, 0.3, 0.2]),
        item(group="sinks", failing=[1], known="sinks are scaled"),
        item(group="chunk", known="chunks start late"),
        item("triton", hardware="cuda", ran="emulated"),
        item(hardware="npu", cases=0, reason="no npu device", required=True),
    ]


@pytest.fixture
def awkward(item):
    finding = Finding(*[AWKWARD] * 6)
    names = dict.fromkeys(("suite", "group", "hardware", "dtype", "layout"), AWKWARD)
    return [
        item(AWKWARD, failing=[1], findings=[finding], notes=[AWKWARD], by_layer=[0.1], **names),
        item(AWKWARD, failing=[1], known=AWKWARD),
        item(cases=0, reason=AWKWARD),
    ]


def summary(results):
    console = Console(file=io.StringIO(), width=80)
    print_summary(console, results)
    return console.file.getvalue()


def test_the_summary_separates_what_ran_where_in_80_columns(everything):
    text = summary(everything)
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    for line in (
        "ok 20% ok 20% ok 20% ok 20%",
        "On device: 6 of 8 items passed, 159 cases (cpu)",
        "Emulated: 1 of 1 item passed, 20 cases (cuda); not a pass on hardware",
        "Not run: 1 item 1: no npu device",
        "Declined: 1 case 1: head size 80",
        "Known failures: 1 item 1: sinks are scaled",
        "now pass (remove them from the list) chunks start late",
        "Required, but not run on the device npu-torch-bf16",
    ):
        assert line in " ".join(text.split())


def test_junit_agrees_with_the_verdict_and_passes_nothing_emulated(tmp_path, everything, item):
    write_reports([Run({}, everything, complete=False)], tmp_path, [Run({}, [item("dropped")])])
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    # Failures: the item, then its being new, and the dropped cell. Errors: the required cell and the interruption.
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["14", "3", "2", "3"]
    assert "emulation" in root.find(".//testcase[@name='cuda-triton-bf16-attention-window']/skipped").get("message")
    assert "trueup replay X" in root.find(".//failure").text


def test_one_fault_that_fails_many_groups_is_told_once(tmp_path, item):
    results = [item(group=group, failing=[1]) for group in ("window", "tree", "search")]
    write_reports([Run({}, results)], tmp_path)
    for text in (summary(results), *((tmp_path / name).read_text() for name in ("report.html", "report.md"))):
        assert " ".join(text.split()).count("a key too many") == 1
        assert all(result.group in text for result in results)


def test_users_words_stay_text(tmp_path, awkward, item):
    environment = {"cpu": AWKWARD, "commit": AWKWARD, "libraries": {AWKWARD: AWKWARD}}
    write_reports([Run(environment, awkward, complete=False)], tmp_path, [Run({}, [item(AWKWARD + "gone")])])
    page, terminal = (tmp_path / "report.html").read_text(), summary(awkward)
    comment = MarkdownIt("commonmark").enable("table").render((tmp_path / "report.md").read_text())
    junit = "".join(ElementTree.parse(tmp_path / "junit.xml").getroot().itertext())
    for text in (unescape(page), unescape(comment), junit, " ".join(terminal.split())):
        assert r"<img src=x> [red]a|b[/] `c` **d** @e ]]> {{ 6 * 7 }} \x1b[2J\x00\ud800" in text
        assert not re.search("[\x00\x1b]", text)
    assert "<img" not in page + comment
    assert "<h1>" not in comment
    assert "<strong>d" not in comment


def test_a_picture_and_a_plot_put_the_error_where_it_is(item):
    picture = charts.picture([[0.05, 0.05, 0.05], [0.05, 500.0, 500.0]])
    assert picture.paths == {0: "M0 0h3v1h-3zM0 1h1v1h-1z", 7: "M1 1h2v1h-2z"}
    (chart,) = charts.by_context([item(cases=13, used=lambda number: number / 20, failing=[12])])
    (line,) = chart.lines
    assert line.points[10] == (dict(map(reversed, chart.ticks))["1K"], charts.y_of(0.5), "bf16, up to 1K keys: 50%")
    assert [point.label for point in line.failures] == ["bf16, up to 4K keys: failed"]


def test_the_page_and_the_comment_stay_small_however_much_ran_and_failed(tmp_path, item):
    results = [item(f"kernel{index % 20}", suite=f"s{index}", cases=30, failing=[1]) for index in range(1000)]
    write_reports([Run({}, results)], tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 700_000
    assert (tmp_path / "report.md").stat().st_size < 65_536
    assert "Not shown: 800 more failures" in (tmp_path / "report.html").read_text()


# The page allows no script, so a frame around it takes the measurements.
FRAME = """<iframe src="report.html" width="360" height="700" onload="
const page = this.contentDocument, top = name => page.querySelector(name).getBoundingClientRect().top;
page.querySelectorAll('details').forEach(details => details.open = true);
document.body.textContent = JSON.stringify({
  verdict: page.querySelector('h1').lastChild.data,
  tops: ['h1', '.matrix', '.picture svg', '#context svg', '#layers svg'].map(top),
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  foreign: page.querySelectorAll('img, script, link, [href]:not([href^=\\'#\\'])').length})"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_chromium_lays_the_page_out_in_order_on_a_phone(tmp_path, everything, awkward):
    write_reports([Run({}, everything + awkward)], tmp_path)
    (tmp_path / "frame.html").write_text(FRAME)
    options = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--disable-background-networking"]
    command = ["chromium", *options, f"--user-data-dir={tmp_path}/profile", "--dump-dom", f"{tmp_path}/frame.html"]
    dump = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(re.search("<body>({.*})", dump)[1])
    assert (seen["verdict"], seen["overflow"], seen["foreign"]) == ("Does not conform", 0, 0)
    assert seen["tops"] == sorted(set(seen["tops"]))
