"""A process of its own for code under test, so that a crash, a hang or a poisoned device costs one case."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing import spawn
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import Any
from unittest.mock import patch

from trueup.errors import CannotRun
from trueup.leftovers import remove_after_exit

LOG_TAIL = 3000
LOG_READ = 1 << 20  # a kernel that prints in an endless loop leaves gigabytes
_STARTING = threading.Lock()  # a start patches what all threads share


class Died(Exception):
    """The process crashed or hung, and is gone."""

    def __init__(self, kind: str, message: str, detail: str) -> None:
        super().__init__(message)
        self.kind, self.detail = kind, detail


def _serve(*arguments: Any) -> None:
    from trueup.harness.child import serve

    serve(*arguments)


def _without_main(name: str, prepare: Callable[[str], dict[str, Any]] = spawn.get_preparation_data) -> dict[str, Any]:
    """Or each new process would run the caller's script again."""
    return {key: value for key, value in prepare(name).items() if not key.startswith("init_main")}


@cache
def _fork_server() -> ForkServerContext:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trueup.harness.preloading", "trueup.harness.child"])
    if not multiprocessing.parent_process():  # whose folder it would be
        remove_after_exit(get_temp_dir())  # it holds the server's socket
    return context


class Isolated:
    """Functions are named as `module:function`, so that the calling process never imports torch."""

    def __init__(self) -> None:
        context = _fork_server()
        self._log = tempfile.TemporaryFile("a+b", 0)  # noqa: SIM115
        log = Connection(os.dup(self._log.fileno()))  # how an open file gets to another process
        self._connection, theirs = context.Pipe()
        with _STARTING, theirs, log:
            # At exit, Python ends a daemon, and would wait for any other process.
            self._process = context.Process(target=_serve, args=(theirs, log, dict(os.environ)), daemon=True)
            # Otherwise a triton.py in the working folder would stand in for the library in the fork server.
            with patch.dict(os.environ, PYTHONSAFEPATH="1"), patch.object(spawn, "get_preparation_data", _without_main):
                self._process.start()

    def call(self, function: str, *arguments: Any, timeout: float, keep: bool = False) -> Any:
        """With `keep`, the result stays in the process, and `.name` as a function then calls its method."""
        self._log.truncate(0)
        with suppress(OSError):  # a process that died since its last answer is reported below
            self._connection.send((function, arguments, keep))
        answer = self._receive(timeout)
        if isinstance(answer, CannotRun):
            raise answer
        return answer

    def _receive(self, seconds: float) -> Any:
        process = self._process
        if wait([self._connection, process.sentinel], seconds):
            with suppress(EOFError, OSError):
                if self._connection.poll():
                    return self._connection.recv()
            process.join(5)
            code = process.exitcode or 0
            ending = f"crashes with {signal.Signals(-code).name}" if code < 0 else f"exits with status {code}"
            death = Died("crash", ending, self._log_tail())
        else:
            assert process.pid
            os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.2)  # for its traceback to be written
            death = Died("hang", f"hangs: no result after {seconds:g} s", self._log_tail())
        self.close()
        raise death

    def _log_tail(self) -> str:
        """What the process last printed. A dump of its stack is cut where the harness's own frames begin."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LOG_READ))
        text = self._log.read().decode(errors="replace")
        return text.partition(f'  File "{Path(__file__).parent}')[0][-LOG_TAIL:].strip()

    def close(self) -> None:
        """Ends the process and its children."""
        if not self._connection.closed:
            assert self._process.pid
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._log.close()
