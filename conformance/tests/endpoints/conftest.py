"""Servers on loopback: ours, and stand-ins that answer in other servers' formats from our engine."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import trueup
from trueup.tiny import write_tiny
from trueup_engine import Engine


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("TRUEUP_API_KEY", raising=False)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_tiny("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def served():
    server = pytest.importorskip("trueup_engine.server")

    @contextmanager
    def serve(folder, dtype, make_engine=Engine, **settings):
        sizes = {"step_tokens": 32, "pool_tokens": 2048, "max_requests": 16}
        with (
            make_engine(folder, device="cpu", dtype=dtype, graphs=True, **sizes) as engine,
            server.serving(engine, server.Settings(**settings)) as url,
        ):
            yield url

    return serve


@pytest.fixture(scope="session")
def judged():
    def verify(folder, url, **options):
        return trueup.verify_endpoint(folder, url, **{"tokens": 40, "failures": None} | options)

    return verify


@pytest.fixture(scope="session")
def stand_in():
    @contextmanager
    def serve(answer):
        """`answer(request, body)` returns what to send as JSON, or None if it has replied itself."""

        class Handler(BaseHTTPRequestHandler):
            def reply(self, status, content, **headers):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
                with suppress(ConnectionError):
                    if (content := answer(self, body)) is not None:
                        self.reply(200, json.dumps(content).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        with Server(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()

    return serve
