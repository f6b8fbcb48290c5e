"""Users' paths, and writing what they keep."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def at_home(path: str | Path) -> Path:
    """With ~ expanded. `Path.expanduser` would raise for a name such as ~draft.json."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system's own message names no file for a full disk, and else a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """A reader, or a run that is killed, never sees half of the file. A link stays, and its target is written."""
    with writing(path):
        target = at_home(path)
        if target.exists() and not target.is_file():  # the rename would replace it
            raise OSError("it is a folder, a pipe or a device; name a file")
        target = Path(os.path.realpath(target))
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".trueup-{os.urandom(6).hex()}.partial")
        try:
            partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def require_writable(folder: Path) -> None:
    """Tries it, since permissions say nothing of a full disk or a read-only mount. The folder is not made."""
    with writing(folder):
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        with tempfile.TemporaryFile(dir=nearest) as probe:
            probe.write(bytes(4096))
