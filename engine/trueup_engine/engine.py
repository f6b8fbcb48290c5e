"""The engine's public face."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from trueup_engine import options, pools
from trueup_engine.backends.base import Backend
from trueup_engine.backends.fallback import cover, describe_fallback
from trueup_engine.cache.integrity import check_cache
from trueup_engine.cache.manager import CacheManager
from trueup_engine.checkpoint import TensorFiles, locate, read_json
from trueup_engine.errors import BadOption, BadRequest, EngineError, Unsupported
from trueup_engine.families import parse_config
from trueup_engine.intake import Intake, Prompt
from trueup_engine.mesh import Mesh
from trueup_engine.model import Model
from trueup_engine.ops import invariant, portable
from trueup_engine.ops.packing import pack_weight
from trueup_engine.options import BackendChoice
from trueup_engine.overlap import HeadStart
from trueup_engine.params import SamplingParams
from trueup_engine.replay import Replay
from trueup_engine.replayed_draws import ReplayedDraws
from trueup_engine.request import Completion, Request, Update
from trueup_engine.runner import Runner
from trueup_engine.sampling import Reading, read_out
from trueup_engine.scheduler import Scheduler
from trueup_engine.spec import PartSpec, Storage
from trueup_engine.step import Step
from trueup_engine.trace import Recorder, StepTrace, Trace
from trueup_engine.weights import Weights

_DEFAULTS = SamplingParams()


@dataclass(frozen=True)
class PoolStats:
    pages: int
    held: int  # by running requests
    cached: int  # only by the prefix cache


@dataclass(frozen=True)
class Stats:
    steps: int
    running: int
    waiting: int
    preemptions: int
    pools: dict[str, PoolStats]  # "full", "window128", "recurrent", ...


class Engine:
    """Serves one model. docs/engine.md describes the arguments. Call it from one thread at a time."""

    def __init__(
        self,
        path: str | Path,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        kv_dtype: str | torch.dtype | None = None,
        backend: BackendChoice | tuple[BackendChoice, BackendChoice] = None,
        layout: str | None = None,
        page_size: int | None = None,
        speculate: str | None = None,
        *,
        pool_tokens: int | None = None,
        window_pool_tokens: int | None = None,
        state_slots: int | None = None,
        step_tokens: int | None = None,
        max_requests: int = 256,
        prefix_cache: bool = True,
        graphs: bool | None = None,
        graph_tokens: int = 1,
        deterministic: bool = False,
        trace: Trace | Callable[[StepTrace], None] | None = None,
    ) -> None:
        if speculate is not None:
            raise BadOption(f"speculate={speculate!r}: speculative decoding is not implemented")
        options.require_positive(page_size=page_size, pool_tokens=pool_tokens, window_pool_tokens=window_pool_tokens)
        options.require_positive(
            max_requests=max_requests or 0,
            graph_tokens=graph_tokens or 0,
            step_tokens=step_tokens,
            state_slots=state_slots,
        )
        self.device = options.choose_device(device)
        on_gpu = self.device.type != "cpu"
        backends = options.choose_backends(backend, self.device, deterministic=deterministic)
        page_size = page_size or max(each.preferred_page_size for each in backends)

        config = read_json(locate(path, weights=False) / "config.json")
        self.spec = parse_config(config)
        self.mesh = Mesh.from_layout(layout, len(self.spec.layers), self.device.type)
        saved_dtype = config.get("dtype") or config.get("torch_dtype") or "bf16"
        self.dtype = options.choose_dtype(dtype or (saved_dtype if on_gpu else "fp32"))
        self.kv_dtype = options.choose_dtype(kv_dtype or self.dtype, for_cache=True)
        self.fallbacks: dict[int, str] = {}  # the layers that a backend declined, and why
        if deterministic:
            options.require_batch_invariant(self.spec)
        step_tokens = step_tokens or (8192 if on_gpu else 1024)
        storage = Storage(page_size, self.dtype, self.kv_dtype, self.device, step_tokens)
        mixers = {layer: mixer for layer in self.mesh.layers if (mixer := self.spec.layers[layer].mixer)}
        backends = self._with_fallbacks(backends, mixers, storage)
        if deterministic and self.fallbacks:
            raise Unsupported(f"deterministic mode cannot fall back on torch: {next(iter(self.fallbacks.values()))}")
        if graphs and on_gpu and not backends[1].capturable:
            name = "torch" if self.fallbacks else backends[1].name
            raise BadOption(f"graphs cannot be used: backend {name} cannot be captured")
        self.folder = locate(path, weights=True)
        self.intake = Intake(self.folder, self.spec)
        self.trace = trace

        # Only the two portable `linear`s are known to read packed weights.
        packable = all(each.ops.linear in (portable.linear, invariant.linear) for each in backends)
        files = TensorFiles(self.folder, self.device, self.dtype)
        model = Model(Weights(files, self.spec, storage, pack_weight if packable else lambda weight: weight), self.mesh)
        limits = pools.Limits(step_tokens, max_requests, pool_tokens, window_pool_tokens, state_slots)
        sizes = pools.choose_sizes(self.spec, mixers.values(), storage, limits)
        self.cache = CacheManager(sizes.pages, page_size, prefix_cache=prefix_cache, state_slots=sizes.states)
        self.scheduler = Scheduler(self.cache, step_tokens, max_requests)
        self.runner = Runner(model, mixers, backends, sizes)
        graphs = on_gpu and backends[1].capturable if graphs is None else graphs
        self.replay = Replay(self.runner, graph_tokens) if graphs else None
        self.overlap = backends[1].plans_ahead  # with graphs; may be changed between steps

        self._draws = ReplayedDraws(self.runner, self.replay.graphs) if self.replay else None
        self._head_start: HeadStart | None = None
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
        with closing(self._follow(requests)) as updates:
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
        return self._follow([self._request(prompt, params, changes)])

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that `generate` would start from."""
        return self.intake.tokenize(prompt)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The prompt for a conversation of {"role": ..., "content": ...} messages."""
        return self.intake.chat(messages)

    def submit(self, prompt: Prompt, params: SamplingParams = _DEFAULTS, **changes: Any) -> int:
        """Queue a request, and return its id. Its updates come from `step`."""
        request = self._request(prompt, params, changes)
        self.scheduler.add(request)
        return request.id

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do or updates to hand over."""
        return bool(self.scheduler.requests or self._outbox)

    def step(self) -> list[Update]:
        """Run one batch. If it raises, nothing is lost: the next call tries the same work again."""
        self._advance()
        updates = list(self._outbox)
        self._outbox.clear()
        return updates

    def abort(self, request_id: int) -> Completion | None:
        """End a request now, and return what it has so far. None if it has ended already."""
        if request_id not in self.scheduler.requests:
            return None
        update = self.scheduler.remove(request_id).finish("abort")
        if request_id in self._inboxes:
            self._inboxes[request_id].append(update)
        elif self._outbox:
            self._outbox = deque(each for each in self._outbox if each.request_id != request_id)
        return update.completion

    def evict(self, pages: int | None = None) -> int:
        """Drop the oldest `pages` cached pages of each pool, or all that no request holds. Returns how many went."""
        return self.cache.evict(pages)

    def check_integrity(self) -> None:
        """Recount every page. Raises `CacheCorrupt`."""
        check_cache(self.cache, list(self.scheduler.running.values()))

    def stats(self) -> Stats:
        scheduler = self.scheduler
        usage = {pool.name: PoolStats(pool.capacity, len(pool.holders), len(pool.idle)) for pool in self.cache.pools}
        return Stats(self._steps, len(scheduler.running), len(scheduler.waiting), scheduler.preemptions, usage)

    def close(self) -> None:
        """Abort all requests, and give the memory back."""
        if self._closed:
            return
        for request_id in list(self.scheduler.requests):
            self.abort(request_id)
        self._closed = True
        del self.replay, self.runner, self._draws, self._head_start
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _with_fallbacks(
        self, backends: tuple[Backend, Backend], mixers: Mapping[int, PartSpec], storage: Storage
    ) -> tuple[Backend, Backend]:
        specs = {layer: asked for layer, mixer in mixers.items() if (asked := mixer.attention_specs(storage))}
        covering = {}
        for backend in dict.fromkeys(backends):
            covering[backend], declined = cover(backend, specs)
            if declined:
                self.fallbacks |= declined
                logging.getLogger(__package__).warning(describe_fallback(backend.name, declined, len(specs)))
        return covering[backends[0]], covering[backends[1]]

    def _request(self, prompt: Prompt, params: SamplingParams, changes: dict[str, Any]) -> Request:
        if self._closed:
            raise EngineError("the engine is closed")
        if not isinstance(params, SamplingParams):
            raise BadRequest(f"params must be SamplingParams, not {type(params).__name__}")
        return self.intake.request(prompt, params.updated(changes), self.cache)

    def _follow(self, requests: Sequence[Request]) -> Generator[Update, None, None]:
        """Run until these requests end. The updates of others wait in their own boxes."""
        inbox: deque[Update] = deque()
        for request in requests:
            self._inboxes[request.id] = inbox
            self.scheduler.add(request)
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

    def _advance(self) -> None:
        if self._closed:
            raise EngineError("the engine is closed")
        if not self.scheduler.requests:
            return
        step = self.scheduler.schedule()
        started, self._head_start = self._head_start, None
        if started:
            started.write_off(self.scheduler)
        trace = Trace(self.trace) if callable(self.trace) else self.trace
        record = Recorder(step, trace.layers) if trace else None
        requests = [self.scheduler.requests[request_id] for request_id in step.request_ids]
        with torch.inference_mode(), self._on_device():
            for group in self.cache.groups:
                if group.to_clear:
                    self.runner.clear(group.retention, group.to_clear)
                    group.to_clear.clear()
            hidden = started.hidden_for(step) if started and not trace else None
            if hidden is None:
                hidden = (self.replay or self.runner).hidden(step, record)
            reading = self._read_out(step, hidden, requests, record)
            if self.overlap and self.replay and not trace and reading.tokens is not None:
                self._head_start = HeadStart.after(step, reading.tokens, self.scheduler, self.replay)
            outcomes, overflowed = reading.wait()
            for request_id in overflowed:
                self.cache.spoil(self.scheduler.running[request_id])
        if trace and record:
            trace.callback(StepTrace(self._steps, self.mesh.rank, step, record.records))
        self._steps += 1
        for update in self.scheduler.commit(step, outcomes):
            self._inboxes.get(update.request_id, self._outbox).append(update)

    def _read_out(self, step: Step, hidden: Tensor, requests: Sequence[Request], record: Recorder | None) -> Reading:
        if self.overlap and self._draws and not record and (reading := self._draws.read_out(step, hidden, requests)):
            return reading
        return read_out(
            self.runner.logits(step, hidden, record), hidden, step, requests, self.runner.backend_for(step).ops
        )

    def _on_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.device.type == "cpu" else torch.get_device_module(self.device).device(self.device)
