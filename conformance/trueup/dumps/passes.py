"""One sequence's tensors, gathered from forward passes under the names of docs/reference/other-engines.md."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

INPUT = ":input"  # after a module's name, for what it was given
CHOICE = ":choice"  # after a router's name, for the experts' ids
TOKENS, LOGITS = "input_ids", "logits"
LAYER = re.compile(r"(?:^|\.)layers\.(\d+)(?:\.(?=\w)|(?=:)|$)")


@dataclass(frozen=True)
class Pass:
    tokens: list[int]
    tensors: dict[str, Tensor]  # each [tokens, values], but the head's may have only the last rows


@dataclass(frozen=True)
class Dump:
    tokens: list[int]
    tensors: Mapping[str, Tensor]  # as in `Pass`
    notes: list[str] = field(default_factory=list)


def one_sequence(ids: Any) -> list[int] | None:
    """None unless they are token ids [tokens] or [1, tokens]."""
    usable = isinstance(ids, Tensor) and not ids.is_floating_point() and ids.ndim and ids.numel() == ids.shape[-1]
    return ids.flatten().tolist() if usable else None


def is_head(name: str) -> bool:
    return name.rpartition(".")[2] in (LOGITS, "lm_head")


def by_token(name: str, tensor: Tensor, tokens: int) -> Tensor | None:
    """None if its first axis, after a batch of one, is not of the tokens."""
    while tensor.ndim > 2 and len(tensor) == 1:
        tensor = tensor[0]
    if tensor.ndim < 2 or not tensor.numel():
        return None
    if is_head(name):
        return tensor if tensor.ndim == 2 and len(tensor) <= tokens else None
    heads_as_rows = tensor.ndim == 2 and len(tensor) % tokens == 0
    return tensor.reshape(tokens, -1) if len(tensor) == tokens or heads_as_rows else None


def named_outputs(module: str, output: Any) -> dict[str, Tensor]:
    """What a module's return value means."""
    values = [each for each in (output if isinstance(output, tuple | list) else [output]) if isinstance(each, Tensor)]
    if ids := [each for each in values if each.dtype in (torch.int32, torch.int64)]:
        return {module + CHOICE: ids[0]}  # a router's other results differ in meaning from one engine to the next
    if len(values) == 2 and values[0].shape == values[1].shape:
        # A fused norm also returns the sum that it normalised. A layer's pair is a branch and the residual before it.
        return {module: values[0], module + INPUT: values[1]} if "norm" in module.rpartition(".")[2] else {}
    return {module: values[0]} if values else {}


def joined(passes: Sequence[Pass]) -> Dump:
    """A tensor counts if every pass has it. Of the head's rows, those count that run unbroken to the last token."""
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for each in passes:
        for name in each.tensors.keys() | parts.keys():
            tensor = each.tensors.get(name)
            if (
                tensor is None
                or len(tensor) < len(each.tokens)
                or any(x.shape[1] != tensor.shape[1] for x in parts[name][:1])
            ):
                parts[name].clear()
            if tensor is not None:
                parts[name].append(tensor)
    tokens = [token for each in passes for token in each.tokens]
    whole = {name: torch.cat(parts[name]) for name in sorted(parts) if parts[name]}
    return Dump(tokens, {name: each for name, each in whole.items() if len(each) == len(tokens) or is_head(name)})
