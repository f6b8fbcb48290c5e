"""Letters between two engines, over a gloo group of their own. A letter is JSON and raw bytes: nothing is unpickled.

Threads carry them, so a slow or dead peer never blocks an engine's step.
"""

import atexit
import ipaddress
import json
import math
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from trueup_engine.errors import BadOption

PREFILL, DECODE = 0, 1  # ranks in the group
GONE = "gone"  # the kind of a link's last letter
MOST_HEADER_BYTES = 64 << 20
FRAME_BYTES = 16 << 20  # each must arrive within the timeout
_CALLERS = "trueup-callers"
_LOOK = 0.02  # seconds between looks for a new caller
_NOTHING = torch.empty(0, dtype=torch.uint8)


class Letter(NamedTuple):
    link: "Link"
    header: dict[str, Any]  # with a "kind"
    payload: Tensor  # uint8


class Link:
    """It breaks when the peer has been silent for `timeout` seconds. An idle peer sends empty letters."""

    def __init__(
        self, meet: Callable[[], Any], peer: int, timeout: float, inbox: SimpleQueue[Letter], most_bytes: int
    ) -> None:
        """`meet` gives the group. `most_bytes` bounds a payload from the peer."""
        self.failure: str | None = None
        self._deadline = math.inf  # for the peer's last letter, once the link is cut
        self._peer, self._timeout, self._inbox, self._most_bytes = peer, timeout, inbox, most_bytes
        self._outbox: SimpleQueue[tuple[dict[str, Any], Tensor] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._live, args=(meet,), daemon=True)
        atexit.register(self.close)  # a thread that returns from gloo while Python shuts down aborts the process
        self._thread.start()

    def send(self, kind: str, payload: Tensor = _NOTHING, **fields: Any) -> None:
        if not self.failure:
            self._outbox.put(({"kind": kind, **fields}, payload))

    def cut(self, reason: str) -> None:
        """Returns at once. Letters that have not gone yet are dropped."""
        self.failure = self.failure or reason
        self._deadline = min(self._deadline, time.monotonic() + self._timeout)
        self._outbox.put(None)

    def close(self) -> None:
        self.cut("the link was closed")
        self._thread.join(2 * self._timeout)

    def _live(self, meet: Callable[[], Any]) -> None:
        # A TCPStore ignores its timeout if the other end accepts the connection and then says nothing.
        sender, met = None, Future[Any]()
        caller = threading.Thread(target=_fulfil, args=(met, meet), daemon=True)
        caller.start()
        try:
            group = met.result(self._timeout)
            sender = threading.Thread(target=self._send_all, args=(group,), daemon=True)
            sender.start()
            while (letter := self._receive(group)).header["kind"] != GONE and time.monotonic() < self._deadline:
                if letter.header["kind"] and not self.failure:
                    self._inbox.put(letter)
            self.cut("it closed the link")
        except (OSError, RuntimeError, ValueError, LookupError, TypeError) as error:
            self.cut(self._explained(error))
        self._inbox.put(Letter(self, {"kind": GONE}, _NOTHING))
        if sender:
            sender.join()
        caller.join(self._timeout)
        with suppress(Empty):
            while True:
                self._outbox.get_nowait()
        atexit.unregister(self.close)

    def _send_all(self, group: Any) -> None:
        try:
            while not self.failure:
                try:
                    letter = self._outbox.get(timeout=self._timeout / 4)
                except Empty:
                    letter = {"kind": ""}, _NOTHING
                if letter:
                    self._send(group, *letter)
            self._send(group, {"kind": GONE}, _NOTHING)
        except RuntimeError as error:
            self.cut(self._explained(error))

    def _send(self, group: Any, header: dict[str, Any], payload: Tensor) -> None:
        text = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
        self._carry(group.send, torch.tensor([len(text), len(payload)]), text, payload)

    def _receive(self, group: Any) -> Letter:
        self._carry(group.recv, sizes := torch.zeros(2, dtype=torch.int64))
        text_bytes, payload_bytes = sizes.tolist()
        if not (0 < text_bytes <= MOST_HEADER_BYTES and 0 <= payload_bytes <= self._most_bytes):
            raise ValueError(f"it announced a letter of {text_bytes} and {payload_bytes} bytes")
        text, payload = (torch.empty(size, dtype=torch.uint8) for size in (text_bytes, payload_bytes))
        self._carry(group.recv, text, payload)
        return Letter(self, json.loads(text.numpy().tobytes()), payload)

    def _carry(self, call: Callable[..., Any], *tensors: Tensor) -> None:
        for tensor in tensors:
            for start in range(0, len(tensor), FRAME_BYTES):
                call([tensor[start : start + FRAME_BYTES]], self._peer, 0).wait(timedelta(seconds=self._timeout))

    def _explained(self, error: Exception) -> str:
        words = str(error).partition("\n")[0]
        if isinstance(error, TimeoutError) or "timed out" in words.lower() or "timeout" in words.lower():
            return f"it was silent for {self._timeout:g} s (handover_timeout)"
        return "its connection has closed" if "gloo" in words else words[:300]


def _fulfil(future: Future[Any], work: Callable[[], Any]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


class Listener:
    """Gives each engine that calls a link of its own."""

    def __init__(self, host: str, port: int, timeout: float, welcome: Callable[[Callable[[], Any]], None]) -> None:
        """`welcome` gets each new link's `meet`, in another thread."""
        try:
            own = socket.gethostbyname(host)
            if ipaddress.ip_address(own).is_unspecified:
                raise BadOption(f"host must be one address of this machine, not {host!r}: gloo tells it to the peer")
            server = socket.create_server((own, port))
        except (OSError, OverflowError, TypeError, UnicodeError) as error:
            raise BadOption(f"cannot listen on {host}:{port}: {error}") from None
        self.address: tuple[str, int] = server.getsockname()
        # Left to itself, the store would listen on every interface.
        store = distributed.TCPStore(
            own, self.address[1], is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._listen, args=(store, timeout, welcome), daemon=True)
        atexit.register(self.close)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        atexit.unregister(self.close)

    def _listen(self, store: Any, timeout: float, welcome: Callable[[Callable[[], Any]], None]) -> None:
        answered = 0
        while not self._closing.wait(_LOOK):
            if store.add(_CALLERS, 0) > answered:
                answered += 1
                welcome(_meeting(self.address, timeout, answered))


def calling(address: tuple[str, int], timeout: float) -> Callable[[], Any]:
    """The `meet` of a link to a `Listener`."""
    return _meeting(address, timeout, None)


def _meeting(address: tuple[str, int], timeout: float, answering: int | None) -> Callable[[], Any]:
    def meet() -> Any:
        # This fails at once if nobody listens, and shows which of our addresses leads there.
        with socket.create_connection(address, timeout) as probe:
            own = probe.getsockname()[0] if answering is None else address[0]
        patience = timedelta(seconds=timeout)
        store = distributed.TCPStore(*address, timeout=patience)
        number = answering or store.add(_CALLERS, 1)
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout, options._threads = [gloo.create_device(hostname=own)], patience, 1
        return gloo(distributed.PrefixStore(str(number), store), PREFILL if answering else DECODE, 2, options)

    return meet
