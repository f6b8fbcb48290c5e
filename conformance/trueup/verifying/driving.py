"""Starts the engine, and sends it the workload."""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch

from trueup.budgets.model import Formats
from trueup.draws import Draws
from trueup.dtypes import FP8, canonical
from trueup.errors import CannotRun
from trueup.files import at_home
from trueup.harness.kernel import Breach, Declined, contract_errors
from trueup.harness.subject import Subject
from trueup.harness.targets import load_target, named_options
from trueup.ops import load_operation
from trueup.precision import Precision, parse_precision
from trueup.stand_in import backend_on, stands_in
from trueup.tiny.drafts import add_nextn, write_eagle
from trueup.verifying.drafts import Drafted, Speculation
from trueup.verifying.images import engine_prompt, image_requests
from trueup.verifying.kept_ranks import KeptRanks
from trueup.verifying.plan import TINY, Plan, Stage
from trueup.verifying.scripting import Guessed, Script
from trueup.verifying.workload import LEAST_TOKENS, Request, Transcript, design, step_tokens
from trueup_engine import Completion, Engine, Unsupported
from trueup_engine.backends import backend_names
from trueup_engine.layout import Layout
from trueup_engine.options import choose_backends, choose_device
from trueup_engine.parallel.crews import under_torchrun
from trueup_engine.speculation.heads import NEXTN_FAMILIES

MOST_TOKENS = 32_768
MOST_LOAD = 64
_ROOM = 16  # of the context, for decoding
_DRAFTED = 7  # further tokens of each request, when there are drafts


