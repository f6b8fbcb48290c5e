"""`Engine`'s arguments as flags, for every command that starts one."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from trueup.errors import CannotRun
from trueup.leftovers import scratch_folder

if TYPE_CHECKING:
    from trueup_engine import Engine


@dataclass(frozen=True)
class EngineOptions:
    """None leaves the choice to the engine."""

    device: Annotated[str | None, Option(help="cpu, cuda, cuda:N or npu. Default: a GPU or NPU if there is one.")] = (
        None
    )
    dtype: Annotated[str | None, Option(help="fp32, fp16 or bf16. Default: fp32 on a CPU, else the checkpoint's.")] = (
        None
    )
    kv_dtype: Annotated[str | None, Option(help="The cache's dtype: those, or fp8 (e4m3), or e5m2.")] = None
    backend: Annotated[str | None, Option(help="A backend's name. Default: the fastest for the device.")] = None
    decode_backend: Annotated[str | None, Option(help="Another backend for steps of one token per request.")] = None
    layout: Annotated[str | None, Option(help="The parallel layout. For example tp=4,dp=2,ep=2.")] = None
    page_size: Annotated[int | None, Option(help="Tokens per page. Default: 16, and 128 on Ascend.")] = None
    speculate: Annotated[str | None, Option(help="Speculative decoding: ngram, nextn, or an EAGLE checkpoint.")] = None
    draft_tokens: Annotated[int | None, Option(help="The most guessed tokens in a step. Default: 4.")] = None
    draft_branches: Annotated[int | None, Option(help="The most guesses for one place. Default: 1.")] = None
    pool_tokens: Annotated[int | None, Option(help="The KV pool's size. Default: from free memory.")] = None
    window_pool_tokens: Annotated[int | None, Option(help="The size of the pool for sliding-window layers.")] = None
    state_slots: Annotated[int | None, Option(help="Recurrent states to keep. Default: from free memory.")] = None
    step_tokens: Annotated[int | None, Option(help="The most tokens in one step.")] = None
    max_requests: Annotated[int | None, Option(help="The most requests that run at once. Default: 256.")] = None
    prefix_cache: Annotated[bool, Option(help="Reuse the keys of shared prefixes.")] = True
    graphs: Annotated[bool | None, Option("--graphs/--no-graphs", help="Graph replay. Default: on a GPU.")] = None
    graph_tokens: Annotated[int | None, Option(help="The most tokens per request in a graph. Default: 1.")] = None
    split_layers: Annotated[int | None, Option(help="Run long prompts this many layers a step, beside decoding.")] = (
        None
    )
    split_tokens: Annotated[int | None, Option(help="The least tokens of such a prompt. Default: 512.")] = None
    deterministic: Annotated[bool, Option(help="Bitwise the same logits, however requests are batched.")] = False
    rank_timeout: Annotated[float | None, Option(help="Seconds after which a rank has stalled. Default: 300.")] = None
    trace: Annotated[Path | None, Option(help="Dump every operation's tensors into this folder.")] = None
    trace_layer: Annotated[list[int] | None, Option(help="A layer to dump; may be repeated. Default: all.")] = None

    @contextmanager
    def open(self, model: str, **overrides: Any) -> Iterator["Engine"]:
        """An engine whose complaints about input, at the start or later, are raised as `CannotRun`."""
        from trueup.verifying.plan import TINY
        from trueup_engine import Engine, EngineError, Trace

        arguments = {name: value for name, value in asdict(self).items() if value is not None}
        if arguments.pop("decode_backend", None):
            arguments["backend"] = self.backend, self.decode_backend
        if arguments.pop("trace_layer", None) and not self.trace:
            raise CannotRun("--trace-layer needs --trace FOLDER")
        if self.trace:
            arguments["trace"] = Trace.to_folder(self.trace, self.trace_layer or None)
        try:
            with ExitStack() as stack:
                if model.startswith(TINY):
                    model, arguments["speculate"] = _tiny(model, self.speculate, stack.enter_context(scratch_folder()))
                yield stack.enter_context(Engine(model, **arguments | overrides))
        except EngineError as error:
            raise CannotRun(str(error)) from error


def _tiny(model: str, speculate: str | None, scratch: Path) -> tuple[str, str | Path | None]:
    """The checkpoint and the proposer that `trueup verify` makes with seed 0."""
    from trueup.tiny import write_tiny
    from trueup.verifying.driving import proposer
    from trueup.verifying.plan import TINY, Plan

    folder = write_tiny(model.removeprefix(TINY).lower(), scratch / "model")
    return str(folder), proposer(Plan(model, speculate=speculate), folder)


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's parameter `options: EngineOptions` by one flag per field."""
    flags = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in fields(EngineOptions)
    ]
    parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "options"] + flags

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        options = EngineOptions(**{flag.name: arguments.pop(flag.name) for flag in flags})
        command(**arguments, options=options)

    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags
