import os
import sys
from ipaddress import ip_address
from typing import Annotated

from typer import Argument, Option

from trueup.cli._engine_options import EngineOptions, with_engine_options
from trueup.errors import CannotRun

_KEY_VARIABLE = "TRUEUP_API_KEY"


@with_engine_options
def command(
    model: Annotated[str, Argument(help="A checkpoint folder, a Hugging Face name, or tiny:FAMILY.")],
    options: EngineOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    model_name: Annotated[str | None, Option(help="The name that clients ask for. Default: MODEL.")] = None,
    adapter: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="Also serve this LoRA adapter, as a model; may be repeated.")
    ] = None,
    api_key: Annotated[str | None, Option(help=f"Default: ${_KEY_VARIABLE}, which other users cannot see.")] = None,
    max_body_bytes: Annotated[int | None, Option(help="Larger requests get 413. Default: 16 MiB.")] = None,
    max_queue: Annotated[int | None, Option(help="Choices that may wait; more get 429. Default: 1024.")] = None,
    max_logprobs: Annotated[int | None, Option(help="The most alternatives per token. Default: 20.")] = None,
    allow_images_from: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Fetch images from here, as https://host; may be repeated.")
    ] = None,
    max_image_bytes: Annotated[int | None, Option(help="For all images of a request. Default: 16 MiB.")] = None,
    drain_seconds: Annotated[float | None, Option(help="How long open requests get at shutdown. Default: 30.")] = None,
) -> None:
    """Serve a model through OpenAI's HTTP API."""
    from trueup_engine import BadOption

    try:
        from trueup_engine.server import Settings, listen, serve, url_of
    except ModuleNotFoundError as error:
        raise CannotRun(f"serving needs {error.name}: pip install 'trueup[serve]'") from error

    adapters = [each.partition("=")[::2] for each in adapter or ()]
    names = [model_name or model, *(name for name, _ in adapters)]
    if not all(map(all, adapters)) or len(set(names)) < len(names):
        raise CannotRun("--adapter takes NAME=PATH, with a name that neither the model nor another adapter has")
    # Not typer's `envvar`, which takes an empty key for none and would leave the server open.
    key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    chosen = {
        "model_name": model_name or model,
        "api_key": key and key.strip(),  # one from a file ends in a newline
        "max_body_bytes": max_body_bytes,
        "max_queue": max_queue,
        "max_logprobs": max_logprobs,
        "image_origins": allow_images_from,
        "max_image_bytes": max_image_bytes,
        "drain_seconds": drain_seconds,
    }
    try:  # before the model, which may take minutes to load
        settings = Settings(**{name: value for name, value in chosen.items() if value is not None})  # type: ignore[arg-type]
        listener = listen(host, port)
    except BadOption as error:
        raise CannotRun(str(error)) from error
    if not settings.api_key and not ip_address(listener.getsockname()[0]).is_loopback:
        print(f"trueup: anybody who can reach this address may use it; set {_KEY_VARIABLE}", file=sys.stderr)
    with listener, options.open(model) as engine:
        for name, path in adapters:
            engine.load_adapter(name, path)
        print(f"Serving {settings.model_name} at {url_of(listener)}/v1", flush=True)
        serve(engine, listener, settings)
