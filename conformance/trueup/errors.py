import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class CannotRun(Exception):
    """Bad input or a missing requirement. The command line prints the message and exits with status 2."""


class Unavailable(CannotRun):
    """Something optional is not on this machine. In a matrix, that leaves a cell not run and is no error."""


@contextmanager
def could_not_run() -> Iterator[None]:
    """Turns any error into exit status 2. Python's own status for one is 1, which would read as a verdict."""
    try:
        yield
    except (CannotRun, OSError) as error:
        print(f"trueup: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        sys.exit(2)
