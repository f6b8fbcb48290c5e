"""A script that both defines a kernel and has it judged. A worker imports it again, to get at the kernel."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trueup.errors import CannotRun

_IMPORTING = "TRUEUP_IMPORTING"


def by_file(target: str) -> str:
    """With the script's path for `__main__`, which is another module in a worker."""
    if target.startswith("__main__:") and (script := getattr(sys.modules["__main__"], "__file__", None)):
        return script + target.removeprefix("__main__")
    return target


@contextmanager
def importing(source: str) -> Iterator[None]:
    """Not `patch.dict`, which would undo the module's own settings."""
    os.environ[_IMPORTING] = source
    try:
        yield
    finally:
        os.environ.pop(_IMPORTING, None)


def refuse_while_importing() -> None:
    """Or each worker would start another, until memory ran out."""
    if source := os.environ.get(_IMPORTING):
        raise CannotRun(
            f"{source} calls trueup while it is imported for its kernel; "
            'put that call under `if __name__ == "__main__":`'
        )
