from pathlib import Path


def bundled(name: str) -> Path:
    """A data folder: inside the package in a wheel, and at the top of a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parents[1] / name
