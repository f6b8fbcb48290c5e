import errno
import os


class CannotRun(Exception):
    """Bad input or a missing requirement. The command line prints the message and exits with status 2."""


class Unavailable(CannotRun):
    """Something optional is not on this machine. In a matrix, that leaves a cell not run and is no error."""


def full_disk(error: BaseException) -> CannotRun | None:
    """By the words, since safetensors, compilers and ranks each wrap the system's error in a type of their own."""
    if any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
        return CannotRun(f"a disk is full (scratch files go to $TMPDIR, or else /tmp): {error}")
    return None
