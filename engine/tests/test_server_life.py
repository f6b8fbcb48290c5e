"""Limits, disconnects, failures, images and shutdown, with an engine whose steps the test hands out."""

import base64
import http.client
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from trueup.cli import build_app
from trueup.errors import CannotRun
from trueup.tiny import write_tiny
from trueup_engine import BadOption, CacheCorrupt, Engine, EngineError

server = pytest.importorskip("trueup_engine.server")

JSON = {"Content-Type": "application/json"}
LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


class Puppet:
    """An engine that can be paused or broken, runs several steps as one, and records its conversations."""

    def __init__(self, engine):
        self.engine, self.paused, self.error, self.steps_at_once = engine, False, None, 1
        self.conversations, self.steps_left = [], math.inf

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def step(self):
        if error := self.error:
            self.error = None
            raise error
        if self.paused or not self.steps_left:
            time.sleep(0.005)
            return []
        self.steps_left -= 1
        return [update for _ in range(self.steps_at_once) for update in self.engine.step()]

    def chat_prompt(self, messages):
        self.conversations.append(messages)
        return self.engine.chat_prompt([{"role": "user", "content": "seen"}])


class Site:
    def __init__(self, url, stack):
        self.address, self.stack = url.removeprefix("http://"), stack

    def start(self, body=None, path="/v1/completions", headers=JSON):
        connection = self.stack.enter_context(closing(http.client.HTTPConnection(self.address, timeout=60)))
        raw = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, raw, headers)
        return connection

    def ask(self, *arguments, **keywords):
        return outcome(self.start(*arguments, **keywords))

    def metrics(self):
        with closing(self.start(path="/metrics")) as connection:
            return connection.getresponse().read().decode()

    def wait_for(self, line):
        deadline = time.monotonic() + 60
        while line not in (text := self.metrics()).splitlines():
            assert time.monotonic() < deadline, text
            time.sleep(0.02)


def outcome(connection):
    """The status, and the last JSON of the body."""
    response = connection.getresponse()
    last = response.read().removesuffix(b"data: [DONE]\n\n").strip().split(b"\n\n")[-1]
    return response.status, json.loads(last.removeprefix(b"data: "))


def refusal(result):
    return result[0], result[1]["error"]["code"]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def puppet(tiny):
    with Engine(tiny["llama"], "cpu", page_size=4, max_requests=2) as engine:
        yield Puppet(engine)
        engine.check_integrity()
        assert not engine.busy and not any(pool.held for pool in engine.stats().pools.values())


@pytest.fixture
def site(puppet):
    with ExitStack() as stack:
        yield lambda **settings: Site(stack.enter_context(server.serving(puppet, server.Settings(**settings))), stack)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_running_and_waiting_choices(site, puppet, stream):
    site = site()
    connection = site.start(LONG | {"n": 3, "stream": stream})
    site.wait_for('trueup_sequences{state="running"} 2.0')
    puppet.paused = True
    connection.close()
    site.wait_for('trueup_choices_total{reason="abort"} 3.0')
    site.wait_for('trueup_replies_total{status="499"} 1.0')
    site.wait_for('trueup_pages{pool="full",state="held"} 0.0')


def test_a_full_queue_refuses_and_recovers(site, puppet):
    site, puppet.paused = site(max_queue=3), True
    first = site.start({"prompt": "a", "n": 2})
    site.wait_for('trueup_sequences{state="waiting"} 2.0')
    assert refusal(site.ask({"prompt": "a", "n": 2, "stream": True})) == (429, "queue_full")
    second = site.start({"prompt": "a"})
    site.wait_for('trueup_sequences{state="waiting"} 3.0')
    response = site.start({"prompt": "a"}).getresponse()
    assert (response.status, response.headers["Retry-After"]) == (429, "1")
    puppet.paused = False
    assert outcome(first)[0] == outcome(second)[0] == site.ask({"prompt": "a"})[0] == 200


