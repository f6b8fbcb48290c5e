"""The engine that has its prompts computed elsewhere."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from trueup_engine.cache.manager import CacheManager, Lease
from trueup_engine.disaggregation.adoption import make_room, publish
from trueup_engine.disaggregation.link import PREFILL, Letter, Link, calling
from trueup_engine.disaggregation.parts import Part, Slots, slots_of, write_on
from trueup_engine.disaggregation.side import IDLE_SECONDS, Side
from trueup_engine.errors import BadOption
from trueup_engine.lanes import Stats
from trueup_engine.options import require_positive
from trueup_engine.request import Completion, Request
from trueup_engine.solo import Solo
from trueup_engine.spec import Retention


@dataclass
class Handover:
    """A request that waits for its keys. It holds no page until they have all come."""

    request: Request
    lane: int | None
    tokens: int  # all before the first whose logits are wanted
    state: dict[Part, Tensor] = field(default_factory=dict)  # on the host
    complete: bool = False


class DecodeEngine(Side):
    """An `Engine` that sends its prompts to the `PrefillEngine` at the address `prefill`."""

    def __init__(
        self,
        path: str | Path,
        *arguments: Any,
        prefill: tuple[str, int],
        handover_timeout: float = 30.0,
        handover_tokens: int = 65536,
        **settings: Any,
    ) -> None:
        require_positive(handover_tokens=handover_tokens or 0)
        if not isinstance(prefill, tuple | list) or list(map(type, prefill)) != [str, int] or prefill[1] >> 16:
            raise BadOption(f"prefill must be a pair (host, port), not {prefill!r:.200}")
        super().__init__(path, *arguments, handover_timeout=handover_timeout, **settings)
        self.prefill, self.handover_tokens = (prefill[0], prefill[1]), handover_tokens
        self.handed_over = 0  # tokens, so far
        self.asked: dict[int, Handover] = {}
        self._unasked: OrderedDict[int, Handover] = OrderedDict()
        self.link: Link | None = None
        try:
            link = self._connected()
            while link not in self._matched and self.link:
                self.read_letters(IDLE_SECONDS)
            if link not in self._matched:
                raise BadOption(self._problem(link.failure))
        except BaseException:
            self.close()
            raise

    @property
    def busy(self) -> bool:
        return super().busy or bool(self.asked or self._unasked)

    def abort(self, request_id: int) -> Completion | None:
        if self.link and request_id in self.asked:
            self.link.send("cancel", id=request_id)
        if handover := self.asked.pop(request_id, None) or self._unasked.pop(request_id, None):
            self.lanes[0].add(handover.request)
        return super().abort(request_id)

    def stats(self) -> Stats:
        stats = super().stats()
        return replace(stats, waiting=stats.waiting + len(self.asked) + len(self._unasked))

    def close(self) -> None:
        for request_id in [*self._unasked, *self.asked]:
            self.abort(request_id)
        if self.link:
            self.link.close()
        super().close()

    def _enqueue(self, request: Request, lane: int | None) -> None:
        if self._stays(request):
            super()._enqueue(request, lane)
        else:
            self._unasked[request.id] = Handover(request, lane, request.wanted_from)
            self._ask()

    def _stays(self, request: Request) -> bool:
        """Images and adapters are known only here. And a prompt may have all its full pages here already."""
        count, cache = request.wanted_from, self.cache
        if request.marks or not count:
            return True
        only_keys = len(self.lanes) == 1 and not cache.states
        return only_keys and max(0, count - cache.page_size) < cache.cached_tokens(request.tokens, count, request.marks)

    def _connected(self) -> Link:
        if self.link is None:
            parts, timeout = self._mover.parts, self.handover_timeout
            most = max((part.row_bytes * (self.spec.context_length if part.pool else 1) for part in parts), default=0)
            self.link = Link(calling(self.prefill, timeout), PREFILL, timeout, self.letters, most)
            self.link.send("hello", identity=self._identity)
        return self.link

    def _ask(self) -> None:
        """No more than `handover_tokens` wait in the host's memory, unless one prompt is longer."""
        room = self.handover_tokens - sum(each.tokens for each in self.asked.values())
        while self._unasked and (not self.asked or next(iter(self._unasked.values())).tokens <= room):
            request_id, handover = self._unasked.popitem(last=False)
            self.asked[request_id], room = handover, room - handover.tokens
            self._connected().send("ask", id=request_id, tokens=handover.request.tokens[: handover.tokens])

    def _advance(self) -> None:
        if not self._closed:
            idle = not self.lanes.busy and self.asked and not any(each.complete for each in self.asked.values())
            self.read_letters(IDLE_SECONDS if idle else 0)
            for handover in [each for each in self.asked.values() if each.complete]:
                if not self._adopt(handover):
                    break
            self._ask()
        super()._advance()

    def _read(self, letter: Letter) -> None:
        header, parts = letter.header, self._mover.parts
        if (handover := self.asked.get(header["id"])) is None:  # aborted since
            return
        if header["kind"] == "refused":
            self._fail(handover, str(header["why"])[:1000])
        elif header["kind"] == "part":
            part, count = parts[len(handover.state)], handover.tokens
            rows, rest = divmod(len(letter.payload), part.row_bytes)
            if rest or not (count - part.pool.first_key(count) <= rows <= count if part.pool else rows == 1):
                raise ValueError(f"layer {part.layer} has {len(letter.payload)} bytes for {count} tokens")
            handover.state[part] = part.rows(letter.payload)
        elif len(handover.state) == len(parts):
            handover.request.cached_tokens, handover.complete = int(header["cached"]), True
        else:
            raise ValueError(f"a prompt's state has {len(handover.state)} parts in place of {len(parts)}")

    def _mismatch(self, link: Link, problem: str) -> None:
        link.cut(problem)
        link.failure = problem  # whatever else has happened to the link since

    def _lose(self, link: Link) -> None:
        self.link = None
        for handover in [each for each in self.asked.values() if not each.complete] + list(self._unasked.values()):
            self._fail(handover, link.failure)

    def _problem(self, why: str | None) -> str:
        return f"cannot use the prefill engine at {self.prefill[0]}:{self.prefill[1]}: {why}"

    def _fail(self, handover: Handover, why: str | None) -> None:
        request = handover.request
        del (self.asked if request.id in self.asked else self._unasked)[request.id]
        update = request.finish("error")
        assert update.completion
        self._deliver([replace(update, completion=replace(update.completion, problem=self._problem(why)))])

    def _adopt(self, handover: Handover) -> bool:
        """False if it must wait for room. Requests that gave way come first."""
        self._require_memory()
        request, count = handover.request, handover.tokens
        index = handover.lane
        if index is None:
            index = min(range(len(self.lanes)), key=lambda each: len(self.lanes[each].requests))
        lane, cache = self.lanes[index], self.lanes[index].cache
        if lane.waiting or len(lane.running) >= lane.max_requests:
            return False
        if (room := make_room(cache, request.tokens, count)) is None:
            return False
        lease, cached = room
        starts = {each.retention: max(cached, cache.first_page(each, count) * cache.page_size) for each in cache.groups}
        for part, rows in handover.state.items():
            if part.pool:
                starts[part.pool] = max(starts[part.pool], count - len(rows))
        try:
            if cached < count:
                self._fill(index, slots_of(cache, lease, starts), handover)
            self._publish(cache, lease, starts)
        except BaseException:
            cache.close(lease)
            raise
        request.cached_tokens = max(request.cached_tokens, cached)
        lane.requests[request.id], lane.running[request.id] = request, lease
        self.handed_over += count - cached
        del self.asked[request.id]
        return True

    def _publish(self, cache: CacheManager, lease: Lease, starts: Mapping[Retention, int]) -> None:
        publish(cache, lease, starts)

    def _fill(self, lane: int, slots: Slots, handover: Handover) -> None:
        """Work that is under way may still touch these pages, or ask for them to be cleared."""
        if isinstance(self._loop, Solo):
            self._loop.settle()
        else:
            self._on_ranks(id)
        self._on_ranks(write_on, self._mover, lane, slots, handover.state, self.lanes[lane].cache.take_chores())
