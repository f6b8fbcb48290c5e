"""Other servers' formats, as their sources write them, filled in by our engine."""

import threading
from functools import partial

import pytest

from trueup_engine import Engine, SamplingParams

BOS = 256


@pytest.fixture(scope="module")
def scored(llama):
    """For a prompt and its output: each token but the first, with its log-probability and the likeliest ones."""
    lock = threading.Lock()
    with Engine(llama, device="cpu", dtype="fp32", pool_tokens=1024) as engine:

        def score(prompt, new_tokens, top):
            ids = list(prompt.encode()) if isinstance(prompt, str) else prompt
            params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, top_logprobs=top, prompt_logprobs=True)
            with lock:
                [done] = engine.generate([ids], params)
            read = [(ids[0], None, None), *((each.token_id, each.logprob, each.top) for each in done.prompt_logprobs)]
            return read, list(zip(done.token_ids, done.logprobs, done.top_logprobs, strict=True))

        yield score


def models(owner, *names, **card):
    return {"object": "list", "data": [{"id": name, "owned_by": owner, **card} for name in names or ["tiny"]]}


def completions(scored, request, body, owner="vllm", name="token_id:{}".format, echoes=True):
    if request.path == "/v1/models":
        return models(owner, max_model_len=4096)
    assert request.path == "/v1/completions"
    read, written = scored(body["prompt"], body["max_tokens"], body.get("logprobs", 0))
    listed = read + written if echoes and body.get("echo") else written
    logprobs = {
        "tokens": [name(token) for token, _, _ in listed],
        "token_logprobs": [own for _, own, _ in listed],
        "top_logprobs": [top and {name(token): each for token, each in top.items()} for _, _, top in listed],
    }
    ids = {"prompt_token_ids": [each[0] for each in read], "token_ids": [each[0] for each in written]}
    usage = {"prompt_tokens": len(read), "prompt_tokens_details": None}
    return {"choices": [{"logprobs": logprobs if "logprobs" in body else None, **ids}], "usage": usage}


def generate(scored, request, body):
    if request.path == "/v1/models":
        return models("sglang", max_model_len=4096)
    assert (request.path, body["return_logprob"]) == ("/generate", True)
    new_tokens = body["sampling_params"]["max_new_tokens"]
    read, written = scored(body.get("input_ids") or body["text"], new_tokens, body["top_logprobs_num"])
    about = {"prompt_tokens": len(read), "cached_tokens": 0}
    if body["logprob_start_len"] != 0:
        read = [(read[-1][0], None, None)]
    for part, listed in (("input", read), ("output", written)):
        about[f"{part}_token_logprobs"] = [[own, token, None] for token, own, _ in listed]
        about[f"{part}_top_logprobs"] = [
            top and [[each, token, None] for token, each in top.items()] for *_, top in listed
        ]
    return {"text": "", "meta_info": about}


def llama_cpp(scored, request, body):
    if request.path == "/v1/models":
        return models("llamacpp", meta={"n_vocab": 259, "n_ctx": 4096})
    if request.path == "/tokenize":
        return {"tokens": list(body["content"].encode())}
    read, written = scored(body["prompt"], body["n_predict"], body["n_probs"])
    steps = [
        {"id": token, "logprob": own, "top_logprobs": [{"id": key, "logprob": each} for key, each in top.items()]}
        for token, own, top in written
    ]
    return {"tokens": [each["id"] for each in steps], "tokens_evaluated": len(read), "completion_probabilities": steps}


def as_text(token):
    """SGLang's /v1/completions spells a lone byte in Latin-1."""
    return chr(token) if token < BOS else ("<s>", "</s>", "<pad>")[token - BOS]


@pytest.mark.parametrize(
    ("answer", "options", "note"),
    [
        (completions, {"alternatives": 1, "api": "vLLM", "dtype": "auto", "kv_dtype": "auto"}, "so few alternatives"),
        (partial(completions, owner="sglang", name=as_text, echoes=False), {"api": "openai"}, "scores no prompts"),
        (generate, {}, "sglang API"),
        (generate, {"api": "SGLang", "dtype": "bf16"}, "--dtype fp32 is sharper"),
        (llama_cpp, {}, "llama.cpp API"),
    ],
)
def test_each_format_is_read(stand_in, scored, judged, llama, answer, options, note):
    with stand_in(partial(answer, scored)) as url:
        result = judged(llama, url, tokens=24, **options)
    assert (result.verdict, result.cases) == ("pass", 6), result
    assert any(note in each for each in result.notes)
    assert any("no prefix hit" in each for each in result.notes)


