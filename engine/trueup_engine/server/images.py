"""From OpenAI's messages to the engine's, with each image as the bytes of its file."""

import asyncio
import base64
from typing import Any
from urllib.parse import unquote

import aiohttp
from yarl import URL

from trueup_engine.server.replies import ApiError
from trueup_engine.server.schema import ImagePart, Message, TextPart
from trueup_engine.server.settings import MOST_IMAGES, Settings, web_url

_MOST_REDIRECTS = 3


async def conversation(messages: list[Message], settings: Settings) -> list[dict[str, Any]]:
    count = sum(isinstance(part, ImagePart) for message in messages for part in message.content)
    if count > MOST_IMAGES:
        raise _bad(f"there are {count} images, above the limit of {MOST_IMAGES}")
    room = settings.max_image_bytes
    deadline = asyncio.get_running_loop().time() + settings.image_seconds
    turns = []
    for message in messages:
        parts: list[dict[str, Any]] = []
        for part in message.content:
            if isinstance(part, TextPart):
                parts.append({"type": "text", "text": part.text})
                continue
            url = part.image_url.url
            image = _inline(url) if url[:5].lower() == "data:" else await _fetch(url, room, deadline, settings)
            room -= len(image)
            if room < 0:
                raise ApiError(413, f"the images are above the limit of {settings.max_image_bytes} bytes", "too_large")
            parts.append({"type": "image", "image": image})
        # The templates of text-only models take no lists.
        content = "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
        turn = {"role": "system" if message.role == "developer" else message.role, "content": content}
        turns.append(turn | {"name": message.name} if message.name else turn)
    return turns


def _inline(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise _bad("an image's data: URL must look like data:image/png;base64,...")
    try:
        return base64.b64decode("".join(unquote(payload).split()), validate=True)
    except ValueError as error:
        raise _bad(f"an image's data: URL is not valid base64: {error}") from None


async def _fetch(address: str, room: int, deadline: float, settings: Settings) -> bytes:
    """Stops reading as soon as it has more than `room` bytes."""
    url = web_url(address)
    if url is None or _origin(url) not in {_origin(URL(each)) for each in settings.image_origins}:
        raise _bad(
            f"this server does not fetch {address[:200]!r}: send the image as a data: URL, "
            "or start the server with --allow-images-from ORIGIN"
        )
    session = aiohttp.ClientSession(auto_decompress=False, headers={"Accept-Encoding": "identity"})
    try:
        async with session, asyncio.timeout_at(deadline):
            return await _download(session, url, room)
    except TimeoutError:
        raise _bad(f"the images did not arrive within {settings.image_seconds:g} s") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise _bad(f"cannot fetch {address[:200]!r}: {type(error).__name__}") from None


async def _download(session: aiohttp.ClientSession, first: URL, room: int) -> bytes:
    url = first
    for _ in range(_MOST_REDIRECTS + 1):
        async with session.get(url, allow_redirects=False) as response:
            if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                url = url.join(URL(response.headers["Location"]))
                if _origin(url) != _origin(first):
                    raise _bad(f"{str(first)[:200]!r} redirects to another origin")
                continue
            if response.status != 200:
                raise _bad(f"{str(first)[:200]!r} answered with status {response.status}")
            image = bytearray()
            while len(image) <= room and (chunk := await response.content.readany()):
                image += chunk
            return bytes(image)
    raise _bad(f"{str(first)[:200]!r} redirects more than {_MOST_REDIRECTS} times")


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.raw_host, url.port


def _bad(message: str) -> ApiError:
    return ApiError(400, message, "invalid_image", "messages")
