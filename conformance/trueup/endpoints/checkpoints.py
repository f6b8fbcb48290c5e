"""What a checkpoint says about itself, besides its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from trueup.errors import CannotRun
from trueup.results import Finding
from trueup_reference import ModelError
from trueup_reference.checkpoint import CONFIG, file_of
from trueup_reference.config import read_json, require_fetched

TEXT = "The ferry Marguerite leaves pier 47 at 6:35, and locker 8215 holds a green kettle."
_SPANS = ("sliding_window", "attention_chunk_size", "index_topk")


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    tokenizer: Tokenizer | None
    adds_bos: bool | None  # as tokenizer_config.json says, which servers may prefer to tokenizer.json

    @classmethod
    def read(cls, model: str | Path) -> "Checkpoint":
        config = read_json(file_of(model, CONFIG))
        tokenizer, settings = (_optional(model, name) for name in ("tokenizer.json", "tokenizer_config.json"))
        try:
            loaded = Tokenizer.from_str(tokenizer.read_text("utf-8-sig")) if tokenizer else None
        except Exception as error:  # the library raises nothing narrower
            assert tokenizer
            require_fetched(tokenizer)
            raise CannotRun(f"cannot read {tokenizer}: {error}") from None
        if loaded:
            loaded.no_truncation()
            loaded.no_padding()
        adds_bos = read_json(settings).get("add_bos_token") if settings else None
        if not isinstance(text := config.get("text_config") or {}, dict):
            raise CannotRun(f"{CONFIG} has text_config = {text!r:.200}, which must be an object")
        return cls(config | text, loaded, adds_bos)

    @property
    def dtype(self) -> str | None:
        return self.config.get("dtype") or self.config.get("torch_dtype")

    @property
    def bos(self) -> int | None:
        return self.count("bos_token_id")

    @property
    def spans(self) -> dict[str, int]:
        """The lengths at which attention changes."""
        unused = self.config.get("use_sliding_window") is False
        return {key: span for key in _SPANS[unused:] if (span := self.count(key))}

    def count(self, key: str) -> int | None:
        return value if type(value := self.config.get(key)) is int else None

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids if self.tokenizer else []

    def ordinary_tokens(self, vocabulary: int) -> np.ndarray:
        known = set(self.tokenizer.get_vocab(with_added_tokens=False).values()) if self.tokenizer else range(vocabulary)
        added = self.tokenizer.get_added_tokens_decoder() if self.tokenizer else {}
        marks = {self.count(key) for key in self.config if key.endswith(("_token_id", "_token_index"))}
        return np.array(
            sorted(each for each in set(known) - set(added) - marks if each is not None and each < vocabulary)
        )

    def misreading(self, ids: list[int]) -> Finding | None:
        """Of `TEXT`, by a server that made these ids of it."""
        assert self.tokenizer
        plain, whole = self.encode(TEXT), self.tokenizer.encode(TEXT).ids
        if ids in (whole, [self.bos, *plain] if self.adds_bos else plain if self.adds_bos is False else whole):
            return None
        if ids[1:] == whole:
            what = "a BOS" if ids[0] == self.bos else "a token"
            cause = f"it puts {what} (id {ids[0]}) before a text prompt, and the checkpoint's tokenizer does not"
        elif ids == whole[1:]:
            cause = f"it leaves out the BOS (id {whole[0]}) that the checkpoint's tokenizer puts before a text"
        else:
            at = next(
                (at for at, pair in enumerate(zip(ids, whole, strict=False)) if pair[0] != pair[1]),
                min(len(ids), len(whole)),
            )
            cause = f"it has another tokenizer: from position {at} it reads {ids[at:][:6]}, not {whole[at:][:6]}"
        return Finding(f"tokenizer: {cause}.", case="tokenizer", detail=f"The text: {TEXT}")


def _optional(model: str | Path, name: str) -> Path | None:
    try:
        return file_of(model, name)
    except ModelError:
        return None
