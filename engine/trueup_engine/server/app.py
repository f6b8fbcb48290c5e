"""The routes, and the key that guards them."""

import asyncio
import hmac
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from trueup_engine import BadOption, Engine
from trueup_engine.server.completions import Completions, require_model
from trueup_engine.server.driver import Driver
from trueup_engine.server.replies import ApiError, json_reply
from trueup_engine.server.schema import ChatBody, TextBody
from trueup_engine.server.settings import Settings
from trueup_engine.server.spelling import Spelling


def create_app(engine: Engine, settings: Settings | None = None) -> FastAPI:
    """For any ASGI server. During the app's lifespan a thread of its own calls the engine, and nobody else may."""
    settings = settings or Settings()
    driver = Driver(engine, settings.max_queue)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        thread = threading.Thread(target=driver.run, name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            driver.stop()
            await asyncio.to_thread(thread.join)

    return build_app(driver, settings, lifespan)


def build_app(driver: Driver, settings: Settings, lifespan: Any = None) -> FastAPI:
    """The caller sees to it that the driver runs."""
    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    spelling = Spelling(driver.engine.folder)
    card = {"id": settings.model_name, "object": "model", "created": int(time.time()), "owned_by": "trueup"}
    card["max_model_len"] = driver.engine.spec.context_length
    cards = {name: card | {"id": name, "parent": settings.model_name} for name in driver.engine.adapters}
    if settings.model_name in cards:
        raise BadOption(f"an adapter has the model's own name, {settings.model_name!r}")

    for path, kind in (("/v1/completions", TextBody), ("/v1/chat/completions", ChatBody)):
        endpoint: Any = Completions(kind, driver, settings, spelling)
        app.add_route(path, endpoint, methods=["POST"])

    @app.get("/v1/models")
    async def models() -> Response:
        return json_reply({"object": "list", "data": [card, *cards.values()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        require_model(name, settings, driver.engine)
        return json_reply(cards.get(name, card))

    @app.get("/health")
    async def health() -> Response:
        error = driver.unavailable  # its message stays behind the key
        return json_reply({"status": error.code}, 503) if error else json_reply({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(driver.metrics.render(driver.stats, not driver.unavailable), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return error.reply()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']!r:.200}"
        return json_reply(ApiError(error.status_code, message).body(), error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def crashed(_: Request, error: Exception) -> Response:
        return ApiError(500, f"the server failed with {type(error).__name__}; its log has the cause").reply()

    if settings.api_key:
        app.add_middleware(_RequireKey, key=settings.api_key)
    return app


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._key)):
                app = ApiError(401, "the API key is missing or wrong", "invalid_api_key").reply()
        await app(scope, receive, send)
