"""A stored failure: a Python script whose data `trueup replay` can also read without running it."""

import ast
import hashlib
import pkgutil
import pprint
import shlex
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

from trueup.errors import CannotRun
from trueup.files import at_home, write_atomically
from trueup.results import Finding
from trueup.stopping import as_command
from trueup.typed import require_arguments

VERSION = 1
# By kind. Each takes the stored data as keywords, and `in_process`, prints what happens and returns the exit status.
_REPLAYERS = MappingProxyType(
    {
        "kernel": "trueup.replaying:replay_kernel",
        "model": "trueup.verifying.supervising:replay_model",
        "endpoint": "trueup.endpoints.judging:replay_endpoint",
        "dump": "trueup.dumps.judging:replay_dump",
        "speculation": "trueup.speculating.checking:replay_trial",
        "changes": "trueup.changes.checking:replay_trial",
        "determinism": "trueup.determinism.checking:replay_trial",
        "invariance": "trueup.invariance.reproducing:replay_example",
    }
)
_SCRIPT = """\
# Exits with 1 while the fault is there, and with 0 once it is fixed.
# To follow it in a debugger, add --in-process.
#
{summary}
import trueup

FAILURE = {data}

if __name__ == "__main__":
    trueup.reproduce(FAILURE)
"""


def with_reproducer(
    findings: Sequence[Finding], folder: Path | None, kind: str, data: dict[str, Any], command: str = ""
) -> list[Finding]:
    """The findings, with one script in `folder` for them all. Without a `command`, they are replayed by the script."""
    script = problem = ""
    if findings and folder:
        try:
            script = str(write_reproducer(folder, kind, data, findings[0].summary))
        except OSError as error:  # the finding matters more than its script
            problem = f"The reproducer could not be written: {error}"
    command = command or (script and shlex.join(["trueup", "replay", script]))
    return [
        replace(each, reproducer=script, replay=command, detail="\n".join(filter(None, (each.detail, problem))))
        for each in findings
    ]


def write_reproducer(folder: Path, kind: str, data: dict[str, Any], summary: str) -> Path:
    """`data` holds only literals. The same failure always gets the same file."""
    literal = pprint.pformat({"version": VERSION, "kind": kind, **data}, width=200, sort_dicts=False)
    path = (at_home(folder) / f"{kind}_{hashlib.sha256(ascii(literal).encode()).hexdigest()[:10]}.py").resolve()
    printable = "".join(character if character.isprintable() else " " for character in summary)
    comment = textwrap.fill(printable, 100, initial_indent="# ", subsequent_indent="# ")
    write_atomically(path, _SCRIPT.format(summary=comment, data=literal.replace("\n", "\n" + " " * len("FAILURE = "))))
    return path


def read_reproducer(path: Path) -> dict[str, Any]:
    try:
        (data,) = (
            ast.literal_eval(statement.value)
            for statement in ast.parse(path.read_bytes()).body
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "FAILURE"
        )
        return dict(data)
    except SyntaxError as error:
        raise CannotRun(f"{path} is not a trueup reproducer: {error.msg} in line {error.lineno}") from None
    except (ValueError, TypeError, RecursionError, MemoryError):
        raise CannotRun(f"{path} is not a trueup reproducer: it has no FAILURE = {{...}}") from None


def replay(failure: dict[str, Any], *, in_process: bool = False) -> int:
    data = dict(failure)
    version, kind = data.pop("version", None), data.pop("kind", None)
    if version != VERSION or str(kind) not in _REPLAYERS:
        raise CannotRun(f"this trueup cannot read a reproducer of format {version!r} and kind {kind!r}; is it newer?")
    replayer = pkgutil.resolve_name(_REPLAYERS[str(kind)])
    require_arguments(replayer, data | {"in_process": in_process}, "the reproducer's FAILURE is damaged")
    return replayer(**data, in_process=in_process)


def reproduce(failure: dict[str, Any]) -> NoReturn:
    """What a reproducer script calls."""
    with as_command():
        sys.exit(replay(failure, in_process="--in-process" in sys.argv))
