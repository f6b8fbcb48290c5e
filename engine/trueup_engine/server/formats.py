"""The engine's updates as OpenAI's replies. A whole choice is written by the code that writes a streamed piece."""

import math
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar

import orjson

from trueup_engine import Completion
from trueup_engine.server.jobs import News
from trueup_engine.server.replies import not_finite
from trueup_engine.server.schema import Body, TextBody
from trueup_engine.server.spelling import Cursor, Spelling, id_name

Json = dict[str, Any]
Score = tuple[int, float, dict[int, float]]  # a token, its log-probability, and the likeliest tokens at its place
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in, as JSON has no infinity


@dataclass
class Piece:
    """A stretch of one choice."""

    index: int
    first: bool
    text: str = ""
    scores: list[Score] = field(default_factory=list)
    completion: Completion | None = None


def event(content: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


def _number(logprob: float) -> float:
    if math.isnan(logprob):
        raise not_finite()
    return _IMPOSSIBLE if logprob == -math.inf else logprob


def _prompt_scores(completion: Completion) -> list[Score]:
    return [(each.token_id, each.logprob, each.top) for each in completion.prompt_logprobs or ()]


class Format:
    """Writes the reply to one request."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, model: str, spelling: Spelling) -> None:
        self.body = body
        self.prompt_ids: list[list[int]] = []  # for each prompt, once the engine has tokenized it
        self._spelling = spelling
        self._name = id_name if body.return_tokens_as_token_ids else spelling.name
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._chunk = self._head | {"object": self.chunk_object}
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        if self._wants_usage:
            self._chunk["usage"] = None
        self._shows_tokens = body.alternatives is not None or body.return_token_ids
        self._begun: set[int] = set()
        self._completions: dict[int, Completion] = {}

    def take(self, news: News) -> None:
        for index, update in news:
            if update.completion:
                if update.completion.finish_reason == "error":
                    raise not_finite()
                self._completions[index] = update.completion

    def whole(self) -> Json:
        choices = [self._choice(self._whole_piece(index)) for index in sorted(self._completions)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def events(self, news: News) -> bytes:
        """One event per choice, however many tokens it gained: a server that falls behind has less to do for each."""
        self.take(news)
        written = []
        for piece in self._pieces(news):
            if piece.text or piece.completion or self._shows_tokens:
                self._begun.add(piece.index)
                written.append(event(self._chunk | {"choices": [self._choice(piece)]}))
        return b"".join(written)

    def ending(self) -> bytes:
        usage = event(self._chunk | {"choices": [], "usage": self._usage()}) if self._wants_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _pieces(self, news: News) -> Iterable[Piece]:
        pieces: dict[int, Piece] = {}
        for index, update in news:
            piece = pieces.get(index) or pieces.setdefault(index, Piece(index, index not in self._begun))
            piece.text += update.text
            piece.completion = update.completion
            if update.token:
                piece.scores.append((update.token.token_id, update.token.logprob, update.token.top))
        return pieces.values()

    def _whole_piece(self, index: int) -> Piece:
        done = self._completions[index]
        return Piece(
            index, True, done.text, list(zip(done.token_ids, done.logprobs, done.top_logprobs, strict=True)), done
        )

    def _choice(self, piece: Piece) -> Json:
        choice = {"index": piece.index, "finish_reason": piece.completion and piece.completion.finish_reason}
        return choice | {"token_ids": [score[0] for score in piece.scores]} if self.body.return_token_ids else choice

    def _about_prompt(self, index: int) -> Json:
        """vLLM's additions."""
        about: Json = {"prompt_token_ids": self.prompt_ids[index // self.body.n]} if self.body.return_token_ids else {}
        if self.body.prompt_logprobs is not None:
            about["prompt_logprobs"] = [None, *map(self._ranked, _prompt_scores(self._completions[index]))]
        return about

    def _ranked(self, score: Score) -> Json:
        token, own, top = score
        ranks = {each: rank for rank, each in enumerate(top, 1)}
        return {
            str(each): {"logprob": _number(logprob), "rank": ranks.get(each), "decoded_token": self._name(each)}
            for each, logprob in ({token: own} | dict(islice(top.items(), self.body.prompt_logprobs))).items()
        }

    def _usage(self) -> Json:
        firsts = [done for index, done in self._completions.items() if index % self.body.n == 0]
        prompt = sum(len(done.prompt_token_ids) for done in firsts)
        output = sum(len(done.token_ids) for done in self._completions.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }


class TextFormat(Format):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    body: TextBody

    def __init__(self, body: TextBody, model: str, spelling: Spelling) -> None:
        super().__init__(body, model, spelling)
        self._cursors: dict[int, Cursor] = {}

    def _pieces(self, news: News) -> Iterable[Piece]:
        if self.body.scores_prompt:  # those scores come first in the reply, and last from the engine
            return [self._whole_piece(index) for index, update in news if update.completion]
        return super()._pieces(news)

    def _choice(self, piece: Piece) -> Json:
        echoed, starts = "", list[int]()
        if piece.first and self.body.echo:
            echoed, starts = self._spelling.locate(self.body.prompt[piece.index // self.body.n])
        choice = super()._choice(piece) | {"text": echoed + piece.text, "logprobs": None}
        if self.body.logprobs is not None:
            if piece.first:
                self._cursors[piece.index] = Cursor(len(echoed))
            choice["logprobs"] = self._logprobs(piece, starts)
        return choice | self._about_prompt(piece.index) if piece.first else choice

    def _logprobs(self, piece: Piece, prompt_starts: list[int]) -> Json:
        spelling, scores, unscored = self._spelling, piece.scores, []
        shown = (b"" if spelling.is_special(token) else spelling.bytes_of(token) for token, _, _ in scores)
        starts = prompt_starts + self._cursors[piece.index].advance(shown)
        if self.body.echo and piece.completion:
            scores, unscored = _prompt_scores(piece.completion) + scores, piece.completion.prompt_token_ids[:1]
        return {
            "tokens": [self._name(token) for token in [*unscored, *(score[0] for score in scores)]],
            "token_logprobs": [*(None for _ in unscored), *(_number(score[1]) for score in scores)],
            "top_logprobs": [*(None for _ in unscored), *map(self._by_name, scores)],
            "text_offset": starts,
        }

    def _by_name(self, score: Score) -> dict[str, float]:
        token, own, top = score
        named: dict[str, float] = {}
        for each, logprob in (dict(islice(top.items(), self.body.logprobs)) | {token: own}).items():
            name = self._name(each)
            taken = each != token and (name in named or name == self._name(token))  # two tokens can read the same
            named[id_name(each) if taken else name] = _number(logprob)
        return named


class ChatFormat(Format):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def whole(self) -> Json:
        return super().whole() | self._about_prompt(0)

    def events(self, news: News) -> bytes:
        if self._begun:
            return super().events(news)
        # As OpenAI's do, each choice opens with its role and no text.
        self._begun.update(range(self.body.n))
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        head = self._chunk | self._about_prompt(0)
        openings = [event(head | {"choices": [{"index": index} | opening]}) for index in range(self.body.n)]
        return b"".join(openings) + super().events(news)

    def _choice(self, piece: Piece) -> Json:
        choice = super()._choice(piece) | {"logprobs": None}
        if self.body.alternatives is not None:
            choice["logprobs"] = {"content": [self._with_alternatives(*score) for score in piece.scores]}
        if self.body.stream:
            return choice | {"delta": {"content": piece.text}}
        return choice | {"message": {"role": "assistant", "content": piece.text}}

    def _with_alternatives(self, token: int, logprob: float, top: dict[int, float]) -> Json:
        likeliest = [self._token(*each) for each in islice(top.items(), self.body.alternatives)]
        return self._token(token, logprob) | {"top_logprobs": likeliest}

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": _number(logprob), "bytes": list(self._spelling.bytes_of(token))}
