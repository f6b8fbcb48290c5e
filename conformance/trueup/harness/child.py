"""The worker process. The fork server imports this once, so that each new worker starts with torch loaded."""

import os

# NumPy's BLAS threads would spin against torch's, and the reference's small blocks gain nothing from them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On a busy machine, threads that spin while they wait make each small torch call take milliseconds.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import ctypes
import faulthandler
import fcntl
import multiprocessing
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from trueup.draws import normal_quantiles
from trueup.errors import CannotRun
from trueup.harness.judge import judge
from trueup.harness.kernel import Kernel
from trueup.harness.subject import Subject

normal_quantiles()


def serve(subject: Subject, connection: Connection, log: str, environment: dict[str, str]) -> None:
    """Answers with `Loaded` or `CannotRun`, and then each `Trial` with an `Outcome`."""
    os.environ.update(environment)
    _die_with_parent()
    keep_freed_memory()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)  # asked for when the kernel hangs
    try:
        kernel = Kernel(subject)
    except CannotRun as error:
        return connection.send(error)
    except Exception as error:
        traceback.print_exc()
        return connection.send(CannotRun(f"cannot load {subject.target}: {type(error).__name__}: {error}"))
    connection.send(kernel.loaded())
    while True:
        connection.send(judge(kernel, connection.recv()))


def _die_with_parent() -> None:
    """When the parent's pipe closes, the system sends our process group SIGIO, which ends even a kernel that hangs."""
    os.setpgid(0, 0)
    parent = multiprocessing.parent_process()
    assert parent
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)


def keep_freed_memory() -> None:
    """Tells glibc to reuse large blocks. Faulting in fresh pages for each case would take half of the time."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
