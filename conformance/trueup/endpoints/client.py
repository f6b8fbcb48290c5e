"""JSON over HTTP with one server. It uses no proxy and follows no redirect, so credentials reach no other host."""

import base64
import http.client
import json
import os
import re
import socket
import threading
import time
from contextlib import closing, suppress
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from trueup.errors import CannotRun
from trueup.words import one_line

KEY_VARIABLE = "TRUEUP_API_KEY"
LARGEST_REPLY = 64 * 2**20  # 32,768 positions with 20 alternatives each take about 30 MiB
_ROUTE = re.compile(r"/*(/v1)?(/chat/completions|/completions?|/generate|/models)?/*$", re.IGNORECASE)
# Without a port, or on that of TLS, it may be a hosted service, whose key must not travel in the clear.
_HOST_AND_PORT = re.compile(r"[^/@]+:(?!443\b)\d+(/.*)?")


def _split(url: str) -> SplitResult:
    """No message repeats the URL, as it may hold a secret anywhere."""
    url = url.strip()
    try:
        parts = urlsplit("http://" + url if _HOST_AND_PORT.fullmatch(url) else url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not all("!" <= character <= "~" for character in url) or "@" in parts.path:
        raise CannotRun("the endpoint must look like http://HOST:PORT or https://HOST/PATH")
    if parts.query or parts.fragment:
        raise CannotRun(f"the endpoint's URL takes no ? or #; an API key goes in ${KEY_VARIABLE}")
    return parts


class Client:
    """Any thread may call it. `url` has no credentials, and `timeout` is for a whole request."""

    def __init__(self, url: str, timeout: float) -> None:
        self._parts = parts = _split(url)
        self._root, self._timeout = _ROUTE.sub("", parts.path), timeout
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self._root}"
        self._headers = {"Content-Type": "application/json", "Accept": "application/json", "User-Agent": "trueup"}
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not all(" " <= character <= "~" for character in key):
            raise CannotRun(f"${KEY_VARIABLE} must be printable ASCII")
        secrets = [key]
        if parts.username or parts.password:
            if key:
                raise CannotRun(f"give credentials in the URL or a key in ${KEY_VARIABLE}, not both")
            user, password = parts.username or "", parts.password or ""
            basic = base64.b64encode(unquote(f"{user}:{password}").encode()).decode()
            self._headers["Authorization"] = f"Basic {basic}"
            secrets += [basic, user, password, unquote(user), unquote(password)]
        elif key:
            self._headers["Authorization"] = f"Bearer {key}"
        escaped = [json.dumps(each)[1:-1] for each in secrets]
        spellings = {*secrets, *escaped, *(each.replace("/", "\\/") for each in escaped)} - {""}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def quote(self, text: object) -> str:
        """The server's own words, fit for a report: servers repeat the key in their errors."""
        text = str(text)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return one_line(text[:4000], 300)

    def __call__(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """POST with a body, and else GET."""
        status, content = self._exchange(route, body)
        where = self.url + route
        if 300 <= status < 400:
            raise CannotRun(f"{where} redirects (HTTP {status}), which is not followed; give the final URL")
        if status in (401, 403):
            sent = "refused the credentials" if "Authorization" in self._headers else "wants credentials"
            raise CannotRun(
                f"{where} {sent} (HTTP {status}); give a key in ${KEY_VARIABLE}, or USER:PASSWORD@ in the URL"
            )
        if status != 200:
            raise CannotRun(f"{where} answered HTTP {status}: {self.quote(content.decode(errors='replace'))}")
        try:
            return json.loads(content.decode("utf-8-sig", errors="replace"))
        except (ValueError, RecursionError):
            raise CannotRun(f"{where} did not answer in JSON: {self.quote(content.decode(errors='replace'))}") from None

    def _exchange(self, route: str, body: dict[str, Any] | None) -> tuple[int, bytes]:
        parts, deadline = self._parts, time.monotonic() + self._timeout
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        late = CannotRun(f"{self.url}{route} did not answer within {self._timeout:g} s; --timeout allows more")
        try:
            with closing(kind(str(parts.hostname), parts.port or kind.default_port, timeout=self._timeout)) as link:
                link.connect()
                # A socket's own timeout starts anew with each byte.
                alarm = threading.Timer(deadline - time.monotonic(), _hang_up, (link.sock,))
                alarm.daemon = True
                alarm.start()
                try:
                    sent = None if body is None else json.dumps(body).encode()
                    link.request("GET" if body is None else "POST", self._root + route, sent, self._headers)
                    with link.getresponse() as response:
                        status, content = response.status, response.read(LARGEST_REPLY + 1)
                finally:
                    alarm.cancel()
        except (OSError, ValueError, http.client.HTTPException) as error:
            if time.monotonic() >= deadline:
                raise late from None
            raise CannotRun(f"no answer from {self.url}{route}: {self.quote(error) or type(error).__name__}") from None
        if time.monotonic() >= deadline:
            raise late
        if len(content) > LARGEST_REPLY:
            raise CannotRun(f"{self.url}{route} sent more than {LARGEST_REPLY >> 20} MiB in one reply")
        return status, content


def _hang_up(link: socket.socket) -> None:
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
