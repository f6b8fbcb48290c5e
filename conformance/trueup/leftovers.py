"""Cleaning up that also happens when this process is killed."""

import atexit
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path


def _cleaner(*command: str) -> "subprocess.Popen[bytes]":
    """A shell, in a session of its own, that runs the command once this process has gone."""
    words = ["/bin/sh", "-c", 'read nothing; command -p "$@"', "trueup-cleaner", *command]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)


@contextmanager
def if_killed(*command: str) -> Iterator[None]:
    """Runs the command if this process dies within the block."""
    with _cleaner(*command) as cleaner:
        try:
            yield
        finally:
            cleaner.kill()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Workers are ended with SIGKILL, and a trace or a checkpoint in here may take gigabytes."""
    folder = tempfile.TemporaryDirectory(prefix="trueup-")
    with if_killed("rm", "-rf", folder.name), folder:
        yield Path(folder.name)


def remove_after_exit(folder: str) -> None:
    """Only then is no thread left that could write to it again."""
    atexit.register(_cleaner("rm", "-rf", folder).poll)  # keeps its pipe open until then


def end_with_parent(number: int = signal.SIGKILL) -> None:
    """For a library's worker, which would go on with its job. This process gets the signal once its parent has gone."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


@cache
def lasting_folder() -> str:
    """For the scratch files of libraries, until this process ends."""
    folder = tempfile.mkdtemp(prefix="trueup-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    remove_after_exit(folder)
    return folder
