"""The engine that computes prompts for others."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trueup_engine.cache.manager import Lease
from trueup_engine.disaggregation.link import DECODE, Letter, Link, Listener
from trueup_engine.disaggregation.parts import read_on, slots_of
from trueup_engine.disaggregation.side import IDLE_SECONDS, Side
from trueup_engine.errors import BadRequest
from trueup_engine.request import Request


class Guest(NamedTuple):
    link: Link
    id: int  # of the request in the other engine


class PrefillEngine(Side):
    """An `Engine` that any number of `DecodeEngine`s can call at its `address`. They are served by `step`."""

    def __init__(
        self,
        path: str | Path,
        *arguments: Any,
        host: str = "127.0.0.1",
        port: int = 0,
        handover_timeout: float = 30.0,
        **settings: Any,
    ) -> None:
        super().__init__(path, *arguments, handover_timeout=handover_timeout, **settings)
        self.guests: dict[int, Guest] = {}  # by the id of the request here
        self.links: set[Link] = set()
        self._finished: deque[tuple[int, Request, Lease]] = deque()
        for index, lane in enumerate(self.lanes):
            lane.on_finish = partial(self._note, index)
        try:
            self._listener = Listener(host, port, handover_timeout, self._welcome)
        except BaseException:
            Side.close(self)
            raise
        self.address = self._listener.address

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._finished) or not self.letters.empty()

    def serve(self, stop: threading.Event | None = None) -> None:
        """Step until `stop` is set, or for ever."""
        while not (stop and stop.is_set()):
            self.read_letters(0 if self.busy else IDLE_SECONDS)
            self.step()

    def abort(self, request_id: int) -> Any:
        if guest := self._dismiss(request_id):
            guest.link.send("refused", id=guest.id, why="it aborted the request")
        return super().abort(request_id)

    def close(self) -> None:
        self._listener.close()
        for link in list(self.links):
            link.close()
        super().close()

    def _welcome(self, meet: Callable[[], Any]) -> None:
        link = Link(meet, DECODE, self.handover_timeout, self.letters, 0)
        link.send("hello", identity=self._identity)
        self.links.add(link)

    def _advance(self) -> None:
        self._send_finished()  # if that raised the last time
        if not self._closed:
            self.read_letters()
        super()._advance()
        self._send_finished()

    def _on_ranks(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        if function is not read_on:  # it may free the pools, so steps under way land and their keys go first
            super()._on_ranks(id)
            self._send_finished()
        return super()._on_ranks(function, *arguments)

    def _read(self, letter: Letter) -> None:
        header = letter.header
        guest = Guest(letter.link, int(header["id"]))
        if header["kind"] == "cancel":
            self._abort_where(guest.__eq__)
            return
        try:
            request_id = self.submit(list(header["tokens"]), max_tokens=0)
        except BadRequest as error:
            guest.link.send("refused", id=guest.id, why=str(error))
        else:
            self.guests[request_id], self._inboxes[request_id] = guest, deque(maxlen=0)

    def _mismatch(self, link: Link, problem: str) -> None:
        """The caller leaves when it has read our own greeting. Until then its requests count as nonsense."""

    def _lose(self, link: Link) -> None:
        self.links.discard(link)
        self._abort_where(lambda guest: guest.link is link)

    def _abort_where(self, chosen: Callable[[Guest], Any]) -> None:
        for request_id in [key for key, guest in self.guests.items() if chosen(guest)]:
            self._dismiss(request_id)
            super().abort(request_id)

    def _dismiss(self, request_id: int) -> Guest | None:
        if request_id in self.guests:
            del self._inboxes[request_id]
        return self.guests.pop(request_id, None)

    def _note(self, lane: int, request: Request, lease: Lease) -> None:
        self._finished.append((lane, request, lease))

    def _send_finished(self) -> None:
        """Their pages are free already, but keep their contents until the next step is scheduled."""
        while self._finished:
            lane, request, lease = self._finished[0]
            if guest := self.guests.get(request.id):
                self._hand_over(guest, lane, request, lease)
                self._dismiss(request.id)
            self._finished.popleft()

    def _hand_over(self, guest: Guest, lane: int, request: Request, lease: Lease) -> None:
        if lease.spoiled:
            guest.link.send("refused", id=guest.id, why="the prompt's hidden states are not finite")
            return
        cache, mover = self.lanes[lane].cache, self._mover
        starts = {each.retention: cache.first_page(each, lease.computed) * cache.page_size for each in cache.groups}
        readings = self._on_ranks(read_on, mover, lane, slots_of(cache, lease, starts))
        for payload in [mover.joined(part, readings) for part in mover.parts]:
            guest.link.send("part", payload, id=guest.id)
        guest.link.send("done", id=guest.id, cached=request.cached_tokens)
