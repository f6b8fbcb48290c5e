"""A conversation, perhaps with images, as a prompt."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from trueup_engine.errors import BadRequest
from trueup_engine.images import Image, ImagePrompt
from trueup_engine.pictures import Preprocessor
from trueup_engine.spec import ModelSpec
from trueup_engine.text import TextCodec


class Chats:
    def __init__(self, folder: Path, spec: ModelSpec, codec: TextCodec) -> None:
        self._folder, self._spec, self._codec = folder, spec, codec
        ids = (spec.vision.image_token, spec.vision.video_token) if spec.vision else ()
        special = codec.tokenizer.get_added_tokens_decoder() if ids else {}
        self._placeholders = [special[each].content for each in ids if each in special]

    def __call__(self, messages: Sequence[Mapping[str, Any]]) -> list[int] | ImagePrompt:
        sources, limit = self._image_sources(messages), self._spec.context_length
        tokens = self._codec.encode(self._codec.render_chat(messages), limit, add_special_tokens=False)
        if not (vision := self._spec.vision):
            return tokens
        if (count := tokens.count(vision.image_token)) != len(sources):
            raise BadRequest(f"the chat has {len(sources)} images, but its template gives {count} placeholders")
        images, counts, room = [], [], limit - len(tokens) + len(sources)
        for index, source in enumerate(sources):
            try:
                images.append(source if isinstance(source, Image) else self._preprocessor(source, room))
                rows, columns = vision.token_grid(images[-1])
            except BadRequest as error:
                raise BadRequest(f"image {index}: {error}") from None
            counts.append(rows * columns)
            room -= counts[-1]
        copies = iter(counts)
        ids = [token for token in tokens for _ in range(next(copies) if token == vision.image_token else 1)]
        return ImagePrompt(ids, images) if images else ids

    def refuse_placeholders(self, text: str) -> None:
        for placeholder in self._placeholders:
            if placeholder in text:
                raise BadRequest(f"the text contains {placeholder}, which this model keeps for images and videos")

    @cached_property
    def _preprocessor(self) -> Preprocessor:
        return Preprocessor.read(self._folder, self._spec.vision)

    def _image_sources(self, messages: Any) -> list[Any]:
        """What is not shaped like a conversation is left to the template, which says what it lacks."""
        sources = []
        for message in messages if isinstance(messages, Sequence) else ():
            content = message.get("content") if isinstance(message, Mapping) else None
            for part in content if isinstance(content, list | tuple) else [content]:
                fields = part if isinstance(part, Mapping) else {"text": part}
                kinds = {str(fields.get("type")), *(key for key, value in fields.items() if value is not None)}
                if kinds & {"video", "video_url"}:
                    raise BadRequest("videos are not implemented; send some of their frames as images")
                if kinds & {"image", "image_url"}:
                    if not self._spec.vision:
                        raise BadRequest(f"this model, a {self._spec.family}, takes no images")
                    if fields.get("image") is None:
                        raise BadRequest('an image part looks like {"type": "image", "image": bytes, path or image}')
                    sources.append(fields["image"])
                elif isinstance(text := fields.get("text"), str):
                    self.refuse_placeholders(text)
        return sources
