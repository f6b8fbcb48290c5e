"""What the engine raises."""


class EngineError(ValueError):
    """The message names the cause. But for `RankFailed` it is bad input, and the engine goes on working."""


class BadOption(EngineError):
    """An argument of `Engine` that is invalid or cannot work here."""


class Unsupported(BadOption):
    """No backend can run one of the model's layers."""


class BadCheckpoint(EngineError):
    """A model that is missing, damaged or not implemented."""


class BadRequest(EngineError):
    """A prompt or a sampling parameter that cannot be served."""


class RankFailed(EngineError):
    """A rank has died, stalled or parted from the others. All ranks are gone, and the engine serves no more."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail  # the rank's traceback, if there is one
        if detail:
            self.add_note(detail)


class RanksDisagree(RankFailed):
    """Two ranks have called different collectives."""
