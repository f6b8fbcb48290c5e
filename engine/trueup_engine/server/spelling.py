"""Single tokens as bytes and as names. A tokenizer's `decode` loses half characters and leading spaces."""

import codecs
import json
import re
from collections.abc import Iterable
from functools import cache
from itertools import count
from pathlib import Path

from trueup_engine.text import TextCodec

_PRINTABLE = frozenset([*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)])
# In a byte-level vocabulary a printable byte stands for itself, and the others take the code points from 256 on.
_BYTE_OF_STAND_IN = dict(zip(count(256), sorted(set(range(256)) - _PRINTABLE), strict=False))
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


def id_name(token_id: int) -> str:
    return f"token_id:{token_id}"


class Spelling:
    """Without a tokenizer, and for ids beyond its vocabulary, a token has no bytes and is named by its id."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = tokenizer = TextCodec(folder).tokenizer if (folder / "tokenizer.json").exists() else None
        self._added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer and tokenizer.decoder else {}
        self._steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self.bytes_of = cache(self._bytes_of)
        self.name = cache(self._name)

    def is_special(self, token_id: int) -> bool:
        return token_id in self._added and self._added[token_id].special

    def locate(self, prompt: str | list[int]) -> tuple[str, list[int]]:
        """A prompt's text, and the character at which each of its tokens starts."""
        if isinstance(prompt, str) and self._tokenizer:
            spans = self._tokenizer.encode(prompt).offsets
            return prompt, [start for start, _ in spans]
        pieces = [self.bytes_of(token_id) for token_id in prompt]
        return b"".join(pieces).decode(errors="replace"), Cursor().advance(pieces)

    def _bytes_of(self, token_id: int) -> bytes:
        if token_id in self._added:
            return self._added[token_id].content.encode()
        piece = (self._tokenizer.id_to_token(token_id) if self._tokenizer else None) or ""
        if "ByteLevel" in self._steps:
            return piece.translate(_BYTE_OF_STAND_IN).encode("latin-1", "replace")
        if "ByteFallback" in self._steps and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def _name(self, token_id: int) -> str:
        raw = self.bytes_of(token_id)
        try:
            return raw.decode() or id_name(token_id)
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class Cursor:
    """Counts the characters of a text that arrives as bytes."""

    def __init__(self, start: int = 0) -> None:
        self._position = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, pieces: Iterable[bytes]) -> list[int]:
        """For each piece, the character that its first byte belongs to."""
        starts = []
        for piece in pieces:
            ended = len(self._decoder.decode(piece[:1]))
            # Its first byte either ends a character or waits for more, after any broken ones before it.
            waits = not piece or bool(self._decoder.getstate()[0])
            starts.append(self._position + ended - (not waits))
            self._position += ended + len(self._decoder.decode(piece[1:]))
        return starts
