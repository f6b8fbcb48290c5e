"""How a broken promise travels from a check to a finding."""

from collections.abc import Iterator
from contextlib import contextmanager

from trueup.errors import CannotRun, Unavailable
from trueup.harness.kernel import Breach, Declined, contract_errors
from trueup.results import Finding
from trueup.words import sentence


class Violation(Exception):
    """The message says in plain words what the engine did."""

    def __init__(self, message: str, kind: str = "value", detail: str = "") -> None:
        super().__init__(message)
        self.kind, self.detail = kind, detail

    def finding(self, case: str) -> Finding:
        return Finding(sentence(str(self)), self.kind, case, detail=self.detail)


@contextmanager
def engine_errors() -> Iterator[None]:
    """What the engine raises becomes a `Violation`, or `Unavailable` if its backend declines."""
    ours: Exception | None = None
    try:
        with contract_errors():
            try:
                yield
            except (Violation, CannotRun) as error:
                ours = error
    except Declined as error:
        raise Unavailable(f"the backend declines: {error}") from None
    except Breach as breach:
        raise Violation(f"the engine {breach}", breach.kind, breach.detail) from None
    if ours:
        raise ours
