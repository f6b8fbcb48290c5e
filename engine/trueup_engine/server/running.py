"""The app on a socket, under uvicorn."""

import math
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from trueup_engine import BadOption, Engine, EngineError
from trueup_engine.server.app import build_app, create_app
from trueup_engine.server.driver import Driver
from trueup_engine.server.settings import Settings

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, or a request could meet a closing connection
_LAST_WORDS_SECONDS = 5  # after the drain, for clients to read that their request failed


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise BadOption(f"cannot listen on {host} port {port}: {error}") from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(engine: Engine, listener: socket.socket, settings: Settings) -> None:
    """Serve from the main thread until SIGINT or SIGTERM, then drain. A second signal cuts the drain short.

    The engine stays on the thread that loaded it: on another, torch would start a second team of CPU threads.
    """
    driver = Driver(engine, settings.max_queue)
    server = _server(build_app(driver, settings), settings)

    def speak_http() -> None:
        try:
            server.run([listener])
        finally:
            driver.stop()

    def shut_down(number: int, _: object) -> None:
        if server.should_exit:
            signal.signal(number, signal.SIG_DFL)
        driver.drain(0 if server.should_exit else settings.drain_seconds)
        server.should_exit = True

    before = {number: signal.signal(number, shut_down) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        threading.Thread(target=speak_http, name="http", daemon=True).start()
        driver.run()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if driver.failure or not server.should_exit:
        raise EngineError(f"the server failed: {driver.failure or 'its HTTP thread ended'}")
    engine.check_integrity()


@contextmanager
def serving(engine: Engine, settings: Settings | None = None) -> Iterator[str]:
    """Serve in the background on a free loopback port, and yield the URL. The engine is left open."""
    settings = settings or Settings()
    server = _server(create_app(engine, settings), settings)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


def _server(app: FastAPI, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(settings.drain_seconds) + _LAST_WORDS_SECONDS,
    )
    return uvicorn.Server(config)
