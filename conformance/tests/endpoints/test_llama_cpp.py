"""A real llama.cpp. It runs only where `llama-server` is on the PATH and `gguf` is installed."""

import runpy
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from trueup.endpoints.client import Client
from trueup.errors import CannotRun
from trueup.tiny.servable import write_servable


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_llama_cpp_passes_on_a_tiny_checkpoint(judged, tmp_path):
    pytest.importorskip("gguf")
    folder, file = write_servable("llama", tmp_path / "model"), tmp_path / "model.gguf"
    runpy.run_path(str(Path(__file__).parents[1] / "programs/write_gguf.py"))["write_gguf"](folder, file)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t 1 -ctk f32 -ctv f32 -fa off".split()
    with subprocess.Popen(["llama-server", "-m", file, *flags], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(CannotRun):
                    Client(f"http://127.0.0.1:{port}", 10)("/health")
                    break
                time.sleep(0.1)
            result = judged(folder, f"http://127.0.0.1:{port}", dtype="fp32")
        finally:
            server.kill()
    assert (result.verdict, result.cases) == ("pass", 6), result
