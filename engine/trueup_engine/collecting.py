"""Python's cycle collector, kept out of a step."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """A step makes several objects for each token, and nearly all die with it.

    Collections within it would count them as survivors, and so set off full ones, which stall for over 0.1 s.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
