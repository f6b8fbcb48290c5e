"""The order in which jobs go to workers that take them one at a time."""

import zlib

from trueup.results import SINGLE_RANK
from trueup.running.jobs import Job
from trueup.running.kernel_jobs import SEARCH

COMPILED = "triton"
VARIED = (SEARCH, "heads")  # groups in which nearly every case compiles a kernel of its own


def turn(job: Job) -> tuple[bool, bool, str, str, bool, int]:
    """A key for a stable sort. A backend's jobs share a process, so they stay together, with the long ones first.

    Most of a GPU's run goes to compiling, so that begins at once, and the CPU's short jobs fill the gaps at the end.
    Neighbours need the same kernels, which their workers would all compile at once, so those jobs are scattered.
    """
    cell, compiled = job.cell, job.cell.target == COMPILED
    long = cell.layout != SINGLE_RANK or job.suite == "layouts" or (compiled and job.group in VARIED)
    scattered = zlib.crc32(job.blank_result().id.encode()) if compiled else 0
    return not compiled, cell.hardware == "cpu", cell.hardware, cell.target, not long, scattered
