"""The engine's public face."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from trueup_engine import options, pools
from trueup_engine.cache.integrity import check_cache
from trueup_engine.checkpoint import locate, read_config
from trueup_engine.collecting import without_collections
from trueup_engine.errors import BadOption, BadRequest, EngineError
from trueup_engine.families import parse_config
from trueup_engine.images import ImagePrompt
from trueup_engine.intake import Intake, Prompt
from trueup_engine.lanes import Stats
from trueup_engine.layout import Layout
from trueup_engine.mesh import require_fit
from trueup_engine.multiplexing import Multiplexer, require_splittable
from trueup_engine.options import BackendChoice
from trueup_engine.parallel.pipeline import Pipeline
from trueup_engine.parallel.pool import RankPool
from trueup_engine.parallel.stage import Stage
from trueup_engine.params import SamplingParams
from trueup_engine.rank import Setup
from trueup_engine.replay import Replay
from trueup_engine.request import Completion, Request, Update
from trueup_engine.solo import Solo
from trueup_engine.spec import Storage
from trueup_engine.speculation.choosing import choose_speculator
from trueup_engine.speculation.drafter import Drafter, DraftLogits
from trueup_engine.speculation.drafts import Proposer
from trueup_engine.startup import Startup
from trueup_engine.trace import StepTrace, Trace
from trueup_engine.updates.upkeep import Upkeep

_DEFAULTS = SamplingParams()


class _Endings(deque[Update]):
    """Lets all but a request's last update die within their step. Those that outlive it set off full collections."""

    def append(self, update: Update) -> None:
        if update.completion:
            super().append(update)


