"""Names the mistake behind a dump's first wrong tensor. With a tensor at hand, a porter's slips can be told apart."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import numpy as np
import torch

from trueup.dtypes import to_torch
from trueup.dumps.following import Checked, Follower
from trueup.verifying.foreign import Alteration, likely_mistake, unaltered
from trueup_reference import Call, Model

_UNRELATED = 0.5  # of a tensor's size; unrelated values are off by at least 1
_SAME = 0.03  # of a tensor's size: several roundings to bf16
_UNMASKED = MappingProxyType({"causal": False, "window": None, "chunk": None})
_LEAST_TOKENS = 8  # with fewer, some channel is near by chance
_MOST_SUSPECTS = 24  # operations; each of their mistakes costs a run of the reference


def likely_cause(follower: Follower, step: Checked) -> str | None:
    if step.operations == [follower.model.decoder.embedding] and _UNRELATED < np.median(step.errors) < np.inf:
        return "the dump is of other weights or other tokens, or its embedding is scaled"
    if not step.excused.all():
        slips, span = [*_slips(step), *_mixed_up_weights(follower.model, step)], {step.layer, *step.layers}
        own: list[set[int | None]] = [{step.layer}] if step.layer is not None and len(span) > 1 else []
        for layers in (*own, span):
            if mistake := likely_mistake(partial(follower.errors_under, step, layers), slips):
                return mistake
        if _permuted(follower, step):
            return (
                "it holds the right values with the channels in another order. If the port reorders weights on purpose,"
                " as for interleaved RoPE, leave such tensors out of the dump"
            )
    wide = [each for each in follower.dump.tensors.values() if each.dtype in (torch.float32, torch.float64)]
    for dtype in ("bf16", "fp16") if follower.formats.dtype == "fp32" else ():
        if 2 * sum(each.equal(each.to(to_torch(dtype)).to(each.dtype)) for each in wide) > len(wide):
            return f"most tensors hold only {dtype} values; if they were widened before saving, say --dtype {dtype}"
    return None


def _slips(step: Checked) -> Iterator[tuple[str, Alteration]]:
    """Each in one of the operations that made the tensor."""
    kinds = {call.name: call.kind for call in step.calls[-_MOST_SUSPECTS:]}
    for name, kind in kinds.items():
        leaf, there = name.rpartition(".")[2], partial(_only, {name})
        if kind == "linear":
            yield f"the weight of {leaf} is transposed", there(_transposed)
        if kind == "rmsnorm":
            yield f"the weight of {leaf} is all ones, as if it was never loaded", there(_unweighted)
            yield f"{leaf} is left out", there(_left_out)
        if kind == "attention":
            yield "query head h reads KV head h % kv_heads, as with repeat for repeat_interleave", there(_tiled_heads)
            yield "there is no causal mask", there(lambda call: replace(call, settings={**call.settings, **_UNMASKED}))
        if kind == "rope":
            yield "RoPE is left out", there(_unturned)
    if len(head_norms := {name for name in kinds if name.endswith(("q_norm", "k_norm"))}) > 1:
        yield "the norms of q and k are left out", _only(head_norms, _left_out)


def _mixed_up_weights(model: Model, step: Checked) -> Iterator[tuple[str, Alteration]]:
    """For a projection's own result: the weights of its shape in its layer, and its namesakes in the next layers."""
    if step.layer is None or not step.calls or (call := step.calls[-1]).kind != "linear":
        return
    shapes, prefix = model.decoder.shapes(), model.decoder.layer_prefix.format
    own = f"{prefix(step.layer)}{call.name}.weight"
    siblings = [name for name in shapes if name.startswith(prefix(step.layer)) and name != own]
    namesakes = [f"{prefix(step.layer + offset)}{call.name}.weight" for offset in (-1, 1)]

    def read(name: str, call: Call) -> Call:
        return replace(call, weights={**call.weights, "weight": model.tensors.read(name)})

    alike = [name for name in (*namesakes, *siblings) if own in shapes and shapes.get(name) == shapes[own]]
    for name in alike[:_MOST_SUSPECTS]:
        yield f"it was computed with {name}", _only({call.name}, partial(read, name))


def _only(names: set[str], change: Callable[[Call], Call]) -> Alteration:
    return lambda call: change(call) if call.name in names else call


def _transposed(call: Call) -> Call:
    """Unless it is square, that is the stored weight read as [in, out]."""
    weight = call.weights["weight"]
    return replace(call, weights={**call.weights, "weight": weight.reshape(weight.shape[::-1]).T})


def _unweighted(call: Call) -> Call:
    return replace(call, weights={"weight": np.ones_like(call.weights["weight"])})


def _left_out(call: Call) -> Call:
    return replace(call, kind="scale", weights={}, settings={"factor": 1.0})


def _unturned(call: Call) -> Call:
    return replace(call, settings={**call.settings, "inv_freq": 0 * call.settings["inv_freq"], "factor": 1.0})


def _tiled_heads(call: Call) -> Call:
    heads = np.arange(call.inputs["q"].shape[1]) % call.inputs["k"].shape[1]
    return replace(call, inputs={**call.inputs, **{name: call.inputs[name][:, heads] for name in "kv"}})


def _permuted(follower: Follower, step: Checked) -> bool:
    """Whether each dumped channel is another of the right ones, for all tokens."""
    tensor = follower.dump.tensors.get(step.name)
    if (
        tensor is None
        or len(tensor) < _LEAST_TOKENS
        or step.layer is None
        or step.excused.any()
        or not np.median(step.errors) > _UNRELATED
    ):
        return False
    dumped = tensor.double().numpy()
    right = dumped - follower.errors_under(step, (), [unaltered])[0].reshape(dumped.shape)
    sample = dumped[:, :: -(-dumped.shape[1] // 512)]
    nearest = (np.square(right).sum(0) - 2 * sample.T @ right).argmin(1)
    return bool(np.linalg.norm(sample - right[:, nearest]) < _SAME * np.linalg.norm(sample))
