"""Between text and tokens."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from trueup_engine.errors import BadCheckpoint, BadRequest
from trueup_engine.small_files import read_json, read_text

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # enough to hold one character that is spelled byte by byte


class TextCodec:
    """A checkpoint's tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        description = read_text(folder / "tokenizer.json")
        try:
            self.tokenizer = Tokenizer.from_str(description)
        except Exception as error:  # tokenizers raises no narrower type
            raise BadCheckpoint(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def encode(self, text: str, most_tokens: int, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > most_tokens and len(text) > most_tokens * self._longest_token:
            raise BadRequest(f"the prompt is too long: {len(text)} characters, for a context of {most_tokens} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRequest(f"the prompt is not valid Unicode at character {error.start}") from error
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def render_chat(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation as the model was trained to see it, up to the start of the assistant's turn."""
        template = self._chat_template
        try:
            return template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRequest(f"the chat template failed on these messages: {error}") from error

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    @cached_property
    def _chat_template(self) -> jinja2.Template:
        settings = read_json(self._folder / "tokenizer_config.json", required=False)
        file = self._folder / "chat_template.jinja"
        # A processor's template knows of images, which the tokenizer's own may not.
        stored = settings | read_json(self._folder / "chat_template.json", required=False)
        source = read_text(file) if os.path.lexists(file) else stored.get("chat_template")
        if isinstance(source, list):
            named = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
            source = next((each.get("template") for each in named), None)
        if not isinstance(source, str):
            raise BadRequest("this checkpoint has no chat template")
        names = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and token is not None
        }
        names |= {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        try:
            return sandbox.from_string(source, globals=names)
        except (jinja2.TemplateError, RecursionError) as error:
            raise BadCheckpoint(f"the chat template is not valid: {error}") from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class TextStream:
    """The text of one completion. It holds back half a character, and whatever may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = stop
        self._pieces: list[str] = []
        self._held = ""
        self._pending: list[int] = []
        # Decoders drop a space at the very start, so new tokens are decoded after the ones before them.
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._context_text = tokenizer.decode(self._context)
        while _INCOMPLETE in self._context_text:
            del self._context[0]
            self._context_text = tokenizer.decode(self._context)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def push(self, token_id: int) -> str:
        """The text that this token makes certain."""
        self._pending.append(token_id)
        fresh = self._decode_pending()
        if fresh.endswith(_INCOMPLETE) and not any(stop in self._held + fresh[:-1] for stop in self._stop):
            return ""
        if fresh:
            self._context, self._context_text = self._pending, self._tokenizer.decode(self._pending)
        self._pending = []
        return self._release(fresh, final=False)

    def flush(self) -> str:
        """All that was held back, at the end of the completion."""
        return "" if self.stopped else self._release(self._decode_pending(), final=True)

    def _decode_pending(self) -> str:
        whole = self._tokenizer.decode(self._context + self._pending)
        if whole.startswith(self._context_text):
            return whole[len(self._context_text) :]
        return self._tokenizer.decode(self._pending)  # byte fallback spoils a whole run of bytes for one bad byte

    def _release(self, fresh: str, *, final: bool) -> str:
        text = self._held + fresh
        end = len(text)
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped, end = True, min(found)
        elif self._stop and not final:
            end = next(at for at in range(end + 1) if any(stop.startswith(text[at:]) for stop in self._stop))
        self._held = text[end:]
        self._pieces.append(text[:end])
        return text[:end]
