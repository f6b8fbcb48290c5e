"""A failing workload or history as a script."""

import pprint
import sys
import tempfile
import textwrap
import zlib
from pathlib import Path
from typing import NoReturn

from trueup.errors import CannotRun
from trueup.files import write_atomically
from trueup.hardware import prepare_process
from trueup.invariance import Setup
from trueup.invariance.judging import judge
from trueup.invariance.machine import History
from trueup.invariance.properties import PROPERTIES
from trueup.invariance.rig import Rig
from trueup.invariance.violations import Violation
from trueup.invariance.workloads import Workload
from trueup.reports.words import one_line

_SCRIPT = """\
# Exits with 1 while the fault is there, and with 0 once it is fixed.
#
{summary}
from trueup.invariance import Setup
from trueup.invariance.{imports}
from trueup.invariance.reproducing import reproduce

SETUP = {setup!r}
CASE = {case}

if __name__ == "__main__":
    reproduce(SETUP, {group!r}, CASE)
"""


def write_reproducer(folder: Path, setup: Setup, group: str, case: Workload | History, summary: str) -> Path:
    path = folder / f"invariance-{group}-{zlib.crc32(repr((setup, case)).encode()):08x}.py"
    script = _SCRIPT.format(
        summary=textwrap.fill(one_line(summary, 2000), 100, initial_indent="# ", subsequent_indent="# "),
        imports="workloads import Ask, Workload" if isinstance(case, Workload) else "machine import History, Pools",
        setup=setup,
        case=pprint.pformat(case, width=200).replace("\n", "\n       "),
        group=group,
    )
    write_atomically(path, script)
    return path


def reproduce(setup: Setup, group: str, case: Workload | History) -> NoReturn:
    """What a reproducer script calls. The engine runs in this process, for a debugger to follow."""
    try:
        prepare_process(setup.device)
        with tempfile.TemporaryDirectory(prefix="trueup-") as folder:
            rig = Rig(setup, Path(folder))
            if isinstance(case, Workload):
                judge(rig, PROPERTIES[group], case)
            else:
                case.play(rig)
    except Violation as violation:
        print(f"FAIL {case.describe()}\n  {violation}\n{violation.detail}".rstrip())
        sys.exit(1)
    except CannotRun as error:
        print(f"trueup: {error}", file=sys.stderr)
        sys.exit(2)
    print(f"PASS {case.describe()}")
    sys.exit(0)