def test_a_hidden_bos_is_named(stand_in, scored, judged, llama):
    def with_bos(prompt, *arguments):
        read, written = scored([BOS, *(prompt.encode() if isinstance(prompt, str) else prompt)], *arguments)
        return read if isinstance(prompt, str) else read[1:], written

    with stand_in(partial(generate, with_bos)) as url:
        numbers, tokens = judged(llama, url, tokens=24).findings
    assert "it puts a BOS (token 256) before prompts" in numbers.summary
    assert "it puts a BOS (id 256) before a text" in tokens.summary


def test_a_wrong_tokenizer_does_not_hide_an_error(stand_in, scored, judged, llama):
    def answer(request, body):
        return {"tokens": [1, 2]} if body else llama_cpp(scored, request, body)

    with stand_in(answer) as url:
        result = judged(llama, url, tokens=24)
    assert (result.verdict, result.findings) == ("error", [])
    assert "returns no log-probabilities" in result.reason
    assert "another tokenizer" in result.notes[-1]


def test_right_numbers_do_not_excuse_a_wrong_choice(stand_in, scored, judged, llama):
    def ends_on_the_last_alternative(prompt, new_tokens, top):
        read, [*written, (_, _, likeliest)] = scored(prompt, new_tokens, top)
        return read, [*written, (*list(likeliest.items())[-1], likeliest)]

    with stand_in(partial(generate, ends_on_the_last_alternative)) as url:
        result = judged(llama, url, tokens=24)
    assert [each.case for each in result.records if each.verdict == "fail"] == ["greedy choice"]
    assert "over its own likeliest" in result.findings[0].summary


def test_one_null_among_the_log_probabilities_fails(stand_in, scored, judged, llama):
    def with_nan(prompt, new_tokens, top):
        read, written = scored(prompt, new_tokens, top)
        return read, [
            (token, None if (len(read), at) == (14, 5) else own, top) for at, (token, own, top) in enumerate(written)
        ]

    with stand_in(partial(generate, with_nan)) as url:
        [finding] = judged(llama, url, tokens=24).findings
    assert finding.summary.startswith("decode: the error starts at position 18 (decoded) of a prompt of 14")
    assert "not finite" in finding.summary


@pytest.mark.parametrize(
    ("answer", "edit", "words"),
    [
        (completions, lambda reply: reply["choices"][0].update(logprobs=None), "returns no log-probabilities"),
        (generate, lambda reply: reply["meta_info"].pop("output_token_logprobs"), "returns no log-probabilities"),
        (llama_cpp, lambda reply: reply.pop("completion_probabilities", 0), "returns no log-probabilities"),
        (llama_cpp, lambda reply: reply.update(tokens_evaluated=25), "such as a BOS"),
        (completions, lambda reply: (reply["choices"][0]["logprobs"] or {"tokens": [0]})["tokens"].pop(), "in length"),
        (completions, lambda reply: reply["usage"].update(prompt_tokens=9), "truncates"),
        (completions, lambda reply: reply["choices"][0].update(logprobs=[1]), "not in this API's format"),
        (completions, lambda reply: reply["choices"][0].update(token_ids=[900]), "another model or tokenizer"),
    ],
)
def test_an_answer_that_cannot_be_judged_is_an_error(stand_in, scored, judged, llama, answer, edit, words):
    def edited(request, body):
        reply = answer(scored, request, body)
        if body:
            edit(reply)
        return reply

    with stand_in(edited) as url:
        result = judged(llama, url, tokens=24)
    assert result.verdict == "error"
    assert words in result.reason


@pytest.mark.parametrize(
    ("listing", "words"),
    [
        (models("vllm", "one", "two"), "lists one, two; --served-model"),
        (models("llamacpp", meta={"n_vocab": 32000}), "32,000 tokens and the checkpoint 259"),
        (models("vllm", max_model_len=32), "too short"),
        ([], "not in this API's format"),
    ],
)
def test_the_served_model_must_fit(stand_in, judged, llama, listing, words):
    with stand_in(lambda *_: listing) as url:
        assert words in judged(llama, url).reason