def test_bad_bodies(site):
    site, body = site(max_body_bytes=3000, body_seconds=0.5), b'{"prompt": "a"}'
    assert site.ask(body.ljust(3000))[0] == site.ask(b"\xef\xbb\xbf" + body)[0] == 200
    assert refusal(site.ask(body.ljust(3001))) == (413, "too_large")
    assert refusal(site.ask(iter([body, b" " * 3000]))) == (413, "too_large")  # chunked, so of no declared length
    assert refusal(site.ask(b"", headers=JSON | {"Content-Length": str(10**12)})) == (413, "too_large")
    assert refusal(site.ask(b"{", headers=JSON | {"Content-Length": "9"})) == (408, "timeout")
    assert refusal(site.ask(body, headers={"Content-Type": "text/plain"})) == (415, "unsupported_media_type")
    for bad in (b"", b"{", b"[]", b"[" * 2000, b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"top_p": NaN}'):
        assert refusal(site.ask(bad)) == (400, "invalid_json")
    assert refusal(site.ask(body, "/v1/embeddings")) == (404, None)
    assert refusal(site.ask()) == (405, None)


def test_the_key_guards_all_but_health(site):
    site = site(api_key="secret")
    assert site.ask(path="/health") == (200, {"status": "ok"})
    for path in ("/metrics", "/v1/models", "/v1/completions", "/v1/chat/completions"):
        for key in ("", "secret", "Bearer secre", "Bearer sécret", "Basic secret"):
            assert refusal(site.ask(path=path, headers={"Authorization": key})) == (401, "invalid_api_key")
    assert site.ask(path="/v1/models", headers={"Authorization": "bearer secret"})[0] == 200


@pytest.mark.parametrize("settings", [{"api_key": ""}, {"max_queue": 0}, {"image_origins": ["example.invalid"]}])
def test_bad_settings(settings):
    with pytest.raises(BadOption):
        server.Settings(**settings)


def test_tokens_reach_the_client_while_the_engine_stalls(site, puppet):
    site, puppet.steps_left = site(), 12
    response = site.start(LONG | {"stream": True, "return_token_ids": True}).getresponse()
    received = 0
    while received < 12:
        received += len(json.loads(response.readline()[6:])["choices"][0]["token_ids"])
        response.readline()
    assert received == 12


def test_several_tokens_in_one_step(site, puppet):
    site, body = site(), {"prompt": "a", "seed": 1, "max_tokens": 23, "ignore_eos": True, "return_token_ids": True}
    [whole] = site.ask(body)[1]["choices"]
    puppet.steps_at_once = 5
    events = site.start(body | {"stream": True}).getresponse().read().split(b"\n\n")[:-2]
    pieces = [json.loads(event[6:])["choices"][0] for event in events]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    assert [token for piece in pieces for token in piece["token_ids"]] == whole["token_ids"]


@pytest.mark.parametrize(
    ("error", "corrupt", "status", "code", "then"),
    [
        (EngineError("rank 1 died"), False, 503, "engine_failed", 503),
        (RuntimeError("out of memory"), False, 500, "step_failed", 200),
        (RuntimeError("out of memory"), True, 500, "step_failed", 503),
    ],
)
def test_a_failed_step_fails_what_is_open(site, puppet, error, corrupt, status, code, then):
    def find_corruption():
        raise CacheCorrupt("a page is lost")

    if corrupt:
        puppet.check_integrity = find_corruption
    site, puppet.paused = site(), True
    whole, streamed = site.start(LONG), site.start(LONG | {"stream": True})
    site.wait_for('trueup_sequences{state="waiting"} 2.0')
    puppet.error = error
    result = outcome(whole)
    assert refusal(result) == (status, code) and str(error) in result[1]["error"]["message"]
    assert refusal(outcome(streamed)) == (200, code)
    puppet.paused = False
    assert site.ask(path="/health")[0] == site.ask({"prompt": "a"})[0] == then


def test_overflow_is_an_error_and_ids_need_no_tokenizer(tmp_path, stack):
    weights = load_file(write_tiny("llama", tmp_path, dtype="float32") / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * 0 + 3e38
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").unlink()
    site = Site(stack.enter_context(server.serving(stack.enter_context(Engine(tmp_path, "cpu")))), stack)
    for changes in ({}, {"max_tokens": 0, "prompt_logprobs": 0}, {"max_tokens": 0, "echo": True, "logprobs": 1}):
        assert refusal(site.ask({"prompt": [1, 2, 3]} | changes)) == (500, "logits_not_finite")
    assert refusal(site.ask({"prompt": [1], "stream": True})) == (200, "logits_not_finite")
    assert "tokenizer" in site.ask({"prompt": "a"})[1]["error"]["message"]


@pytest.fixture
def gallery(stack):
    """Starts servers of images on loopback, which note the paths asked for. /to/X redirects to X."""
    released = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            if self.path == "/slow":
                released.wait(60)
                return
            target = "/loop" if self.path == "/loop" else self.path.partition("/to/")[2]
            self.send_response(302 if target else 404 if self.path == "/missing" else 200)
            self.send_header("Location", target)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(b"picture")
                while self.path == "/endless":
                    self.wfile.write(bytes(4096))

        def log_message(self, *_):
            pass

    def start():
        host = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        host.asked = []
        threading.Thread(target=host.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(host.shutdown)
        stack.callback(released.set)
        return f"http://127.0.0.1:{host.server_port}", host.asked

    return start


def show(site, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "what?"}]}]
    return site.ask({"messages": messages, "max_tokens": 1}, "/v1/chat/completions")


