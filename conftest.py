import os

import pytest

# Also loads the plugin where trueup is not installed. Its entry point has the same name, so it never loads twice.
pytest_plugins = ["trueup.plugin"]


@pytest.fixture(autouse=True)
def interpreter_left_alone():
    """Triton's interpreter cannot be switched off again, so a test that turns it on would change later ones."""
    before = os.environ.get("TRITON_INTERPRET")
    yield
    assert os.environ.get("TRITON_INTERPRET") == before, "switch the interpreter on in a child process"
