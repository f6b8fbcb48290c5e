"""What endpoints and dumps share: how somebody else's engine may round, and mistakes that would explain its errors."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trueup.budgets.model import Formats, cast, rms
from trueup.dtypes import ARITHMETIC, FP8, canonical
from trueup.files import at_home
from trueup.precision import DECLARABLE, parse_precision
from trueup.results import Result, exit_status
from trueup.verifying.kinds import emulated_call
from trueup.verifying.w8a8 import W8A8, with_8_bit_inputs
from trueup_reference import Call

Alteration = Callable[[Call], Call]
_LEFT_OVER = 0.3  # of the error, once a mistake explains it
_STEP = 0.01  # of a fitted constant's logarithm, for a derivative
_ATTENTION = ("attention", "latent_attention")


def formats_of(dtype: str, kv_dtype: str | None, precision: str) -> Formats:
    """fp8 stands for bf16 with an e4m3 cache."""
    dtype, kv_dtype = canonical(dtype), kv_dtype and canonical(kv_dtype)
    if dtype not in ARITHMETIC:
        dtype, kv_dtype = "bf16", kv_dtype or dtype
    kv_dtype = FP8[0] if kv_dtype == "fp8" else kv_dtype or dtype
    return Formats(dtype, kv_dtype, parse_precision(precision, (*DECLARABLE, *W8A8.values())))


def label_of(formats: Formats) -> str:
    return "+".join(dict.fromkeys((formats.dtype, formats.kv_dtype)))


def stored_path(name: str | Path) -> str:
    """For a reproducer, which may run in any folder. A Hugging Face name stays as it is."""
    path = at_home(name)
    return str(path.resolve() if path.exists() else name)


def replayed(result: Result) -> int:
    """Prints it, and gives the exit status."""
    from rich.console import Console

    from trueup.terminal import print_result

    print_result(Console(highlight=False), result)
    return exit_status([result])


def foreign_call(call: Call, formats: Formats, random: np.random.Generator) -> Any:
    if call.kind == "router":
        return emulated_call(replace(call, kind="linear"), formats, random)
    result = with_8_bit_inputs(call, formats, random)
    return cast(result, formats.dtype) if call.kind == "expert_weights" else result


def unaltered(call: Call) -> Call:
    return call


def _setting(kinds: Sequence[str], name: str, change: Callable[[Any], Any]) -> Alteration:
    def alter(call: Call) -> Call:
        if call.kind not in kinds or call.settings.get(name) is None:
            return call
        return replace(call, settings={**call.settings, name: change(call.settings[name])})

    return alter


def _weight(kind: str, name: str, change: Callable[[np.ndarray], Any]) -> Alteration:
    def alter(call: Call) -> Call:
        if call.kind != kind or name not in call.weights:
            return call
        return replace(call, weights={**call.weights, name: change(call.weights[name])})

    return alter


def _up_before_gate(call: Call) -> Call:
    if call.kind != "gated_activation":
        return call
    return replace(call, inputs={"x": np.roll(call.inputs["x"], call.inputs["x"].shape[-1] // 2, -1)})


def _rebased(factor: float) -> Alteration:
    return _setting(("rope",), "inv_freq", lambda each: each * factor ** -(np.arange(len(each)) / len(each)))


def _scaled(kinds: Sequence[str], name: str) -> Callable[[float], Alteration]:
    return lambda factor: _setting(kinds, name, lambda value: value * factor)


@dataclass(frozen=True)
class _Constant:
    name: str
    times: Callable[[float], Alteration]


def _mistakes() -> tuple[Mapping[str, Alteration], Sequence[_Constant]]:
    definite = {
        "RoPE pairs the wrong channels": _setting(("rope",), "interleaved", lambda value: not value),
        "RoPE's attention factor is missing": _setting(("rope",), "factor", lambda _: 1.0),
        "the sliding window is ignored": _setting(_ATTENTION, "window", lambda _: None),
        "the sliding window is one key too long": _setting(_ATTENTION, "window", lambda keys: keys + 1),
        "the sliding window is one key too short": _setting(_ATTENTION, "window", lambda keys: max(1, keys - 1)),
        "the attention chunks are ignored": _setting(_ATTENTION, "chunk", lambda _: None),
        "the attention sinks are ignored": _weight("attention", "sinks", lambda _: None),
        "the biases of projections are missing": _weight("linear", "bias", lambda _: None),
        "the norms multiply by 1 + weight": _weight("rmsnorm", "weight", lambda weight: 1 + weight),
        "the gate and what it multiplies are swapped": _up_before_gate,
        "the activation is GELU": _setting(("gated_activation",), "activation", lambda _: "gelu"),
        "the norms' eps is far too small": _setting(("rmsnorm",), "eps", lambda eps: eps / 1000),
        "the experts' weights are not renormalised": _setting(("expert_weights",), "renormalise", lambda _: False),
    }
    constants = (
        _Constant("the RoPE base", _rebased),
        _Constant("the softmax scale", _scaled(_ATTENTION, "scale")),
        _Constant("the norms' eps", _scaled(("rmsnorm",), "eps")),
        _Constant("the routed experts' scale", _scaled(("expert_weights",), "scale")),
    )
    return definite, constants


@np.errstate(all="ignore")
def likely_mistake(
    errors_under: Callable[[Sequence[Alteration]], list[np.ndarray]], more: Iterable[tuple[str, Alteration]] = ()
) -> str | None:
    """`errors_under` gives the engine's signed errors against the reference, with each alteration made in that."""
    known, constants = _mistakes()
    definite = {**known, **dict(more)}
    nudged = [constant.times(math.exp(_STEP)) for constant in constants]
    plain, *others = errors_under([unaltered, *nudged, *definite.values()])
    if not np.isfinite(plain).all():
        return None
    left = dict(zip(definite, map(rms, others[len(nudged) :]), strict=True))
    # Of the constants, only the one whose slope follows the errors best is fitted, by Gauss-Newton on its logarithm.
    alignments = [abs(np.nan_to_num(np.dot(plain, plain - each) / rms(plain - each))) for each in others[: len(nudged)]]
    best = int(np.argmax(alignments))
    constant, here, near, logarithm = constants[best], plain, others[best], 0.0
    for _ in range(3 if min(left.values()) > _LEFT_OVER * rms(plain) / 10 and alignments[best] else 0):
        slope = (here - near) / _STEP
        logarithm += float(np.nan_to_num(np.dot(here, slope) / np.dot(slope, slope)).clip(-1.5, 1.5))
        here, near = errors_under([constant.times(math.exp(logarithm + step)) for step in (0, _STEP)])
    left[f"{constant.name} is about {math.exp(logarithm):.3g} times the checkpoint's"] = rms(here)
    words = min(left, key=lambda each: np.nan_to_num(left[each], nan=np.inf))
    return words if left[words] <= _LEFT_OVER * rms(plain) else None
