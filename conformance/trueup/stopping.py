"""How a command ends on an error, on a signal, or when nobody reads its output any more."""

import io
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from trueup.errors import CannotRun, full_disk

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 1.0  # `timeout`, tox and uv pass on a signal that the whole group has had already


@contextmanager
def as_command() -> Iterator[None]:
    """For a whole process. Each of `SIGNALS` unwinds it like Ctrl-C, and a later one ends it at once."""
    received: list[tuple[signal.Signals, float]] = []

    def stop(number: int, _: object) -> None:
        received.append((signal.Signals(number), time.monotonic()))
        if len(received) == 1:
            raise KeyboardInterrupt
        if time.monotonic() - received[0][1] > ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # `nohup` and a shell's `&` have chosen to ignore some.
    before = {each: signal.signal(each, stop) for each in SIGNALS if signal.getsignal(each) != signal.SIG_IGN}
    try:
        with _flushed():
            yield
    except BaseException as error:
        # A library may turn the interrupt into any error. `run` and `faults` have their own verdict on it.
        concluded = isinstance(error, SystemExit) and error.code in (1, 2) and not _pipe_closed(error)
        if received and not concluded:
            _end(f"trueup: stopped by {received[0][0].name}", 128 + received[0][0])
        if _pipe_closed(error):
            sys.exit(128 + signal.SIGPIPE)
        if isinstance(error, Exception):  # Python's own status for one is 1, which would read as a verdict
            _end(_explained(error), 2)
        raise
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


@contextmanager
def _flushed() -> Iterator[None]:
    """What cannot be written is dropped, or Python would try again as it exits, and change the status to 120."""
    try:
        yield
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
                raise


def _pipe_closed(error: BaseException) -> bool:
    """Typer and Rich answer that with status 1, which would read as a verdict."""
    return isinstance(error.__context__ if isinstance(error, SystemExit) else error, BrokenPipeError)


def _explained(error: Exception) -> str:
    if isinstance(error, CannotRun | OSError):
        return f"trueup: {error}"
    if isinstance(error, MemoryError):
        return f"trueup: out of memory. {error}".strip()
    return f"trueup: {full}" if (full := full_disk(error)) else "".join(traceback.format_exception(error)).strip()


def _end(message: str, status: int) -> NoReturn:
    with suppress(OSError), _flushed():  # after SIGHUP there is no terminal
        print(message, file=sys.stderr)
    sys.exit(status)
