"""The worker process. The fork server imports this once, so that each new worker starts with torch loaded."""

import os

# NumPy's BLAS threads would spin against torch's, and the reference's small blocks gain nothing from them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# On a busy machine, threads that spin while they wait make each small torch call take milliseconds.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import ctypes
import faulthandler
import fcntl
import gc
import multiprocessing
import pkgutil
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection

import torch

import trueup.cli
import trueup.harness.judge
import trueup.ops.attention.problem  # noqa: F401
from trueup.draws import normal_quantiles
from trueup.errors import CannotRun, full_disk
from trueup.hardware import prepare_process

normal_quantiles()
if torch.accelerator.current_accelerator() is None:  # this build of torch can only ever want the emulators
    prepare_process("cpu")


def serve(connection: Connection, log: Connection, environment: dict[str, str]) -> None:
    """Answers each call with its result, or with `CannotRun`."""
    os.environ.pop("PYTHONSAFEPATH", None)
    os.environ.update(environment)
    fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    _die_with_parent()
    multiprocessing.current_process().daemon = False  # the code under test may start processes
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    keep_freed_memory()
    gc.freeze()  # or each full collection would walk, and so copy, all of torch's objects
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(signal.SIGUSR1, 2, all_threads=False)  # asked for when a call hangs
    kept = None
    while True:
        name, arguments, keep = connection.recv()
        try:
            answer = (getattr(kept, name[1:]) if name.startswith(".") else pkgutil.resolve_name(name))(*arguments)
            if keep:
                kept, answer = answer, None
        except CannotRun as error:
            answer = error
        except Exception as error:
            answer = full_disk(error) or CannotRun(f"trueup itself failed:\n{traceback.format_exc()}")
        connection.send(answer)


def _die_with_parent() -> None:
    """When the parent's pipe closes, the system sends our process group SIGIO, which ends even a kernel that hangs."""
    os.setpgid(0, 0)
    parent = multiprocessing.parent_process()
    assert parent
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)
    if not parent.is_alive():  # too early for the signal
        sys.exit()


def keep_freed_memory() -> None:
    """Tells glibc to reuse large blocks. Faulting in fresh pages for each case would take half of the time."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