@dataclass(frozen=True)
class Driver:
    plan: Plan
    model: str | Path
    backend: Any  # as `Engine` takes it
    precision: Precision
    make_engine: Callable[..., Engine]
    page_size: int
    lanes: tuple[int | None, ...] = ()  # of each request, if the plan has loads
    speculate: str | Path | None = None  # as `Engine` takes it
    _rehearsed: dict[str, dict[tuple[int, ...], list[int]]] = field(default_factory=dict)  # each run's plain outputs

    @classmethod
    def of(cls, plan: Plan, model: str | Path, make_engine: Callable[..., Engine]) -> "Driver":
        if (
            (plan.page_size is not None and plan.page_size < 1)
            or plan.seed < 0
            or not LEAST_TOKENS <= plan.tokens <= MOST_TOKENS
        ):
            raise CannotRun(
                f"tokens must be from {LEAST_TOKENS} to {MOST_TOKENS}, the page size positive and the seed not negative"
            )
        backend: Any = plan.backend
        if backend and ":" in backend:
            backend = load_target(Subject(backend, directory=plan.directory))
            named_options(backend, load_operation("attention"), str(plan.backend))
        elif stands_in(backend, plan.device):
            backend = backend_on(backend, "cpu")
        # Loading a named backend says so if it is not installed.
        function = load_target(Subject(backend)) if backend in backend_names() else backend
        page_size = plan.page_size or choose_backends(backend, choose_device(plan.device))[0].preferred_page_size
        declared = parse_precision(plan.precision) | parse_precision(getattr(function, "precision", ()))
        if (ranks := Layout.parse(plan.layout).ranks) > 1 and make_engine is Engine and not under_torchrun():
            make_engine = KeptRanks(ranks).engine
        return cls(plan, model, backend, declared, make_engine, page_size, _lanes(plan), proposer(plan, model))

    @property
    def _longest(self) -> int:
        return max(self.plan.tokens, self.page_size + _ROOM // 2)

    def open(self, dtype: str | None, kv_dtype: str | None, **changes: Any) -> Engine:
        """`changes` replace arguments of `Engine`."""
        plan = self.plan
        dtype, kv_dtype = (canonical(name) if name and name.lower() != "auto" else None for name in (dtype, kv_dtype))
        if dtype in ("fp8", *FP8):
            dtype, kv_dtype = "bf16", kv_dtype or dtype
        room = self._longest + 10 * max(self.page_size, _ROOM)
        drafts = {"speculate": self.speculate, "draft_tokens": plan.draft_tokens, "draft_branches": plan.draft_branches}
        room += 6 * (_ROOM + self.page_size + plan.draft_tokens) if self.speculate else 0
        options = {
            "device": plan.device,
            "dtype": dtype,
            "kv_dtype": kv_dtype,
            "backend": self.backend,
            "layout": plan.layout,
            "page_size": self.page_size,
            "pool_tokens": room * (1 + len(self.lanes) // 3),  # so that nobody is preempted
            "step_tokens": step_tokens(self._longest),
            "graphs": plan.device == "cpu" or None,  # on a GPU they are on if the backend can be captured
        }
        try:
            engine = self.make_engine(self.model, **options | (drafts if self.speculate else {}) | changes)
        except (Unsupported, torch.OutOfMemoryError) as error:
            raise Declined(str(error)) from None
        if 0 < len(engine.fallbacks) == engine.spec.attention_layers:  # a pass would then be the torch backend's
            engine.close()
            raise Declined(f"backend {plan.backend} can run no layer: {next(iter(engine.fallbacks.values()))}")
        return engine

    def formats(self, engine: Engine) -> Formats:
        return Formats(canonical(str(engine.dtype)), canonical(str(engine.kv_dtype)), self.precision)

    def longest_prompt(self, engine: Engine) -> int:
        longest = min(self._longest, engine.spec.context_length - _ROOM)
        if longest < (least := max(LEAST_TOKENS, self.page_size + 3)):
            raise CannotRun(
                f"a context of {engine.spec.context_length} tokens is too short: "
                f"with pages of {self.page_size}, the checks need {least + _ROOM}"
            )
        return longest

    def workload(self, engine: Engine, activity: str) -> tuple[Request, ...]:
        """Each run has the same shapes and its own tokens, so what an earlier one left in memory is never right."""
        codec = engine.intake.codec
        encode = (lambda text: codec.tokenizer.encode(text).ids) if codec else None
        draws = Draws(self.plan.seed, activity)
        sizes = engine.spec.vocab_size, encode, self.longest_prompt(engine), self.page_size

        def designed() -> tuple[Request, ...]:
            return design(*sizes, draws, engine.spec) + image_requests(engine.spec, *sizes[2:], draws)

        if not self.lanes:
            return designed()
        rounds = (replace(each, name=f"{each.name} of round {turn}") for turn in count() for each in designed())
        return tuple(islice(rounds, len(self.lanes)))

    def send(
        self, engine: Engine, activity: str, *, as_traced: bool = False
    ) -> Generator[Stage, None, dict[int, Transcript]]:
        """By request id. Yields before each step. Raises `Declined` or `Breach` if a step raises.

        `as_traced` keeps to the batches of a traced run, in which no step starts early. One that did would leave out
        a request that arrives meanwhile, and would plan a draft's attention for other lengths.
        """
        requests = self.workload(engine, activity)
        if not self.speculate:
            done = yield from self._serve(engine, requests, activity, as_traced)
            return {key: transcript_of(*each) for key, each in done.items()}
        requests = tuple(replace(each, new_tokens=min(each.new_tokens + _DRAFTED, _ROOM)) for each in requests)
        if activity not in self._rehearsed:
            trace, engine.trace = engine.trace, None
            Script(engine, self.plan.draft_branches, {})
            done = yield from self._serve(engine, list(map(_retouched, requests)), f"the rehearsal of {activity}")
            self._rehearsed[activity] = {tuple(each.prompt_token_ids): each.token_ids for _, each in done.values()}
            engine.trace = trace
        script = Script(engine, self.plan.draft_branches, self._rehearsed[activity])
        done = yield from self._serve(engine, requests, activity, as_traced)
        return {key: self.drafted(transcript_of(*each), script.guessed[key]) for key, each in done.items()}

    def drafted(self, transcript: Transcript, guessed: Guessed) -> Transcript:
        source = None if self.speculate == "ngram" else self.speculate
        return Drafted(**vars(transcript), speculation=Speculation(source, self.plan.draft_branches, guessed))

    def _serve(
        self, engine: Engine, requests: Sequence[Request], activity: str, as_traced: bool = False
    ) -> Generator[Stage, None, dict[int, tuple[Request, Completion]]]:
        # Vendor libraries compile for minutes on a first call.
        patience = max(30.0, 5.0 * len(engine.spec.layers)) if engine.device.type == "cpu" else 300.0
        engine.evict()
        if engine.layout.ranks > 1:  # the engine can say which rank has stalled, so it must give up first
            engine.rank_timeout, patience = patience * engine.layout.ranks, (patience + 10) * engine.layout.ranks
        sent: dict[int, Request] = {}
        done: dict[int, Completion] = {}
        most_steps = sum(request.arrival + len(request.prompt) + request.new_tokens for request in requests)
        for step in range(most_steps):
            for index, request in enumerate(requests):
                if request.arrival == step:
                    settings: dict[str, Any] = {"max_tokens": request.new_tokens, "logits_from": request.scored_from}
                    settings |= {"temperature": 1.0, "seed": self.plan.seed % 2**32 << 8 | index, "ignore_eos": True}
                    settings |= {"lane": self.lanes[index]} if self.lanes else {}
                    sent[engine.submit(engine_prompt(request.prompt, request.images), **settings)] = request
            yield Stage(f"step {step} of {activity}", patience)
            overlap, arrives = engine.overlap, any(request.arrival == step + 1 for request in requests)
            engine.overlap = overlap and not (as_traced and (arrives or self.speculate))
            with contract_errors():
                done |= {update.request_id: update.completion for update in engine.step() if update.completion}
            engine.overlap = overlap
            if len(done) == len(requests):
                return {key: (request, done[key]) for key, request in sent.items()}
        raise Breach("hang", f"has not finished {len(requests)} short requests after {most_steps} steps")


def proposer(plan: Plan, model: str | Path) -> str | Path | None:
    """A tiny checkpoint gets its draft model here."""
    if plan.speculate is None:
        return None
    word, tiny = plan.speculate.strip().lower(), plan.model.startswith(TINY)
    if word.startswith(TINY):
        if not tiny:
            raise CannotRun(f"the draft {word} needs a tiny model, such as {TINY}llama")
        return write_eagle(word.removeprefix(TINY), Path(model), Path(model, "draft"), plan.seed)
    if word == "nextn" and tiny and (family := plan.model.removeprefix(TINY).lower()) in NEXTN_FAMILIES:
        add_nextn(family, Path(model), plan.seed)
    if word in ("ngram", "nextn"):
        return word
    if not word:
        raise CannotRun("speculate must be ngram, nextn or an EAGLE checkpoint")
    folder = Path(plan.directory, at_home(plan.speculate))
    return folder if folder.exists() else plan.speculate


def _retouched(request: Request) -> Request:
    """With images that differ in their last bits. The engine keeps what it has encoded, and would skip its tower."""
    images = tuple(replace(each, patches=each.patches * (1 + 2**-20)) for each in request.images)
    return replace(request, images=images)


def _lanes(plan: Plan) -> tuple[int, ...]:
    if not plan.loads:
        return ()
    groups, loads = Layout.parse(plan.layout).dp, re.split(r"\s*,\s*", plan.loads.strip())
    if (
        len(loads) != groups
        or not all(re.fullmatch("[0-9]{1,2}", load) for load in loads)
        or not 0 < sum(map(int, loads)) <= MOST_LOAD
    ):
        raise CannotRun(f"loads needs a count for each of the {groups} attention groups, with 1 to {MOST_LOAD} in all")
    return tuple(lane for lane, load in enumerate(loads) for _ in range(int(load)))


def transcript_of(request: Request, completion: Completion) -> Transcript:
    assert completion.logits is not None
    prompt, output = completion.prompt_token_ids, completion.token_ids
    fed = output if completion.finish_reason == "error" else output[:-1]
    logits = completion.logits.numpy()
    return Transcript(request.name, prompt + fed, logits, len(prompt), completion.cached_tokens, images=request.images)
