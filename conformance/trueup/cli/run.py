from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trueup.cli._options import Seed

MOST_WORKERS = 16
GIB_PER_WORKER = 3  # of the host's memory, and of the GPUs'


class Profile(StrEnum):
    quick = "quick"
    full = "full"


def _default_workers(cores: int) -> int:
    import psutil

    from trueup.environment import cuda_memory_gib

    gib = min(filter(None, (psutil.virtual_memory().total / 2**30, cuda_memory_gib())))
    return max(1, min(MOST_WORKERS, cores, int(gib / GIB_PER_WORKER)))


def command(
    markers: Annotated[
        str, typer.Option("-m", metavar="EXPR", help='Select by hardware, dtype, backend or suite: "cuda and fp8".')
    ] = "",
    keywords: Annotated[str, typer.Option("-k", metavar="EXPR", help="Select by part of an id: window.")] = "",
    profile: Annotated[Profile, typer.Option(case_sensitive=False, help="full runs many more cases.")] = Profile.quick,
    require: Annotated[
        list[str] | None, typer.Option(metavar="HW", help="Exit with 2 unless this machine's cells run on the device.")
    ] = None,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the results.")] = Path("trueup-results"),
    seed: Seed = 0,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run one of N equal shares.")] = None,
    matrix: Annotated[Path | None, typer.Option(dir_okay=False, help="Your own matrix file.")] = None,
    workers: Annotated[
        int | None,
        typer.Option("-n", "--workers", min=1, max=256, help="Processes. [default: one per core, if memory allows]"),
    ] = None,
) -> None:
    """Run every backend, dtype and layout that this machine can, and write the reports."""
    import os

    import pytest

    from trueup import suites
    from trueup.running.markers import require_markers

    require_markers(markers, matrix)
    folder = Path(suites.__file__).parent
    workers = workers or _default_workers(len(os.sched_getaffinity(0)))
    if workers > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // workers)))
    # The user's own pytest settings and plugins have no say here.
    os.environ.pop("PYTEST_ADDOPTS", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = [str(folder), "-c", os.devnull, f"--rootdir={folder}", "--noconftest", "--import-mode=importlib"]
    arguments += ["-p", "trueup.plugin", "-p", "xdist.plugin", "-p", "no:cacheprovider", "-q", "--no-header", "-rN"]
    arguments += ["--assert=plain", "--dist=load", "--maxschedchunk=1", f"-n{workers if workers > 1 else 0}"]
    arguments += ["-m", markers, "-k", keywords, f"--trueup-profile={profile}", f"--trueup-seed={seed}"]
    arguments += [f"--trueup-out={out}", *(f"--trueup-require={name}" for name in require or ())]
    arguments += [f"--trueup-{name}={value}" for name, value in (("shard", shard), ("matrix", matrix)) if value]
    raise typer.Exit(min(2, pytest.main(arguments)))
