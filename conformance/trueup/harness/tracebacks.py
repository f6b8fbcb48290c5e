"""Stacks cut down to the code under test. Under Triton's interpreter, most frames are not its author's."""

import traceback
from collections.abc import Iterable
from pathlib import Path
from traceback import FrameSummary, StackSummary

_MACHINERY = ("/triton/runtime/", "/triton/language/", "/trueup_engine/kernels/repairs/")


def _own(frames: Iterable[FrameSummary]) -> list[FrameSummary]:
    return [each for each in frames if not any(part in Path(each.filename).as_posix() for part in _MACHINERY)]


def current_place(asking: str) -> FrameSummary:
    """The line of the kernel that is running, for a caller in the file `asking`."""
    return [each for each in _own(traceback.extract_stack()) if each.filename not in (asking, __file__)][-1]


def unwrapped(error: BaseException) -> list[BaseException]:
    """The error, and those inside it that Triton's interpreter wrapped."""
    wraps = type(error).__name__ == "InterpreterError" and error.__cause__
    return [error, *unwrapped(wraps)] if wraps else [error]


def own_traceback(error: BaseException, skip: int) -> str:
    """One stack, from below its first `skip` frames into the kernel."""
    errors = unwrapped(error)
    frames = [frame for each in errors for frame in traceback.extract_tb(each.__traceback__)]
    shown = traceback.TracebackException.from_exception(errors[-1])
    shown.stack = StackSummary.from_list(_own(frames[skip:]))
    return "".join(shown.format())
