"""What the operator decides, and the limits that are fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from yarl import URL

from trueup_engine.errors import BadOption
from trueup_engine.parallel.crews import under_torchrun

MOST_CHOICES = 128  # for one prompt
MOST_STOPS = 16
LONGEST_STOP = 256  # characters
MOST_PARTS = 4096  # of all the messages of a chat
MOST_IMAGES = 16
MOST_PROMPT_SCORES = 2**22  # log-probabilities of prompt tokens and their alternatives, in one reply


@dataclass(frozen=True)
class Settings:
    """docs/reference/server.md says what each field means."""

    model_name: str = "model"
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 16 * 2**20
    max_queue: int = 1024
    max_logprobs: int = 20
    image_origins: Sequence[str] = ()
    max_image_bytes: int = 16 * 2**20
    image_seconds: float = 10.0
    body_seconds: float = 60.0
    drain_seconds: float = 30.0

    def __post_init__(self) -> None:
        if under_torchrun():  # here, since every way to serve makes these first
            raise BadOption(
                "the server cannot run under torchrun, as a request would reach only one process;"
                " start it alone, and its layout starts the ranks"
            )
        for name in ("max_body_bytes", "max_queue", "max_image_bytes", "image_seconds", "body_seconds"):
            if not getattr(self, name) > 0:
                raise BadOption(f"{name} must be above 0, not {getattr(self, name)}")
        for name in ("max_logprobs", "drain_seconds"):
            if not 0 <= getattr(self, name) < 2**31:
                raise BadOption(f"{name} must be finite and at least 0, not {getattr(self, name)}")
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise BadOption("the API key must be printable ASCII without spaces, and not empty")
        for origin in self.image_origins:
            url = web_url(origin)
            if url is None or url.path_qs != "/" or "*" in origin:
                raise BadOption(f"an origin of images looks like https://host or http://host:port, not {origin!r}")


def web_url(text: str) -> URL | None:
    """None unless `text` is an HTTP or HTTPS address without a user's name or password."""
    try:
        url = URL(text)
        plain = url.scheme in ("http", "https") and url.host and url.user is None and url.password is None
    except ValueError:
        return None
    return url if plain else None
