"""An engine on small pools, with every key that attention reads and every token that it owes accounted for."""

from dataclasses import dataclass

from trueup.invariance.rig import Rig
from trueup.invariance.shadow import DeviceLost, RecordingBackend, Row, ShadowPool
from trueup.invariance.workloads import UNIFORM, window_pages
from trueup.violations import Violation
from trueup.words import counted
from trueup_engine import CacheCorrupt, Completion, StepTrace, Trace

EVENTS = ("a prefix hit", "a preemption", "an eviction", "an abort", "a failed step", "a padded replay")


@dataclass(frozen=True)
class Pools:
    window: int
    page_size: int
    pages: int
    spare_window_pages: int
    step_tokens: int
    max_requests: int
    prefix_cache: bool
    graphs: bool

    @property
    def window_pages(self) -> int:
        return min(self.pages, window_pages(self.window, self.page_size) + self.spare_window_pages)


class Audit:
    """An engine, and what it owes. Each action raises `Violation` if the engine falls short."""

    def __init__(self, rig: Rig, pools: Pools) -> None:
        self.pools, self.backend = pools, RecordingBackend()
        self.engine = rig.engine(
            rig.checkpoint(pools.window),
            self.backend,
            page_size=pools.page_size,
            pool_tokens=pools.pages * pools.page_size,
            window_pool_tokens=pools.window_pages * pools.page_size,
            step_tokens=pools.step_tokens,
            max_requests=pools.max_requests,
            prefix_cache=pools.prefix_cache,
            graphs=pools.graphs,
            trace=Trace(self._audit_step, layers=()),
        )
        self.shadows = {None: ShadowPool("the full pool"), pools.window: ShadowPool("the window pool")}
        self.tokens: dict[int, list[int]] = {}  # by request id: the prompt, and the output so far
        self.owed: dict[int, int] = {}  # the final length of each request that has not ended
        self.pages_read: dict[int | None, set[int]] = {}  # in the last step
        self.events: set[str] = set()

    def submit(self, copied: int, shared: int, fresh: list[int], output: int) -> None:
        """The prompt begins like that of the request `copied` back. It is cut to fit the pool."""
        earlier = list(self.tokens.values())[-copied:]
        room = self.pools.pages * self.pools.page_size
        prompt = ((earlier[0][:shared] if earlier else []) + fresh)[:room]
        output = min(output, room - len(prompt) + 1)
        seed = len(self.tokens)
        request_id = self.engine.submit(
            list(prompt), max_tokens=output, temperature=UNIFORM, seed=seed, ignore_eos=True
        )
        self.tokens[request_id], self.owed[request_id] = prompt, len(prompt) + output

    def step(self, count: int) -> None:
        for _ in range(count):
            self.backend.accesses.clear()
            for update in self.engine.step():
                if update.request_id not in self.owed:
                    raise Violation(f"request {update.request_id} has news after it has ended")
                if update.token:
                    self.tokens[update.request_id].append(update.token.token_id)
                if update.completion:
                    self._ended(update.request_id, update.completion, "length")
            self._check_holdings()

    def fail_step(self) -> None:
        self.backend.accesses.clear()
        self.backend.failing = True
        try:
            self.engine.step()
        except DeviceLost:
            self.events.add("a failed step")
        self.backend.failing = False
        for access in self.backend.accesses:
            self.shadows[access.window].spoil(access.slots)

    def abort(self, nth: int) -> None:
        if not self.owed:
            return
        request_id = list(self.owed)[nth % len(self.owed)]
        if (completion := self.engine.abort(request_id)) is None:
            raise Violation(f"request {request_id} has vanished without a completion")
        self._ended(request_id, completion, "abort")
        self.events.add("an abort")
        self._check_holdings()

    def evict(self, pages: int | None) -> None:
        if self.engine.evict(pages):
            self.events.add("an eviction")
        try:  # a free page that is lost here would otherwise show only as an exception, much later
            self.engine.check_integrity()
        except CacheCorrupt as error:
            raise Violation(f"after an eviction, {error}") from None

    def finish(self) -> None:
        """Every request ends, and then one request can have every page of both pools."""
        self._drain()
        self.engine.evict()
        for name, pool in self.engine.stats().pools.items():
            if pool.cached:
                raise Violation(f"the {name} pool keeps {counted(pool.cached, 'page')} that eviction cannot free")
        for shadow in self.shadows.values():
            shadow.slots.clear()
        room = self.engine.scheduler.step_tokens = self.pools.pages * self.pools.page_size
        self.submit(1, 0, [0] * room, 1)
        self.step(1)
        self._check_whole(self.pools.window, self.pools.window_pages)
        self._drain()
        self._check_whole(None, self.pools.pages)

    def _drain(self) -> None:
        # The oldest request gains a token in every step.
        for _ in range(sum(self.owed.values())):
            if self.owed:
                self.step(1)
        if self.owed or self.engine.busy:
            raise Violation(f"requests {list(self.owed)} never end", "hang")

    def _check_whole(self, window: int | None, pages: int) -> None:
        if (found := len(self.pages_read[window])) != pages:
            raise Violation(f"at the end, {self.shadows[window].name} offers {found} of its {counted(pages, 'page')}")

    def _ended(self, request_id: int, completion: Completion, reason: str) -> None:
        tokens, due = self.tokens[request_id], self.owed.pop(request_id)
        if completion.prompt_token_ids + completion.token_ids != tokens:
            raise Violation(f"the completion of request {request_id} is not its prompt and what it streamed")
        if completion.finish_reason != reason or (reason == "length" and len(tokens) != due):
            raise Violation(f"request {request_id} ends by {completion.finish_reason} at {len(tokens)} tokens of {due}")
        self.events.update(["a prefix hit"] * bool(completion.cached_tokens))
        self.events.update(["a preemption"] * bool(completion.preemptions))

    def _check_holdings(self) -> None:
        most = sum(-(-len(self.tokens[request_id]) // self.pools.page_size) for request_id in self.owed)
        for name, pool in self.engine.stats().pools.items():
            if pool.held > most:
                raise Violation(f"the {name} pool has lost a page: {pool.held} are held, and requests can use {most}")

    def _audit_step(self, trace: StepTrace) -> None:
        """Called after the layers have run, and before the scheduler releases anything."""
        if ended := [request_id for request_id in trace.step.request_ids if request_id not in self.owed]:
            raise Violation(f"request {ended[0]} is run after it has ended")
        rows = [Row(f"request {request_id}", self.tokens[request_id]) for request_id in trace.step.request_ids]
        token_ids = trace.records[0].inputs["token_ids"].tolist()
        holders = {group.retention.window: group.holders for group in self.engine.cache.groups}
        for access in self.backend.accesses:
            shadow = self.shadows[access.window]
            pages = self.pages_read[access.window] = shadow.play(access, rows, token_ids)
            if released := pages - holders[access.window].keys():
                raise Violation(f"page {min(released)} of {shadow.name} is read after its release")
            self.events.update(["a padded replay"] * (len(access.slots) > len(token_ids)))
