"""The order in which jobs go to workers that take them one at a time."""

import zlib

from trueup.results import SINGLE_RANK
from trueup.running.jobs import Job
from trueup.running.kernel_jobs import SEARCH
from trueup.running.lab import OWN_BACKENDS

VARIED = (SEARCH, "heads")  # groups in which nearly every case compiles a kernel of its own
LONGEST = ("delta_rule", SEARCH)  # three kernels for each case


def turn(job: Job) -> tuple[int, str, float]:
    """A key for a stable sort. Jobs that share a process stay together, and the CPU's short ones fill the last gaps.

    Our CUDA jobs are scattered. Neighbours would compile the same kernels at once, and processes that only wait for
    the GPU would all take turns on it, where now some compile meanwhile. The long ones fall in the first part.
    """
    cell = job.cell
    ranks = cell.layout != SINGLE_RANK or job.suite == "layouts"
    if cell.hardware != "cuda" or cell.target not in OWN_BACKENDS:
        return 1 + (cell.hardware == "cpu"), f"{cell.hardware}-{cell.target}", not ranks
    part = 0.1 if (job.suite, job.group) == LONGEST else 0.7 if ranks or job.group in VARIED else 1
    return 0, "", part * zlib.crc32(job.blank_result().id.encode())
