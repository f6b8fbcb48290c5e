"""Records a dump from any torch module whose submodules are named as in the checkpoint."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from trueup.dumps.passes import INPUT, TOKENS, Pass, by_token, joined, named_outputs, one_sequence
from trueup.errors import CannotRun
from trueup.files import write_atomically

# Their inputs are results that no module returns: attention's, an activation's, and the residual stream.
_INPUT_WANTED = re.compile(r"(o_proj|out_proj|dense|down_proj|norm|norm_f)$")
_CACHE = frozenset({"cache", "past_key_values"})  # transformers' names for it


@contextmanager
def record_dump(model: nn.Module, path: str | Path, rename: Mapping[str, str] | None = None) -> Iterator[None]:
    """The calls of `model` in the block must read one sequence from its start: a prompt, then any decoding steps.

    Each takes the token ids as `input_ids` or as its first argument. The file is written when the block ends.
    `rename` gives the checkpoint's word for parts of the modules' names, as in {"blocks": "layers", "wo": "o_proj"}.
    """
    modules = _renamed(dict(model.named_modules()), rename or {})
    recorder = _Recorder(not _CACHE.isdisjoint(inspect.signature(model.forward).parameters))
    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(recorder.begin, with_kwargs=True))
        for name, module in modules.items():
            if _INPUT_WANTED.search(name):
                hooks.enter_context(module.register_forward_pre_hook(partial(recorder.note_input, name)))
            if name:
                hooks.enter_context(module.register_forward_hook(partial(recorder.note_output, name)))
        yield
    if not recorder.passes:
        raise CannotRun("the model was not called, so there is nothing to dump; hooks do not see model.forward()")
    dump = joined(recorder.passes)
    write_atomically(Path(path), save({TOKENS: torch.tensor(dump.tokens), **dump.tensors}))


def _renamed(modules: dict[str, nn.Module], rename: Mapping[str, str]) -> dict[str, nn.Module]:
    parts = {part for name in modules for part in name.split(".")}
    if unknown := [old for old in rename if old not in parts]:
        raise CannotRun(f"rename has {unknown[0]!r}, which is no part of any module's name, between its dots")
    renamed = {".".join(rename.get(part, part) for part in name.split(".")): each for name, each in modules.items()}
    if len(renamed) < len(modules):
        raise CannotRun("rename gives two modules the same name")
    return renamed


class _Recorder:
    def __init__(self, takes_cache: bool) -> None:
        self._takes_cache = takes_cache
        self.passes: list[Pass] = []
        self._seen: set[str] = set()

    def begin(self, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not (tokens := one_sequence(keywords.get(TOKENS, next(iter(arguments), None)))):
            raise CannotRun("a dump is of one sequence: call the model with token ids of shape [tokens] or [1, tokens]")
        start = sum(len(each.tokens) for each in self.passes)
        positions = keywords.get("position_ids", keywords.get("positions"))
        uncached = self._takes_cache and all(keywords.get(name) is None for name in _CACHE) and len(arguments) <= 1
        if (positions is not None and int(positions.flatten()[0]) != start) or (start and uncached):
            raise CannotRun(f"a dump is of one sequence, and this call does not go on from position {start}")
        self.passes.append(Pass(tokens, {}))
        self._seen.clear()

    def note_input(self, name: str, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if len(tensors) == 1:  # with two, it is a fused norm, which returns their sum
            self._note(name + INPUT, tensors[0])

    def note_output(self, name: str, _: nn.Module, arguments: Any, output: Any) -> None:
        for key, tensor in named_outputs(name, output).items():
            self._note(key, tensor)

    def _note(self, name: str, tensor: Tensor) -> None:
        if not self.passes:
            return
        current = self.passes[-1]
        if name in self._seen:  # a module that runs twice in a pass has no one result
            current.tensors.pop(name, None)
        elif (rows := by_token(name, tensor, len(current.tokens))) is not None:
            current.tensors[name] = rows.detach().to("cpu", copy=True)  # later operations may work in place
        self._seen.add(name)
