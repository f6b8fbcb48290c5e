import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trueup.cli._engine_options import EngineOptions, with_engine_options
from trueup.errors import CannotRun

_DEFAULT_TOKENS = 128
_LARGEST_PROMPT = 64 << 20  # bytes: over ten million tokens


def _piped_prompt() -> str:
    if len(content := sys.stdin.buffer.read(_LARGEST_PROMPT + 1)) > _LARGEST_PROMPT:
        raise CannotRun(f"the prompt is larger than the limit of {_LARGEST_PROMPT >> 20} MiB")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CannotRun(f"the prompt is not UTF-8 text, from byte {error.start} on; save it as UTF-8") from None


def _token_ids(text: str) -> list[int]:
    """As a list is printed, or with only spaces or commas between them."""
    words = text.strip().strip("[]()").replace(",", " ").split()
    if odd := [word for word in words if not re.fullmatch("[0-9]{1,18}", word)]:
        raise CannotRun(f'--ids takes token ids such as "1, 15, 27", and {odd[0][:40]!r} is not one')
    return list(map(int, words))


@with_engine_options
def command(
    model: Annotated[str, Argument(help="A checkpoint folder, a Hugging Face name, or tiny:FAMILY.")],
    prompt: Annotated[str, Argument(help="The text to continue, or - to read it from standard input.")],
    options: EngineOptions,
    ids: Annotated[
        bool, Option("--ids", help="The prompt and the output are token ids: no tokenizer is used.")
    ] = False,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, in the chat template.")] = False,
    image: Annotated[list[Path] | None, Option(help="An image to show first; may be repeated. Implies --chat.")] = None,
    max_tokens: Annotated[int | None, Option(help=f"Default: {_DEFAULT_TOKENS}, or what the context has left.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, Option(help="0 is off.")] = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="A text that ends the output; may be repeated.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end-of-sequence token.")] = False,
) -> None:
    """Continue a prompt with trueup's engine, and stream the text."""
    if prompt == "-":
        prompt = _piped_prompt()
    if ids and (chat or image or stop):
        raise CannotRun("--ids uses no tokenizer, so it does not go with --chat, --image or --stop")
    content: Any = _token_ids(prompt) if ids else prompt
    if image:
        if missing := [file for file in image if not file.exists()]:
            raise CannotRun(f"there is no image {missing[0]}")
        chat, content = True, [*({"type": "image", "image": file} for file in image), {"type": "text", "text": prompt}]
    with options.open(model) as engine:
        if chat:
            tokens = engine.chat_prompt([{"role": "user", "content": content}])
        else:
            tokens = content if ids else engine.tokenize(prompt)
        if max_tokens is None:
            max_tokens = max(1, min(_DEFAULT_TOKENS, engine.spec.context_length - len(tokens)))
        updates = engine.stream(
            tokens,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            seed=seed,
            stop=stop,
            ignore_eos=ignore_eos,
        )
        for update in updates:
            text = f"{update.token.token_id}{'' if update.completion else ' '}" if ids and update.token else update.text
            print(text, end="\n" if update.completion else "", flush=True)
            if update.completion and update.completion.finish_reason == "error":
                raise CannotRun(f"the model's logits are not finite in {engine.dtype}")
            if update.completion and not update.completion.text and max_tokens and not (chat or ids):
                print("trueup: the model ended at once; an instruction-tuned one may need --chat", file=sys.stderr)
