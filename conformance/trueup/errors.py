class CannotRun(Exception):
    """Bad input or a missing requirement. The command line prints the message and exits with status 2."""