class Engine(Upkeep):
    """Serves one model. docs/reference/engine-api.md describes the arguments. Call it from one thread at a time."""

    stage: ClassVar[type[Stage]] = Stage  # what each of several ranks runs
    multiplexer: ClassVar[type[Multiplexer]] = Multiplexer
    fallbacks: dict[int, str]  # the layers that a backend declined, and why
    graphs: str | None  # the kind that it replays
    replay: Replay | None = None  # a single rank's
    transport: str | None = None  # between its ranks
    on_draft: Callable[[DraftLogits], None] | None = None  # is shown the draft model's logits

    def __init__(
        self,
        path: str | Path,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        kv_dtype: str | torch.dtype | None = None,
        backend: BackendChoice | tuple[BackendChoice, BackendChoice] = None,
        layout: str | None = None,
        page_size: int | None = None,
        speculate: str | Path | Proposer | None = None,
        *,
        pool_tokens: int | None = None,
        window_pool_tokens: int | None = None,
        state_slots: int | None = None,
        step_tokens: int | None = None,
        max_requests: int = 256,
        prefix_cache: bool = True,
        graphs: bool | None = None,
        graph_tokens: int = 1,
        draft_tokens: int = 4,
        draft_branches: int = 1,
        split_layers: int | None = None,
        split_tokens: int = 512,
        deterministic: bool = False,
        trace: Trace | Callable[[StepTrace], None] | None = None,
        ranks: RankPool | None = None,
        rank_timeout: float = 300.0,
    ) -> None:
        options.require_positive(page_size=page_size, pool_tokens=pool_tokens, window_pool_tokens=window_pool_tokens)
        options.require_positive(max_requests=max_requests or 0, graph_tokens=graph_tokens or 0)
        options.require_positive(step_tokens=step_tokens, state_slots=state_slots)
        options.require_positive(draft_tokens=draft_tokens or 0, draft_branches=draft_branches or 0)
        options.require_seconds(rank_timeout=rank_timeout)
        self.layout, self.device = Layout.parse(layout), options.choose_device(device)
        on_gpu = self.device.type != "cpu"
        backends = options.choose_backends(backend, self.device, deterministic=deterministic)
        page_size = page_size or max(each.preferred_page_size for each in backends)

        config = read_config(locate(path, weights=False))
        self.spec = parse_config(config)
        require_fit(self.layout, self.spec)
        if deterministic:
            options.require_batch_invariant(self.spec)
        drafts = speculate, draft_tokens, draft_branches
        self.speculator, head = choose_speculator(*drafts, self.spec, self.layout, deterministic)
        proposer = self.speculator and self.speculator.proposer
        self.drafter = proposer if isinstance(proposer, Drafter) else None
        if split_layers is not None:
            require_splittable(split_layers, split_tokens, self.layout, draft_model=bool(head))
        saved_dtype = config.get("dtype") or config.get("torch_dtype") or "bf16"
        self.dtype = options.choose_dtype(dtype, saved_dtype if on_gpu else "fp32")
        self.kv_dtype = options.choose_dtype(kv_dtype, self.dtype, for_cache=True)
        self.folder = locate(path, weights=True)
        self.intake = Intake(self.folder, self.spec)
        self.trace, self.deterministic = trace, deterministic
        self.rank_timeout = rank_timeout  # both may be changed between steps
        self.overlap = backends[1].plans_ahead  # with graphs, on a single rank; may be changed between steps

        step_tokens = step_tokens or (8192 if on_gpu else 1024)
        storage = Storage(page_size, self.dtype, self.kv_dtype, self.device, step_tokens)
        limits = pools.Limits(
            step_tokens, max_requests, pool_tokens, window_pool_tokens, state_slots, draft_tokens * bool(speculate)
        )
        setup = Setup(self.folder, config, self.layout, storage, limits, backend, deterministic, graphs, graph_tokens)
        if self.speculator:
            longest = max(graph_tokens, draft_tokens + 1)
            setup = replace(setup, graph_tokens=longest, trees=self.speculator.trees, head=head)
        startup = Startup(setup, self.spec, backends, self.speculator, prefix_cache)
        if self.layout.ranks > 1:
            started = startup.on_ranks(self.stage, ranks, rank_timeout)
        elif split_layers:
            started = startup.alone(partial(self.multiplexer, layers=split_layers, least_tokens=split_tokens))
        else:
            started = startup.alone(Solo)
        self._loop, self.lanes, self.fallbacks, self.graphs = started
        if isinstance(self._loop, Solo):
            self.runner, self.replay = self._loop.rank.runner, self._loop.rank.replay
        else:
            self.transport = self._loop.crew.transport
        self.scheduler, self.cache = self.lanes[0], self.lanes[0].cache
        self._steps = 0
        self._closed = False
        self._outbox: deque[Update] = deque()  # for `step`
        self._inboxes: dict[int, deque[Update]] = {}  # for requests that `generate` or `stream` waits on

    def generate(
        self,
        prompts: str | Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] = _DEFAULTS,
        **changes: Any,
    ) -> list[Completion]:
        """One completion per prompt. Keywords are fields of `SamplingParams`. If a prompt is bad, none is started."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = list(params) if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise BadRequest(f"there are {len(prompts)} prompts but {len(each)} sets of parameters")
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(self._request(prompt, each[index], changes))
            except BadRequest as error:
                raise BadRequest(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
        with closing(self._follow(requests, _Endings())) as updates:
            done = {update.request_id: update.completion for update in updates if update.completion}
        return [done[request.id] for request in requests]

    def logits(self, prompts: Iterable[Prompt]) -> list[Tensor]:
        """For each prompt, float32 [tokens, vocabulary] on the CPU."""
        completions = self.generate(prompts, max_tokens=0, logits_from=0)
        return [completion.logits for completion in completions if completion.logits is not None]

    def stream(
        self, prompt: Prompt, params: SamplingParams = _DEFAULTS, **changes: Any
    ) -> Generator[Update, None, None]:
        """One request's updates as they come. Closing the generator aborts the request."""
        return self._follow([self._request(prompt, params, changes)], deque())

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that `generate` would start from."""
        return self.intake.tokenize(prompt)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int] | ImagePrompt:
        """The prompt for a conversation of {"role": ..., "content": ...} messages."""
        return self.intake.chat(messages)

    def submit(
        self, prompt: Prompt, params: SamplingParams = _DEFAULTS, *, lane: int | None = None, **changes: Any
    ) -> int:
        """Queue a request, and return its id. Its updates come from `step`. `lane` chooses its attention group."""
        if lane is not None and (type(lane) is not int or not 0 <= lane < len(self.lanes)):
            raise BadRequest(f"lane must be from 0 to {len(self.lanes) - 1} in layout {self.layout}, not {lane!r}")
        request = self._request(prompt, params, changes)
        self._enqueue(request, lane)
        return request.id

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do or updates to hand over."""
        return self.lanes.busy or bool(self._outbox)

    @property
    def ranks_interpreted(self) -> bool:
        """Whether one of several ranks has run a kernel in Triton's interpreter. Ask while no step is in flight."""
        return isinstance(self._loop, Pipeline) and self._loop.crew.interpreted

    def step(self) -> list[Update]:
        """Run one batch. If it raises, nothing is lost: the next call tries the same work again."""
        self._advance()
        updates = list(self._outbox)
        self._outbox.clear()
        return updates

    def abort(self, request_id: int) -> Completion | None:
        """End a request now, and return what it has so far. None if it has ended already."""
        in_flight = not self._closed and isinstance(self._loop, Pipeline) and bool(self._loop.flying)
        if (request := self.lanes.remove(request_id, in_flight=in_flight)) is None:
            return None
        update = request.finish("abort")
        if request_id in self._inboxes:
            self._inboxes[request_id].append(update)
        elif self._outbox:
            self._outbox = deque(each for each in self._outbox if each.request_id != request_id)
        return update.completion

    def evict(self, pages: int | None = None) -> int:
        """Drop the oldest `pages` cached pages of each pool, or all that no request holds. Returns how many went."""
        return sum(lane.cache.evict(pages) for lane in self.lanes)

    def rebalance(self) -> None:
        """Before the next step, place the experts anew, by the load that they have had since the last time."""
        if not isinstance(self._loop, Pipeline) or self.layout.ep == 1:
            raise BadOption(f"layout {self.layout} does not spread experts: rebalancing needs ep above 1")
        self._loop.rebalance = True

    def check_integrity(self) -> None:
        """Recount every page. Raises `CacheCorrupt`."""
        for lane in self.lanes:
            check_cache(lane.cache, list(lane.running.values()))

    def stats(self) -> Stats:
        stats = self.lanes.stats(self._steps)
        if self.speculator:
            stats = replace(stats, proposed=self.speculator.proposed, accepted=self.speculator.accepted)
        if self._closed or isinstance(loop := self._loop, Solo):
            return stats
        return replace(stats, sent_bytes=tuple(loop.sent_bytes), placements=dict(loop.placements))

    def close(self) -> None:
        """Abort all requests, and give the memory back."""
        if self._closed:
            return
        for request_id in [request_id for lane in self.lanes for request_id in lane.requests]:
            self.abort(request_id)
        self._closed = True
        if isinstance(self._loop, Pipeline):
            self._loop.close()
            return
        del self.replay, self.runner, self._loop
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise EngineError("the engine is closed")

    @property
    def _tracing(self) -> Trace | None:
        return Trace(self.trace) if callable(self.trace) else self.trace

    def _request(self, prompt: Prompt, params: SamplingParams, changes: dict[str, Any]) -> Request:
        self._require_open()
        if not isinstance(params, SamplingParams):
            raise BadRequest(f"params must be SamplingParams, not {type(params).__name__}")
        return self.intake.request(prompt, params.updated(changes), self.cache)

    def _enqueue(self, request: Request, lane: int | None) -> None:
        (self.lanes if lane is None else self.lanes[lane]).add(request)

    def _follow(self, requests: Sequence[Request], inbox: deque[Update]) -> Generator[Update, None, None]:
        """Run until these requests end. The updates of others wait in their own boxes."""
        for request in requests:
            self._inboxes[request.id] = inbox
            self._enqueue(request, None)
        unfinished = len(requests)
        try:
            while unfinished:
                while not inbox:
                    self._advance()
                update = inbox.popleft()
                unfinished -= update.completion is not None
                yield update
        finally:
            for request in requests:
                del self._inboxes[request.id]
                self.abort(request.id)

    def _on_ranks(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        self._require_open()
        if isinstance(loop := self._loop, Solo):
            return [loop.apply(function, *arguments)]
        self._deliver(loop.drain(self._tracing, self.rank_timeout))
        return loop.crew.call("apply", function, *arguments)

    @without_collections()
    def _advance(self) -> None:
        self._require_open()
        if not self.lanes.busy:
            return
        self._require_memory()
        loop, trace = self._loop, self._tracing
        if self.drafter:
            self.drafter.catch_up(self.lanes, loop.guess, self.on_draft)
        updates = (
            loop.advance(trace, overlap=self.overlap)
            if isinstance(loop, Solo)
            else loop.advance(trace, self.rank_timeout)
        )
        self._steps += 1
        self._deliver(updates)

    def _deliver(self, updates: Iterable[Update]) -> None:
        for update in updates:
            self._inboxes.get(update.request_id, self._outbox).append(update)
