"""The server as OpenAI's own client sees it."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from trueup_engine import Engine
from trueup_reference import load_model

openai = pytest.importorskip("openai")
server = pytest.importorskip("trueup_engine.server")
spelling = pytest.importorskip("trueup_engine.server.spelling")
# The client has deprecated /v1/completions, which is still how prompts are scored.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "héllo 中😀"}]
GO_ON = {"ignore_eos": True}
IDS = GO_ON | {"return_token_ids": True, "return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def client(tiny):
    with Engine(tiny["qwen2"], "cpu", page_size=4, step_tokens=64) as engine:
        with (
            server.serving(engine, server.Settings("org/tiny", api_key="key")) as url,
            openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, timeout=60) as client,
        ):
            yield client
        engine.check_integrity()
        assert not engine.busy


@pytest.fixture(scope="module")
def offline(tiny):
    with Engine(tiny["qwen2"], "cpu", page_size=4, step_tokens=64) as engine:
        yield engine


def complete(client, prompt, extra=GO_ON, **arguments):
    return client.completions.create(model="org/tiny", prompt=prompt, extra_body=extra, **arguments)


def chat(client, messages=HELLO, extra=GO_ON, **arguments):
    return client.chat.completions.create(model="org/tiny", messages=messages, extra_body=extra, **arguments)


def test_models(client):
    [card] = client.models.list()
    assert (card.id, card.max_model_len) == ("org/tiny", 4096)
    assert client.models.retrieve("org/tiny") == card
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="kex").models.list()


def test_every_sampling_parameter_reaches_the_engine(client, offline):
    standard = {"temperature": 1.7, "top_p": 0.9, "presence_penalty": -1.5, "frequency_penalty": 0.8, "seed": -5}
    extra = {"top_k": 30, "min_p": 0.02, "repetition_penalty": 1.4, "ignore_eos": True}
    [expected] = offline.generate("abc", max_tokens=40, **standard, **extra)
    reply = complete(client, "abc", extra | IDS, max_tokens=40, **standard)
    assert (reply.choices[0].token_ids, reply.choices[0].text) == (expected.token_ids, expected.text)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 40, 43)


def test_choices_are_ordered_by_prompt_and_seeded_apart(client, offline):
    reply = complete(client, ["one", "three"], n=3, seed=7)
    expected = [offline.generate(text, max_tokens=16, temperature=1, seed=7 + choice, **GO_ON)[0].text
                for text in ("one", "three") for choice in range(3)]  # fmt: skip
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate(expected))
    assert len(set(expected)) == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 96)


def test_streamed_text_equals_whole_text(client):
    arguments = {"n": 4, "seed": 3, "temperature": 2, "max_tokens": 100, "echo": True}
    whole = complete(client, "é😀", **arguments)
    *chunks, last = complete(client, "é😀", stream=True, stream_options={"include_usage": True}, **arguments)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        assert choice.text.startswith("é😀")
    generated = "".join(choice.text[2:] for choice in whole.choices)
    assert any(127 < ord(each) != 0xFFFD for each in generated), "no character was spelled by several tokens"
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_streamed_chat_equals_whole_chat(client, offline):
    arguments = {"seed": 1, "temperature": 2, "n": 2, "max_completion_tokens": 60, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **arguments)
    [expected] = offline.generate([offline.chat_prompt(HELLO)], max_tokens=60, temperature=2, seed=1, **GO_ON)
    assert whole.choices[0].message.content == expected.text
    chunks = [chunk.choices[0] for chunk in chat(client, stream=True, **arguments)]
    for choice in whole.choices:
        opening, *pieces = (each for each in chunks if each.index == choice.index)
        assert opening.delta.role == choice.message.role == "assistant"
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        tokens = [token for piece in pieces for token in piece.logprobs.content]
        assert [token.bytes for token in tokens] == [token.bytes for token in choice.logprobs.content]
        assert {len(token.top_logprobs) for token in tokens} == {2}
        spelled = b"".join(bytes(token.bytes) for token in tokens if len(token.bytes) == 1)
        assert spelled.decode(errors="replace") == choice.message.content


def test_the_clients_own_stream_helper_and_its_reply_as_the_next_turn(client):
    with client.chat.completions.stream(
        model="org/tiny", messages=HELLO, max_tokens=9, temperature=0, extra_body=GO_ON
    ) as stream:
        gathered = stream.until_done().current_completion_snapshot.choices[0].message
    message = chat(client, max_tokens=9, temperature=0).choices[0].message
    assert gathered.content == message.content
    again = chat(client, [*HELLO, message.model_dump(), *HELLO], max_tokens=1)
    assert again.usage.prompt_tokens_details.cached_tokens >= 24


def test_stops(client):
    free = complete(client, "stop", IDS, seed=2, max_tokens=60).choices[0]
    stop = free.text[20:23]
    expected = free.text[: free.text.index(stop)]
    [whole] = complete(client, "stop", seed=2, max_tokens=60, stop=stop).choices
    pieces = [each.choices[0] for each in complete(client, "stop", seed=2, max_tokens=60, stop=[stop], stream=True)]
    assert (whole.text, whole.finish_reason) == (expected, "stop")
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (expected, "stop")
    [ended] = complete(client, "stop", IDS | {"stop_token_ids": free.token_ids[:1]}, seed=2).choices
    assert (ended.text, ended.finish_reason, ended.token_ids) == ("", "stop", free.token_ids[:1])


def test_log_probabilities_are_the_engines_to_the_last_bit(client, offline, tiny, prompts):
    [prompt] = prompts(90)
    [done] = offline.generate([prompt], max_tokens=3, prompt_logprobs=True, top_logprobs=5, **GO_ON)
    extra = IDS | {"prompt_logprobs": 2}
    [choice] = complete(client, prompt, extra, echo=True, logprobs=5, max_tokens=3, temperature=0).choices
    tokens, found = prompt + done.token_ids, choice.logprobs
    assert found.tokens == [f"token_id:{token}" for token in tokens]
    assert found.token_logprobs == [None, *(each.logprob for each in done.prompt_logprobs), *done.logprobs]
    assert found.top_logprobs[0] is choice.prompt_logprobs[0] is None
    for scored, top, ranked in zip(
        done.prompt_logprobs, found.top_logprobs[1:90], choice.prompt_logprobs[1:], strict=True
    ):
        own = {scored.token_id: scored.logprob}
        assert top == {f"token_id:{token}": value for token, value in (scored.top | own).items()}
        likeliest = dict(list(scored.top.items())[:2])
        assert {int(token): entry["logprob"] for token, entry in ranked.items()} == likeliest | own
        assert [ranked[str(token)]["rank"] for token in likeliest] == [1, 2]
    logits = load_model(tiny["qwen2"]).logits(tokens[:-1])
    exact = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[range(92), tokens[1:]]
    assert found.token_logprobs[1:] == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("prompt", ["aé中<s>b", [*"aé中".encode(), 256, 98]])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_alone_scores_the_prompt(client, prompt, stream):
    reply = complete(client, prompt, echo=True, logprobs=0, max_tokens=0, stream=stream)
    [choice] = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert choice.text == "aé中<s>b"
    assert choice.logprobs.tokens[:3] + choice.logprobs.tokens[6:] == ["a", r"bytes:\xc3", r"bytes:\xa9", "<s>", "b"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 2, 2, 3, 6]
    assert all(-math.inf < each < 0 for each in choice.logprobs.token_logprobs[1:])


def test_offsets_point_at_their_tokens(client):
    arguments = {"logprobs": 1, "max_tokens": 80, "temperature": 2, "seed": 5}
    [whole] = complete(client, "offsets", **arguments).choices
    places = zip(whole.logprobs.tokens, whole.logprobs.text_offset, strict=True)
    plain = [(token, at) for token, at in places if len(token) == 1]
    assert len(plain) > 20 and all(whole.text[at] == token for token, at in plain)
    chunks = complete(client, "offsets", stream=True, **arguments)
    assert [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset] == whole.logprobs.text_offset


def test_many_clients_each_get_their_own_reply(client, offline):
    texts = [f"client {index}" for index in range(24)]

    def ask(text):
        return "".join(chunk.choices[0].text for chunk in complete(client, text, temperature=0, stream=True))

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, texts)) == [each.text for each in offline.generate(texts, max_tokens=16, **GO_ON)]


def test_values_that_ask_for_nothing_are_taken(client, offline):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    idle = {"tools": [], "logit_bias": {}, "response_format": {"type": "text"}, "stop": None, "user": "someone"}
    reply = chat(client, [{"role": "developer", "content": parts}], IDS | {"top_k": -1}, max_tokens=1, **idle)
    assert reply.prompt_token_ids == offline.chat_prompt([{"role": "system", "content": "a\nb"}])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"logit_bias": {"5": 1}}, "logit_bias is not implemented"),
        ({"best_of": 2}, "best_of is not implemented"),
        ({"temprature": 0}, "temprature is not implemented"),
        ({"stream": True, "stream_options": {"x": 1}}, "stream_options.x is not implemented"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"stream": True, "prompt_logprobs": 0}, "cannot be streamed"),
        ({"stream": True, "max_tokens": 4096}, "too long"),
        ({"temperature": -1}, "temperature must be"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"logprobs": True}, "logprobs"),
        ({"logprobs": 21}, "limit of 20"),
        ({"n": 0}, "n:"),
        ({"n": 128, "prompt": ["a"] * 9}, "limit of 1024"),
        ({"n": 128, "prompt": "a" * 2000, "prompt_logprobs": 20}, "log-probabilities of the prompt"),
        ({"stop": [""]}, "stop.0"),
        ({"prompt": []}, "empty"),
        ({"prompt": 5}, "must be a text"),
        ({"prompt": [[1], [259]]}, "prompt 1: .* out of range"),
        ({"prompt": ["a", "a" * 4090]}, "too long"),
    ],
)
def test_bad_completions(client, changes, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        complete(client, "a", changes)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 2049}] * 2}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages.0.content.0"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]}, "messages.0.content.0.text"),
        ({"top_logprobs": 2}, None),
        ({"max_tokens": 1, "max_completion_tokens": 2}, None),
    ],
)
def test_bad_chats(client, changes, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, extra=changes)
    assert caught.value.param == param


def test_spelling_of_a_sentencepiece_vocabulary(tmp_path):
    tokenizer = Tokenizer(models.BPE({"▁é": 0, "<0xC3>": 1, "<0x0A>": 2}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    names = map(spelling.Spelling(tmp_path).name, range(4))
    assert list(names) == [" é", r"bytes:\xc3", "\n", "token_id:3"]
