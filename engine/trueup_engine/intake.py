"""Checks a prompt and its parameters, and makes a request of them."""

import itertools
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trueup_engine.cache.manager import CacheManager
from trueup_engine.chats import Chats
from trueup_engine.checkpoint import end_tokens
from trueup_engine.errors import BadRequest
from trueup_engine.images import ImagePrompt, Media
from trueup_engine.params import SamplingParams
from trueup_engine.request import Request
from trueup_engine.spec import ModelSpec
from trueup_engine.text import TextCodec, TextStream

Prompt = str | Sequence[int] | np.ndarray | Tensor | ImagePrompt


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | Tensor) else value


class Seat(NamedTuple):
    """A loaded adapter."""

    slot: int
    digest: bytes


class Intake:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.spec = spec
        self.codec = TextCodec(folder) if os.path.lexists(folder / "tokenizer.json") else None
        self._chats = Chats(folder, spec, self.codec) if self.codec else None
        self.end_tokens = end_tokens(folder)
        self.adapters: dict[str, Seat] = {}
        self._ids = itertools.count()

    def request(self, prompt: Prompt, params: SamplingParams, cache: CacheManager) -> Request:
        tokens = self.tokenize(prompt)
        stop_tokens = frozenset(self._checked_ids(params.stop_token_ids, "stop_token_ids"))
        if params.top_logprobs > self.spec.vocab_size:
            raise BadRequest(f"top_logprobs is {params.top_logprobs}, above the vocabulary of {self.spec.vocab_size}")
        if params.stop:
            self._need_codec("a stop string")
        request = Request(
            next(self._ids),
            tokens,
            params,
            self._max_tokens(len(tokens), params.max_tokens, cache),
            stop_tokens if params.ignore_eos else stop_tokens | self.end_tokens,
            TextStream(self.codec.tokenizer, tokens, params.stop) if self.codec else None,
        )
        if isinstance(prompt, ImagePrompt) and (media := self._media(tokens, prompt.images)):
            request.media, request.marks = media, {each.start: each.image.digest for each in media.images}
        if params.adapter is not None:
            request.adapter, digest = self.seat(params.adapter)
            request.marks = {**request.marks, 0: (digest, request.marks.get(0))}  # an image may start there too
        return request

    def seat(self, name: str) -> Seat:
        if not isinstance(name, str) or name not in self.adapters:
            loaded = ", ".join(self.adapters) or "none"
            raise BadRequest(f"no adapter named {name!r:.200} is loaded; there are: {loaded:.1000}")
        return self.adapters[name]

    def tokenize(self, prompt: Prompt) -> list[int]:
        limit = self.spec.context_length
        values = _plain(prompt.token_ids if isinstance(prompt, ImagePrompt) else prompt)
        if isinstance(values, str):
            if self._chats:
                self._chats.refuse_placeholders(values)
            values = self._need_codec("a text prompt").encode(values, limit) if values else []
        if not isinstance(values, Sequence) or isinstance(values, bytes | bytearray):
            raise BadRequest(f"a prompt must be a text or a list of token ids, not {type(values).__name__}")
        if not values:
            raise BadRequest("the prompt is empty")
        if len(values) > limit:
            raise BadRequest(f"the prompt is too long: {len(values)} tokens, for a context of {limit}")
        return self._checked_ids(values, "the prompt")

    def chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int] | ImagePrompt:
        self._need_codec("a chat")
        assert self._chats
        return self._chats(messages)

    def _media(self, tokens: list[int], images: Any) -> Media | None:
        if not isinstance(images, Sequence):
            raise BadRequest(f"a prompt's images must be a list, not {type(images).__name__}")
        if images and not self.spec.vision:
            raise BadRequest(f"this model, a {self.spec.family}, takes no images")
        return Media.of(tokens, images, self.spec.vision) if images else None

    def _need_codec(self, purpose: str) -> TextCodec:
        if self.codec is None:
            raise BadRequest(f"{purpose} needs a tokenizer, and the checkpoint has no tokenizer.json; use token ids")
        return self.codec

    def _checked_ids(self, values: Sequence[Any], where: str) -> list[int]:
        vocab = self.spec.vocab_size
        if set(map(type, values)) == {int} and 0 <= min(values) <= max(values) < vocab:
            return list(values)
        values = [value if type(value) is int else _plain(value) for value in values]
        for index, value in enumerate(values):
            if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
                raise BadRequest(f"{where} has {value!r:.50} at index {index}, which is not a token id")
            if not 0 <= int(value) < vocab:
                raise BadRequest(
                    f"{where} has token {value} at index {index}, out of range for a vocabulary of {vocab}"
                )
        return list(map(int, values))

    def _max_tokens(self, prompt_length: int, asked: int | None, cache: CacheManager) -> int:
        """`asked`, if it can be served. For None, as many as the context and the pools allow."""
        limit = self.spec.context_length
        if asked is not None and prompt_length + asked > limit:
            raise BadRequest(
                f"the request is too long: {prompt_length} prompt tokens and max_tokens={asked}, "
                f"for a context of {limit}"
            )
        granted = limit - prompt_length if asked is None else asked
        for group in cache.groups:
            stored = prompt_length + max(granted - 1, 0)  # the last token is never fed back
            if cache.least_pages(group, stored) <= group.capacity:
                continue
            room = group.capacity * cache.page_size
            if asked is not None or prompt_length > room:
                raise BadRequest(
                    f"the request can never fit: {prompt_length} prompt tokens and max_tokens={asked} need more than "
                    f"the {room} tokens of the {group.retention} KV pool"
                )
            granted = room - prompt_length + 1
        return granted
