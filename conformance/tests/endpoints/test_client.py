"""Limits and secrets. Every address here is a stand-in's."""

import base64
import json
import time
from dataclasses import asdict

import pytest

from trueup.endpoints import client
from trueup.endpoints.client import Client
from trueup.errors import CannotRun

KEY = 'open/"sesame"'


def repeat_the_credentials(request, _):
    sent = request.headers["Authorization"]
    plain = base64.b64decode(sent.split()[1]).decode() if sent.startswith("Basic") else ""
    request.reply(400, json.dumps({"error": f"bad {sent} {plain}"}).encode())


def test_a_key_that_the_server_repeats_is_hidden(stand_in, judged, llama, monkeypatch):
    monkeypatch.setenv("TRUEUP_API_KEY", KEY + "\n")
    with stand_in(repeat_the_credentials) as url:
        result = judged(llama, url)
    assert "bad Bearer ***" in result.reason
    assert "sesame" not in str(asdict(result))


def test_credentials_in_the_url_are_sent_and_hidden(stand_in, judged, llama):
    with stand_in(repeat_the_credentials) as url:
        result = judged(llama, url.replace("//", "//alice:se%40same@"))
    assert "bad Basic *** ***:***" in result.reason
    assert not any(word in str(asdict(result)) for word in ("alice", "same@", "se@same"))


@pytest.mark.parametrize("form", ["{}?key=sesame", "{}/a b/sesame", "sesame@{}", "{}sesame", "{}/sesame@x"])
def test_a_bad_url_is_not_repeated(stand_in, judged, llama, form):
    with stand_in(lambda *_: pytest.fail("it must not be asked")) as url:
        result = judged(llama, form.format(url))
    assert result.verdict == "error"
    assert "sesame" not in str(asdict(result))


def test_a_url_is_read_as_people_type_it(stand_in):
    with stand_in(lambda request, _: request.path) as url:
        bare = url.removeprefix("http://")
        for typed in (bare, f"{bare}/v1/", f"{url}/v1".upper(), f"{url}//v1", f" {url}/v1/chat/completions\n"):
            assert Client(typed, 30)("/v1/models") == "/v1/models"
        assert Client(f"{url}/Team/v1", 30)("/v1/models") == "/Team/v1/models"
    for maybe_tls in ("127.0.0.1", "127.0.0.1:443/v1"):
        with pytest.raises(CannotRun, match="must look like"):
            Client(maybe_tls, 30)


def test_no_proxy_is_used(stand_in, monkeypatch):
    with stand_in(lambda *_: "proxy") as proxy, stand_in(lambda *_: "server") as url:
        for name, value in {"http_proxy": proxy, "all_proxy": proxy, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
        assert Client(url, 30)("/v1/models") == "server"


def test_a_redirect_is_not_followed(stand_in, monkeypatch):
    monkeypatch.setenv("TRUEUP_API_KEY", KEY)
    asked = []
    with (
        stand_in(lambda request, _: asked.append(request.path)) as other,
        stand_in(lambda request, _: request.reply(307, b"", Location=other)) as url,
        pytest.raises(CannotRun, match="redirects"),
    ):
        Client(url, 30)("/v1/models")
    assert not asked


def test_a_reply_that_never_ends_is_cut_off(stand_in):
    def dribble(request, _):
        request.reply(200, b"[")
        while True:
            time.sleep(0.02)
            request.wfile.write(b" ")

    with stand_in(dribble) as url, pytest.raises(CannotRun, match=r"within 0\.2 s"):
        Client(url, 0.2)("/v1/models")


@pytest.mark.parametrize(
    ("status", "content", "words"),
    [(200, b" " * 5000, "sent more than"), (200, b"<html>", "not answer in JSON"), (401, b"", "TRUEUP_API_KEY")],
)
def test_a_bad_reply_names_its_cause(stand_in, monkeypatch, status, content, words):
    monkeypatch.setattr(client, "LARGEST_REPLY", 4096)
    with stand_in(lambda request, _: request.reply(status, content)) as url, pytest.raises(CannotRun, match=words):
        Client(url, 30)("/v1/models")
