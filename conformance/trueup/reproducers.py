"""A stored failure: a Python script whose data `trueup replay` can also read without running it."""

import ast
import pprint
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trueup.case_ids import parse_case
from trueup.errors import CannotRun
from trueup.files import write_atomically
from trueup.harness.subject import Subject
from trueup.precision import parse_precision

VERSION = 1
_SCRIPT = """\
# Exits with 1 while the fault is there, and with 0 once it is fixed.
# To debug the kernel, add --in-process. trueup.arguments(FAILURE["case"]) gives its inputs.
#
{summary}
import trueup

FAILURE = {data}

if __name__ == "__main__":
    trueup.reproduce(FAILURE)
"""


@dataclass(frozen=True)
class Reproducer:
    subject: Subject
    case: str
    history: tuple[str, ...] = ()

    def write(self, path: Path, summary: str) -> None:
        data = {
            "version": VERSION,
            "target": self.subject.target,
            "directory": self.subject.directory,
            "device": self.subject.device,
            "precision": sorted(self.subject.precision),
            "history": list(self.history),
            "case": self.case,
        }
        printable = "".join(character if character.isprintable() else " " for character in summary)
        comment = textwrap.fill(printable, 100, initial_indent="# ", subsequent_indent="# ")
        write_atomically(path, _SCRIPT.format(summary=comment, data=pprint.pformat(data, width=200, sort_dicts=False)))

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        if data["version"] > VERSION:
            raise CannotRun(f"this reproducer has format {data['version']}, and needs a newer trueup")
        # On another machine, the target is looked for where the script is run.
        directory = data["directory"] if Path(data["directory"]).is_dir() else str(Path.cwd())
        op = parse_case(data["case"]).op
        subject = Subject(data["target"], op, data["device"], parse_precision(data["precision"]), directory)
        return cls(subject, data["case"], tuple(data["history"]))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            (data,) = (
                ast.literal_eval(statement.value)
                for statement in ast.parse(path.read_bytes()).body
                if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "FAILURE"
            )
            return cls.from_data(data)
        except (SyntaxError, ValueError, KeyError, TypeError):
            raise CannotRun(f"{path} is not a trueup reproducer: it has no complete FAILURE = {{...}}") from None
