"""What the engine raises for bad input."""


class EngineError(ValueError):
    """Bad input. The message names the cause, and an engine that raised it goes on working."""


class BadOption(EngineError):
    """An argument of `Engine` that is invalid or cannot work here."""


class Unsupported(BadOption):
    """No backend can run one of the model's layers."""


class BadCheckpoint(EngineError):
    """A model that is missing, damaged or not implemented."""


class BadRequest(EngineError):
    """A prompt or a sampling parameter that cannot be served."""
