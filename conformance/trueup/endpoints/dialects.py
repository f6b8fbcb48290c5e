"""Each API's way to ask for log-probabilities. Prompts are token ids, and decoding is greedy."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from types import MappingProxyType
from typing import Any, ClassVar

from tokenizers import Tokenizer

from trueup.endpoints.client import Client
from trueup.errors import CannotRun
from trueup.words import some

Scores = dict[int, float]  # log-probabilities of the token that follows, by id


@dataclass(frozen=True)
class Reply:
    output: list[int]
    scores: dict[int, Scores]  # by the position of the last token that the model had read
    prompt_length: int | None  # as the server counted it
    cached: int | None


@dataclass
class Dialect(ABC):
    constrained: ClassVar[bool] = False  # it may not choose its likeliest token
    client: Client
    tokenizer: Tokenizer | None
    alternatives: int
    card: dict[str, Any] = field(default_factory=dict)  # the model's entry in /v1/models

    @property
    def context(self) -> int | None:
        length = self.card.get("max_model_len") or self._meta.get("n_ctx")
        return length if type(length) is int else None

    @property
    def vocabulary(self) -> int | None:
        return size if type(size := self._meta.get("n_vocab")) is int else None

    @property
    def _meta(self) -> dict[str, Any]:
        return meta if isinstance(meta := self.card.get("meta"), dict) else {}

    def complete(self, prompt: list[int], new_tokens: int, cold: bool) -> Reply:
        """A cold prompt is computed afresh, and scored at each position if the server can."""
        with _well_formed(self.client):
            reply = self._complete(prompt, new_tokens, cold)
            if reply.prompt_length not in (None, len(prompt)):
                raise _miscounted(len(prompt), _whole(reply.prompt_length))
            _whole(reply.cached or 0)
            return reply

    def tokenize(self, text: str) -> list[int] | None:
        """As the server reads a text prompt. None if it does not say."""
        with _well_formed(self.client):
            ids = self._tokenize(text)
            return None if ids is None else list(map(_whole, ids))

    @abstractmethod
    def _complete(self, prompt: list[int], new_tokens: int, cold: bool) -> Reply: ...

    @abstractmethod
    def _tokenize(self, text: str) -> list[int] | None: ...


@contextmanager
def _well_formed(client: Client) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        problem = client.quote(f"{type(error).__name__}: {error}")
        raise CannotRun(f"the reply is not in this API's format ({problem}); --api chooses another") from None


def _whole(value: Any) -> int:
    if type(value) is not int:
        raise TypeError("a token id or a count is not a whole number")
    return value


def _scores(pairs: Iterable[tuple[Any, Any]]) -> Scores:
    """JSON has no NaN, so servers write null."""
    return {_whole(token): math.nan if logprob is None else float(logprob) for token, logprob in pairs}


def _no_logprobs() -> CannotRun:
    return CannotRun("the server returns no log-probabilities, so nothing can be judged")


def _miscounted(sent: int, read: int) -> CannotRun:
    cause = "it adds a token of its own, such as a BOS" if read == sent + 1 else "it adds a template or a prefix"
    cause = cause if read > sent else "it truncates or rewrites prompts"
    return CannotRun(f"the server was sent {sent} token ids and read {read}: {cause}, so it answers another question")


class OpenAI(Dialect):
    """/v1/completions. Tokens come named `token_id:N` from vLLM and trueup, and as their text from others."""

    def _ask(self, prompt: str | list[int], **options: Any) -> Any:
        body = {"model": self.card["id"], "prompt": prompt, "temperature": 0, "repetition_penalty": 1.0}
        extensions = dict.fromkeys(("ignore_eos", "return_tokens_as_token_ids", "return_token_ids"), True)
        return self.client("/v1/completions", body | extensions | options)

    def _complete(self, prompt: list[int], new_tokens: int, cold: bool) -> Reply:
        answer = self._ask(prompt, max_tokens=new_tokens, logprobs=self.alternatives, echo=cold)
        choice, usage = answer["choices"][0], answer.get("usage") or {}
        listed = choice.get("logprobs") or {}
        if all(each is None for each in listed.get("token_logprobs") or ()):
            raise _no_logprobs()
        names, own = listed["tokens"], listed["token_logprobs"]
        tops = listed.get("top_logprobs") or [None] * len(names)
        if not len(names) == len(own) == len(tops):
            raise ValueError("the lists under logprobs differ in length")
        read, echoed = usage.get("prompt_tokens"), cold and len(names) > new_tokens
        if echoed and read is None and len(names) > len(prompt) + new_tokens:
            read = len(names) - new_tokens
        tokens = list(prompt) if echoed else []
        chosen = choice.get("token_ids") or map(self._id, names[len(tokens) :])
        scores, output = {}, list[int]()
        for token in chosen:
            if token is None:  # nothing after it can be given to the reference
                break
            output.append(_whole(token))
        first = 0 if echoed else len(prompt)
        for position, (token, logprob, top) in enumerate(zip(tokens + output, own, tops, strict=False), first):
            if position:
                named = ((self._id(name), each) for name, each in (top or {}).items())
                scores[position - 1] = _scores([*(pair for pair in named if pair[0] is not None), (token, logprob)])
        return Reply(output, scores, read, (usage.get("prompt_tokens_details") or {}).get("cached_tokens"))

    def _tokenize(self, text: str) -> list[int] | None:
        return self._ask(text, max_tokens=1)["choices"][0].get("prompt_token_ids")

    def _id(self, name: str) -> int | None:
        number = name.removeprefix("token_id:")
        return int(number) if number != name else self._ids_by_text.get(name)

    @cached_property
    def _ids_by_text(self) -> dict[str, int]:
        """Only ASCII that one token alone spells, as servers write parts of characters each in its own way."""
        if self.tokenizer is None:
            raise CannotRun("the server names tokens by their text, and the checkpoint has no tokenizer.json")
        ids = sorted(self.tokenizer.get_vocab().values())
        texts = self.tokenizer.decode_batch([[each] for each in ids], skip_special_tokens=False)
        counts = Counter(texts)
        return {
            text: each for text, each in zip(texts, ids, strict=True) if text and text.isascii() and counts[text] == 1
        }


class SGLang(Dialect):
    """/generate. An entry is [log-probability, id, text]."""

    def _ask(self, new_tokens: int, cold: bool, **prompt: Any) -> Any:
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True, "repetition_penalty": 1.0}
        # The prefix cache supplies nothing from `logprob_start_len` on.
        scoring = {
            "return_logprob": True,
            "logprob_start_len": 0 if cold else -1,
            "top_logprobs_num": self.alternatives,
        }
        return self.client("/generate", {**prompt, "sampling_params": sampling, **scoring})["meta_info"]

    def _complete(self, prompt: list[int], new_tokens: int, cold: bool) -> Reply:
        about, scores = self._ask(new_tokens, cold, input_ids=prompt), {}
        if not about.get("output_token_logprobs"):
            raise _no_logprobs()
        for part, first in (("input", 0), ("output", len(prompt)))[not cold :]:
            own = about.get(f"{part}_token_logprobs") or []
            tops = about.get(f"{part}_top_logprobs") or [None] * len(own)
            if part == "input" and own and len(own) != len(prompt):
                raise _miscounted(len(prompt), len(own))
            for position, (entry, top) in enumerate(zip(own, tops, strict=True), first):
                if position:
                    scores[position - 1] = _scores((each[1], each[0]) for each in [*(top or ()), entry])
        output = [_whole(entry[1]) for entry in about["output_token_logprobs"]]
        return Reply(output, scores, about.get("prompt_tokens"), about.get("cached_tokens"))

    def _tokenize(self, text: str) -> list[int] | None:
        return [entry[1] for entry in self._ask(1, True, text=text).get("input_token_logprobs") or ()] or None


class LlamaCpp(Dialect):
    """/completion. It scores no prompt, and its probabilities are those from before any sampler."""

    constrained = True

    def _complete(self, prompt: list[int], new_tokens: int, cold: bool) -> Reply:
        body = {"model": self.card.get("id"), "prompt": prompt, "n_predict": new_tokens, "n_probs": self.alternatives}
        body |= {"temperature": 0, "ignore_eos": True, "cache_prompt": not cold, "return_tokens": True}
        # It reports nothing for a token that ends within a character, so only ASCII may be chosen.
        answer = self.client("/completion", body | {"post_sampling_probs": False, "grammar": "root ::= [ -~]+"})
        if not (steps := answer.get("completion_probabilities")):
            raise _no_logprobs()
        output = list(map(_whole, answer["tokens"]))
        if [step["id"] for step in steps] != output or not all(step["top_logprobs"] for step in steps):
            raise CannotRun("the server gives no log-probabilities for some tokens, as with speculative decoding on")
        scores = {
            position: _scores((each["id"], each["logprob"]) for each in [*step["top_logprobs"], step])
            for position, step in enumerate(steps, len(prompt) - 1)
        }
        return Reply(output, scores, answer.get("tokens_evaluated"), (answer.get("timings") or {}).get("cache_n"))

    def _tokenize(self, text: str) -> list[int] | None:
        return self.client("/tokenize", {"model": self.card.get("id"), "content": text, "add_special": True})["tokens"]


APIS: MappingProxyType[str, type[Dialect]] = MappingProxyType(
    {"openai": OpenAI, "sglang": SGLang, "llama.cpp": LlamaCpp}
)
_BY_SERVER = MappingProxyType({"vllm": "openai", "llamacpp": "llama.cpp", "llama-cpp": "llama.cpp"})


def api_named(name: str) -> str | None:
    """A key of `APIS`, from its own name or a server's."""
    return name.lower() if name.lower() in APIS else _BY_SERVER.get(name.lower())


def model_card(client: Client, model: str, served: str | None) -> tuple[dict[str, Any], str]:
    """The served model's entry, and the API that suits its server."""
    listing = client("/v1/models")
    with _well_formed(client):
        cards = {str(card["id"]): card for card in listing["data"]}
    own_name = PurePosixPath(model).name.lower()
    alike = [name for name in cards if len(cards) == 1 or PurePosixPath(name).name.lower() == own_name]
    name = served or (alike[0] if len(alike) == 1 else None)
    if name not in cards:
        listed = client.quote(some(list(cards), 8)) or "no model"
        raise CannotRun(f"the server lists {listed}; --served-model must name the one to judge")
    return cards[name], api_named(str(cards[name].get("owned_by"))) or "openai"
