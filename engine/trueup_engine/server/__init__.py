"""An OpenAI-style HTTP server for an `Engine`. It needs the `serve` extra."""

from trueup_engine.server.app import create_app
from trueup_engine.server.running import listen, serve, serving, url_of
from trueup_engine.server.settings import Settings

__all__ = ["Settings", "create_app", "listen", "serve", "serving", "url_of"]