def test_by_default_images_come_only_inline(site, puppet, gallery, tmp_path):
    site, (origin, asked), image = site(max_image_bytes=600), gallery(), bytes(range(256))
    inline = "data:image/png;base64," + base64.encodebytes(image).decode()
    assert show(site, inline)[0] == 200
    (tmp_path / "a.png").write_bytes(image)
    for url in (f"{origin}/a.png", (tmp_path / "a.png").as_uri(), "data:image/png,abcd", "data:;base64,a*b", ""):
        assert refusal(show(site, url)) == (400, "invalid_image")
    assert refusal(show(site, *[inline] * 3)) == (413, "too_large")
    assert refusal(show(site, *["data:;base64,AAAA"] * 17)) == (400, "invalid_image")
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "what?"}]
    assert (puppet.conversations, asked) == ([[{"role": "user", "content": parts}]], [])


def test_images_are_fetched_from_allowed_origins_alone(site, puppet, gallery):
    (origin, _), (other, asked_of_other) = gallery(), gallery()
    site = site(image_origins=[origin], max_image_bytes=10_000, image_seconds=1.5)
    assert show(site, f"{origin}/a.png", f"{origin}/to//b.png")[0] == 200
    assert [part.get("image") for part in puppet.conversations[0][0]["content"]] == [b"picture", b"picture", None]
    for url, cause in {
        f"{other}/a.png": "does not fetch",
        f"{origin}@{other.removeprefix('http://')}/a.png": "does not fetch",
        f"{origin}/to/{other}/a.png": "another origin",
        f"{origin}/loop": "more than 3 times",
        f"{origin}/missing": "status 404",
        f"{origin}/endless": "limit of 10000 bytes",
        f"{origin}/slow": "within 1.5 s",
    }.items():
        assert cause in show(site, url)[1]["error"]["message"]
    assert (len(puppet.conversations), asked_of_other) == (1, [])


def test_the_command_drains_on_a_signal_and_gives_up_on_the_second(tiny, stack):
    command = [sys.executable, "-m", "trueup", "serve", tiny["llama"], "--port", "0", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRUEUP_API_KEY": "secret\n"}
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment))
    stack.callback(process.kill)
    site = Site(process.stdout.readline().split()[-1].removesuffix("/v1"), stack)
    assert site.address.startswith("127.0.0.1:") and site.ask(LONG)[0] == 401
    headers = JSON | {"Authorization": "Bearer secret"}
    long = site.start(LONG | {"stream": True}, headers=headers).getresponse()
    short = site.start(LONG | {"stream": True, "max_tokens": 300}, headers=headers).getresponse()
    process.send_signal(signal.SIGTERM)
    assert short.read().endswith(b"data: [DONE]\n\n")
    process.send_signal(signal.SIGINT)
    assert b"shutting_down" in long.read().split(b"\n\n")[-2]
    assert process.wait(60) == 0


def test_the_command_names_what_is_wrong_before_it_loads_a_model(monkeypatch, tmp_path):
    def complaint(*flags):
        error = CliRunner().invoke(build_app(), ["serve", str(tmp_path), *flags]).exception
        assert isinstance(error, CannotRun)
        return str(error)

    with server.listen("127.0.0.1", 0) as taken:
        assert "cannot listen" in complaint("--port", str(taken.getsockname()[1]))
    for empty in ("", "\n"):
        monkeypatch.setenv("TRUEUP_API_KEY", empty)
        assert "API key" in complaint("--port", "0")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert "under torchrun" in complaint("--port", "0")
    for name in [name for name in sys.modules if name.startswith("trueup_engine.server")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "trueup[serve]" in complaint("--port", "0")
