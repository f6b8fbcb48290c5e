"""Compiling needs a process in which Triton's interpreter has never been switched on."""

import os
import subprocess
import sys
from pathlib import Path


def test_a_narrow_head_compiles_for_hopper_with_sound_descriptors():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, Path(__file__).parent / "programs/compile_recurrent.py"], env=environment, check=True
    )
