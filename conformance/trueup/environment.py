"""What a run ran on. It holds no environment variable and no path, so a results file is safe to publish."""

import platform
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

LIBRARIES = (
    *("trueup", "torch", "triton", "numpy", "ml_dtypes", "hypothesis", "pytest"),
    *("flash_attn", "flash_attn_3", "flash-attn-4", "flashinfer-python", "torch_npu", "sglang", "vllm"),
)
TOOL_SECONDS = 10  # a wedged driver must not hang the run


def describe_environment(seed: int, profile: str, shard: str | None) -> dict[str, Any]:
    """Imports no library that it names, so no device is initialised."""
    commit = _output("git", "rev-parse", "--verify", "--quiet", "HEAD")
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": seed,
        "profile": profile,
        "shard": shard,
        "commit": commit,
        "modified": bool(commit and _output("git", "--no-optional-locks", "status", "--porcelain", "-uno")),
        "machine": platform.node(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_model(),
        "cores": psutil.cpu_count() or 1,
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "devices": _cuda_devices() + _npu_devices(),
        "libraries": {"python": platform.python_version()} | _versions(),
    }


def _output(*command: str) -> str:
    """Empty if the tool is absent or fails."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TOOL_SECONDS, check=True, errors="replace"
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()


def _first_match(pattern: str, path: str) -> str:
    with suppress(OSError):
        if found := re.search(pattern, Path(path).read_text(errors="replace"), re.MULTILINE):
            return found[1].strip()
    return ""


def _cpu_model() -> str:
    return _first_match(r"^model name\s*:(.*)", "/proc/cpuinfo") or platform.processor() or platform.machine()


def _cuda_devices() -> list[dict[str, str]]:
    lines = _output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader").splitlines()
    rows = (line.rpartition(",") for line in lines)
    return [{"hardware": "cuda", "name": name.strip(), "driver": driver.strip()} for name, _, driver in rows if name]


def cuda_memory_gib() -> float:
    """Of all GPUs together. 0 if there is none, or none that tells."""
    sizes = _output("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits").split()
    return sum(int(size) for size in sizes if size.isdecimal()) / 1024


def _npu_devices() -> list[dict[str, str]]:
    names = re.findall(r"Ascend ?\w+", _output("npu-smi", "info", "-m"))
    driver = _first_match(r"^Version=(.*)", "/usr/local/Ascend/driver/version.info")
    return [{"hardware": "npu", "name": name, "driver": driver} for name in names]


def _versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
