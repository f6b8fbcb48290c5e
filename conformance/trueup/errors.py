class CannotRun(Exception):
    """Bad input or a missing requirement. The command line prints the message and exits with status 2."""


class Unavailable(CannotRun):
    """Something optional is not on this machine. In a matrix, that leaves a cell not run and is no error."""
