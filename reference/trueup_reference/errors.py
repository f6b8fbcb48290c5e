class ModelError(ValueError):
    """A checkpoint or a prompt that the reference cannot run. The message names the cause."""
