"""The bodies of requests. What is not declared here is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError

from trueup_engine.params import SamplingParams
from trueup_engine.server.replies import ApiError
from trueup_engine.server.settings import LONGEST_STOP, MOST_CHOICES, MOST_PARTS, MOST_STOPS

Count = Annotated[int, Field(ge=0)]
_SAMPLING = (
    *("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("stop", "stop_token_ids", "ignore_eos"),
)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    # Parameters that are not implemented, with the values that ask for nothing. Many clients always send these.
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        asked = {key: value for key, value in data.items() if value is not None and value not in cls.idle.get(key, ())}
        # Pydantic would build an error for each of a million unknown keys.
        unknown = next((key for key in asked if key not in cls.model_fields), None)
        if unknown is not None:
            raise PydanticCustomError("unsupported", "is not implemented by this server", {"key": unknown[:80]})
        return asked


class StreamOptions(_Strict):
    idle = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}
    include_usage: bool = False


class Body(_Strict):
    """What both kinds of completion share. `SamplingParams` checks the ranges of its own fields."""

    model: str | None = None
    user: str | None = None  # a label, which asks for nothing
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = Field(0, ge=-1)  # vLLM's clients turn it off with -1
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]] = Field([], max_length=MOST_STOPS)
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    prompt_logprobs: Count | None = None
    return_tokens_as_token_ids: bool = False
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check_streaming(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream=true")
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be streamed")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many likeliest tokens to list under `logprobs`. None if that is not wanted at all."""
        raise NotImplementedError

    @property
    def most_tokens(self) -> int | None:
        raise NotImplementedError

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None

    @property
    def widest(self) -> int:
        return max(self.alternatives or 0, self.prompt_logprobs or 0)

    def sampling(self, choice: int, adapter: str | None) -> SamplingParams:
        return SamplingParams(
            **{name: getattr(self, name) for name in _SAMPLING},
            max_tokens=self.most_tokens,
            top_k=max(self.top_k, 0),
            seed=None if self.seed is None else (self.seed + choice) % 2**64,
            top_logprobs=self.widest,
            prompt_logprobs=self.scores_prompt,
            adapter=adapter,
        )


class TextBody(Body):
    idle = {"best_of": (1,), "logit_bias": ({},), "suffix": ("",)}
    prompt: list[Any]  # of texts, or of lists of ids, which the engine checks
    max_tokens: Count = 16
    echo: bool = False
    logprobs: Count | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_or_many(cls, prompt: Any) -> Any:
        many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if many else [prompt]
        if not all(isinstance(each, str | list) for each in prompts):
            raise ValueError("must be a text, a list of token ids, or a list of those")
        return prompts

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def most_tokens(self) -> int:
        return self.max_tokens

    @property
    def scores_prompt(self) -> bool:
        return super().scores_prompt or (self.echo and self.logprobs is not None)


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class ImageUrl(_Strict):
    idle = {"detail": ("auto",)}
    url: str


class ImagePart(_Strict):
    type: Literal["image_url"]
    image_url: ImageUrl


class Message(_Strict):
    idle = {"tool_calls": ([],), "annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = Field(fail_fast=True)
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _text_or_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatBody(Body):
    idle = {
        "logit_bias": ({},),
        "tools": ([],),
        "tool_choice": ("none",),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
    }
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    @field_validator("messages", mode="before")
    @classmethod
    def _count_parts_before_reading_them(cls, messages: Any) -> Any:
        if isinstance(messages, list):
            contents = (each.get("content") for each in messages[:MOST_PARTS] if isinstance(each, dict))
            if max(len(messages), sum(len(each) if isinstance(each, list) else 1 for each in contents)) > MOST_PARTS:
                raise ValueError(f"there are more than {MOST_PARTS} messages or parts of them")
        return messages

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens disagree")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def most_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


_Body = TypeVar("_Body", bound=Body)


def parse(kind: type[_Body], raw: bytes | bytearray) -> _Body:
    try:
        data = orjson.loads(raw.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(data, dict):
        raise ApiError(400, "the body must be a JSON object", "invalid_json")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    path = list(first["loc"])
    if path[2:3] == ["content"]:
        del path[4:5]  # pydantic's name for the kind of part
    if first["type"] == "unsupported":
        param = ".".join(map(str, [*path, first["ctx"]["key"]]))
        raise ApiError(400, f"{param} {first['msg']}", "unsupported_parameter", param)
    param, problem = ".".join(map(str, path)), first["msg"].removeprefix("Value error, ")[:300]
    raise ApiError(400, f"{param}: {problem}" if param else problem, "invalid_value", param or None)
