"""Runs the examples of README.md and docs/, and checks their links.

A page is one session: its blocks run in order in an empty folder, and its Python blocks share their names.

- A block that starts with a file's name, as in `# mine.py`, is saved under that name.
- A `text` block is the output of the block before it. Line breaks are free, and `...` stands for anything.
- Each line of an `sh` block is one command, which must exit with 0 unless its comment says "exits with N".
- "needs ..." or "takes minutes" in a comment says why CI cannot run a command. It is then only parsed.
- "slow" in a comment leaves a command to `--trueup-profile full`. In the quick profile it is only parsed.
- A comment that is a block's first line speaks for the whole block. Python that is not run is compiled.
"""

import argparse
import contextlib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import pytest
import typer
from markdown_it import MarkdownIt
from mdit_py_plugins.anchors import anchors_plugin
from typer.testing import CliRunner

from trueup.bundled import bundled
from trueup.cli import build_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MARKDOWN = MarkdownIt("commonmark").enable("table").use(anchors_plugin, max_level=6)
SHELL_OPERATORS = {"&&", "||", "|", ">", ";", "&"}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def tokens(page):
    for token in MARKDOWN.parse(page.read_text(encoding="utf-8")):
        yield token
        yield from token.children or ()


def shell(line):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {"PATH": path}
    done = subprocess.run(["bash", "-c", line], env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.returncode, done.stdout


def run_command(line):
    words = shlex.split(line, comments=True)
    # Commands in this process share one fork server, which spares each the import of torch. `run` is a pytest itself.
    if words[0] == "trueup" and words[1] not in ("run", "bench") and SHELL_OPERATORS.isdisjoint(words):
        done = CliRunner().invoke(build_app(), words[1:], catch_exceptions=False)
        return done.exit_code, done.output
    return shell(line)


def parse_benchmark(name, arguments):
    def parse_and_stop(parser):
        assert not parser.parse_known_args(arguments)[1], f"trueup bench {name} does not take {arguments}"
        raise StopIteration

    script = bundled("engine/benchmarks") / f"{name.replace('-', '_')}.py"
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
        pytest.raises(StopIteration),
    ):
        runpy.run_path(str(script), run_name="__main__")


def subcommand(words):
    """The command that the words after `trueup` name, and its arguments."""
    command = typer.main.get_command(build_app())
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        assert words[0] in command.commands, f"there is no subcommand {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def parse_command(line):
    assert shell(f"bash -n -c {shlex.quote(line)}") == (0, ""), line
    program, *words = shlex.split(re.sub(r"^(\w+=\S+ )+", "", line), comments=True)
    if program == "pytest":
        status, output = shell(shlex.join(["pytest", "--markers", *words]))
        assert status == 0, output
    elif program == "trueup" and words[0] == "bench":
        parse_benchmark(words[1], words[2:])
    elif program == "trueup":
        command, arguments = subcommand(words)
        command.make_context("trueup", arguments)


def shows(shown, output):
    parts = ("".join(part.split()) for part in shown.split("..."))
    return re.fullmatch(".*".join(map(re.escape, parts)), "".join(output.split()))


class Session:
    def __init__(self, full):
        self.excuse = re.compile(r"\bneeds \w|\btakes minutes" + ("" if full else r"|\bslow\b"), re.IGNORECASE)
        self.names = {"__name__": "__main__"}
        self.output = ""  # of the last block, or None if it was not run

    def follow(self, language, source):
        heading = source.partition("\n")[0] if source.startswith("#") else ""
        if language == "text":
            assert self.output is None or shows(source, self.output), f"the real output is:\n{self.output}"
            self.output = ""
        elif name := re.fullmatch(r"# ([\w/-]+\.(py|toml))", heading):
            Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(name[1]).write_text(source, encoding="utf-8")
            if language == "python":
                compile(source, name[1], "exec")
        elif language == "python":
            self.output = self.python(source, heading)
        elif language == "sh":
            lines = [line for line in source.replace("\\\n", " ").splitlines() if line and not line.startswith("#")]
            outputs = [self.command(line, heading + line.partition(" #")[2]) for line in lines]
            self.output = None if None in outputs else "".join(outputs)
        else:
            assert language in ("json", "toml"), "a block must say its language, so that it cannot escape this test"

    def python(self, source, comment):
        code = compile(source, "example", "exec")
        if self.excuse.search(comment):
            return None
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, self.names)
        return printed.getvalue()

    def command(self, line, comment):
        if self.excuse.search(comment):
            return parse_command(line)
        expected = re.search(r"exits with (\d)", comment)
        status, output = run_command(line)
        assert status == (int(expected[1]) if expected else 0), f"{line}\n{output}"
        return output


@every_page
def test_examples(page, tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "golden").symlink_to(ROOT / "golden")
    session = Session(full=pytestconfig.option.trueup_profile == "full")
    for block in tokens(page):
        if block.type in ("fence", "code_block"):
            print(f"{page}:{block.map[0] + 1}")
            session.follow(block.info, block.content)


@pytest.mark.parametrize(
    "blocks",
    [
        [("sh", "false")],
        [("sh", "true  # exits with 1")],
        [("sh", "echo one two"), ("text", "one ... three")],
        [("python", "print(1)"), ("text", "2")],
        [("python", "# Needs a GPU.\nprint(")],
        [("sh", "trueup check torch --devise cuda  # needs a GPU")],
        [("sh", "# Needs a GPU.\ntrueup bench sparse --nonesuch")],
        [("sh", "pytest --trueup-profile slowest  # takes minutes")],
        [("console", "$ trueup run")],
    ],
)
def test_a_wrong_example_is_caught(blocks):
    *right, wrong = blocks
    session = Session(full=False)
    for block in right:
        session.follow(*block)
    with pytest.raises(Exception, match=r"false|true|real output|never closed|--devise|--nonesuch|slowest|language"):
        session.follow(*wrong)


@every_page
def test_commands_in_running_text_have_real_options(page):
    for token in tokens(page):
        if token.type == "code_inline" and token.content.startswith("trueup ") and " bench" not in token.content:
            command, arguments = subcommand(token.content.split()[1:])
            known = {"--help", *(name for option in command.params for name in option.opts + option.secondary_opts)}
            assert {word for word in arguments if word.startswith("--")} <= known, token.content


def assert_leads_somewhere(link, base):
    parts = urlsplit(link)
    target = base.parent / parts.path if parts.path else base
    assert target.exists(), f"{base}: {link}"
    if parts.fragment:
        anchors = {token.attrs["id"] for token in tokens(target) if token.type == "heading_open"}
        assert parts.fragment in anchors, f"{base}: {link}"


def links(page):
    found = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    return [link for link in found if link and not urlsplit(link).scheme]


def test_links_lead_somewhere_and_every_page_has_one():
    linked = set()
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in links(page):
            assert_leads_somewhere(link, page)
            linked.add((page.parent / urlsplit(link).path).resolve())
    assert {page.resolve() for page in PAGES[1:]} <= linked


def test_pages_that_the_source_names_exist():
    folders = (ROOT / name for name in ("reference", "engine", "conformance", "ci", ".github"))
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".toml", ".yml")]
    for file in [*files, ROOT / "pyproject.toml"]:
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(encoding="utf-8")):
            assert (ROOT / urlsplit(link).path).exists(), f"{file}: {link}"
            assert_leads_somewhere(link, ROOT / "README.md")
