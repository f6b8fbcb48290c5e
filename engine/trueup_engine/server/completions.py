"""One completion request, from its first byte to its last."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from trueup_engine import BadRequest, Engine
from trueup_engine.server.driver import Driver, refusal
from trueup_engine.server.formats import ChatFormat, Format, TextFormat, event
from trueup_engine.server.images import conversation
from trueup_engine.server.jobs import Job, Work
from trueup_engine.server.replies import ApiError, json_reply
from trueup_engine.server.schema import Body, ChatBody, TextBody, parse
from trueup_engine.server.settings import MOST_PROMPT_SCORES, Settings
from trueup_engine.server.spelling import Spelling

_CLIENT_LEFT = 499
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def require_model(name: str | None, settings: Settings, engine: Engine) -> None:
    if name not in (None, settings.model_name, *engine.adapters):
        message = f"the model {name!r:.200} is not served here; {settings.model_name!r} is"
        raise ApiError(404, message, "model_not_found", "model")


@dataclass(frozen=True)
class Completions:
    """An ASGI endpoint. Starlette's own responses would not notice that the client of a whole reply has left."""

    kind: type[Body]
    driver: Driver
    settings: Settings
    spelling: Spelling
    _decoder: ThreadPoolExecutor = field(default_factory=partial(ThreadPoolExecutor, 1, "images"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 500
        try:
            self.driver.require_room(1)
            body = parse(self.kind, await self._read(Request(scope, receive)))
            answer = asyncio.ensure_future(self._answer(body, scope, receive, send))
            # After the body, the only message left to receive is the disconnect.
            departure = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
                status = answer.result() if answer.done() else _CLIENT_LEFT
            finally:
                answer.cancel()
                departure.cancel()
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except ApiError as error:
            status = error.status
            await error.reply()(scope, receive, send)
        finally:
            self.driver.metrics.replies.labels(status).inc()

    async def _read(self, request: Request) -> bytearray:
        # A web page can post any other type to a loopback server without asking first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the Content-Type must be application/json", "unsupported_media_type")
        limit, raw = self.settings.max_body_bytes, bytearray()
        size = int(request.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(self.settings.body_seconds):
                chunks = request.stream()
                while max(size, len(raw)) <= limit:
                    if (chunk := await anext(chunks, None)) is None:
                        return raw
                    raw += chunk
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {self.settings.body_seconds:g} s", "timeout") from None
        raise ApiError(413, f"the body is above the limit of {limit} bytes", "too_large")

    async def _answer(self, body: Body, scope: Scope, receive: Receive, send: Send) -> int:
        reply, job = await self._plan(body)
        self.driver.submit(job)
        try:
            if body.stream:
                return await _stream(job, reply, send)
            while job.unfinished:
                reply.take(await job.news())
            # A scored prompt can take seconds to write, which other streams should not wait for.
            whole = await asyncio.to_thread(reply.whole) if body.scores_prompt else reply.whole()
            await json_reply(whole)(scope, receive, send)
            return 200
        finally:
            if job.unfinished:
                self.driver.cancel(job)

    async def _plan(self, body: Body) -> tuple[Format, Job]:
        settings = self.settings
        require_model(body.model, settings, self.driver.engine)
        name = body.model or settings.model_name
        adapter = None if name == settings.model_name else name
        if body.widest > settings.max_logprobs:
            message = f"{body.widest} alternatives per token are above the limit of {settings.max_logprobs}"
            raise ApiError(400, message, "invalid_value", "logprobs")
        choices = body.n * (len(body.prompt) if isinstance(body, TextBody) else 1)
        if choices > settings.max_queue:  # no 429, since trying again cannot help
            raise ApiError(400, f"{choices} choices are above the queue's limit of {settings.max_queue}", "too_many")
        reply: Format
        if isinstance(body, TextBody):
            reply, prompts = TextFormat(body, name, self.spelling), partial(_tokenized, body.prompt)
        else:
            assert isinstance(body, ChatBody)
            turns = await conversation(body.messages, settings)
            reply, prompts = ChatFormat(body, name, self.spelling), partial(_templated, turns)
            if any(isinstance(turn["content"], list) for turn in turns):
                prompts = partial(_ready, await self._with_images(turns))
        return reply, Job(partial(_prepare, reply, prompts, adapter), choices, body.stream)

    async def _with_images(self, turns: list[Any]) -> list[Any]:
        """Decoding a photo takes as long as many steps, so it has a thread of its own. `chat_prompt` keeps no state."""
        try:
            return await asyncio.wrap_future(self._decoder.submit(_templated, turns, self.driver.engine))
        except Exception as error:
            raise refusal(error) from None


async def _stream(job: Job, reply: Format, send: Send) -> int:
    news = await job.news()  # a refusal still gets its own status
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while job.unfinished:
            if events := reply.events(news):
                await send({"type": "http.response.body", "body": events, "more_body": True})
            news = await job.news()
        last, status = reply.events(news) + reply.ending(), 200
    except ApiError as error:
        last, status = event(error.body()), error.status
    await send({"type": "http.response.body", "body": last})
    return status


def _tokenized(prompts: list[Any], engine: Engine) -> list[Any]:
    tokenized = []
    for index, prompt in enumerate(prompts):
        try:
            tokenized.append(engine.tokenize(prompt))
        except BadRequest as error:
            raise BadRequest(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
    return tokenized


def _templated(turns: list[Any], engine: Engine) -> list[Any]:
    return [engine.chat_prompt(turns)]


def _ready(prompts: list[Any], engine: Engine) -> list[Any]:
    return prompts


def _prepare(reply: Format, make_prompts: Callable[[Engine], list[Any]], adapter: str | None, engine: Engine) -> Work:
    body = reply.body
    params = [body.sampling(choice, adapter) for choice in range(body.n)]
    prompts = make_prompts(engine)
    if body.scores_prompt or body.return_token_ids:
        reply.prompt_ids = [engine.tokenize(prompt) for prompt in prompts]
    scores = sum(map(len, reply.prompt_ids)) * body.n * (body.widest + 1)
    if body.scores_prompt and scores > MOST_PROMPT_SCORES:
        raise BadRequest(f"{scores} log-probabilities of the prompt are above the limit of {MOST_PROMPT_SCORES}")
    return [(prompt, each) for prompt in prompts for each in params]
