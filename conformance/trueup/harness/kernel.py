"""Calls a kernel under its contract. Everything here runs in the worker process."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup.contract import Outputs, Problem
from trueup.dtypes import TORCH_NAMES
from trueup.errors import CannotRun, full_disk
from trueup.hardware import prepare_process
from trueup.harness.subject import Subject
from trueup.harness.targets import load_target, named_options
from trueup.harness.tracebacks import own_traceback, unwrapped
from trueup.ops import load_operation
from trueup.precision import Precision, parse_precision
from trueup.stand_in import stands_in
from trueup_engine.backends import OWN_KERNELS
from trueup_engine.errors import RanksDisagree
from trueup_engine.kernels import interpreter

_SAME_WIDTH = (torch.uint8, torch.int16, torch.int32, torch.int64)


class Declined(Exception):
    pass


class Breach(Exception):
    """The kernel broke its contract in some way other than a wrong value."""

    def __init__(self, kind: str, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.kind, self.detail = kind, detail


@contextmanager
def contract_errors() -> Iterator[None]:
    """Whatever the code under test raises becomes `Declined` or `Breach`."""
    try:
        yield
    except RanksDisagree as error:
        raise Breach("collectives", f"stops, since {error}") from None
    except BaseException as error:
        for cause in unwrapped(error):
            if isinstance(cause, NotImplementedError):
                raise Declined(_first_line(cause) or "not implemented") from None
            if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(cause):
                raise Declined("out of memory") from None
            if full := full_disk(cause):  # under a trace or a compiler's cache, and no fault of the code
                raise full from None
        detail = own_traceback(error, skip=2)  # this function's frame, and that of its caller
        raise Breach("exception", f"raises {type(cause).__name__}: {_first_line(cause)}", detail) from None


class Kernel:
    def __init__(self, subject: Subject) -> None:
        self.operation = load_operation(subject.op)
        self.device = prepare_process(subject.device)
        self.function = load_target(subject)
        self.named = named_options(self.function, self.operation, subject.target)
        try:
            declared = parse_precision(getattr(self.function, "precision", ()))
        except TypeError:
            raise CannotRun(f"{subject.target}.precision must be a string such as 'scores16'") from None
        self.precision = subject.precision | declared
        self.ours = subject.target in OWN_KERNELS
        self._on_stand_in = stands_in(subject.target, self.device)
        self.seconds = 0.0  # of the last call

    @property
    def emulated(self) -> bool:
        return self._on_stand_in or interpreter.has_run()

    def call(self, arguments: Mapping[str, Any]) -> Any:
        passed = {name: arguments[name] for name in (*self.operation.required, *self.named) if name in arguments}
        self._synchronize()
        start = time.perf_counter()
        with contract_errors(), torch.no_grad():
            result = self.function(**passed)
            self._synchronize()
        self.seconds = time.perf_counter() - start
        return result

    def _synchronize(self) -> None:
        if self.device != "cpu":
            torch.accelerator.synchronize()

    def outputs(self, problem: Problem, precision: Precision, arguments: dict[str, Any] | None = None) -> Outputs:
        """The kernel's results as float64, once their form is right and its inputs are unchanged."""
        arguments = arguments or problem.arguments(self.device)
        inputs = {
            name: problem.watched(name, value)
            for name, value in arguments.items()
            if isinstance(value, Tensor) and name not in problem.written
        }
        before = {name: _bits(tensor).clone() for name, tensor in inputs.items()}
        layouts = {name: _layout(arguments[name]) for name in inputs}
        result = self.call(arguments)
        moved = [name for name in inputs if layouts[name] != _layout(arguments[name])]
        if modified := moved or _changed(before, inputs):
            raise Breach("mutation", f"modifies its input {modified[0]}, which must come back unchanged")

        expected = problem.expected(precision)
        returned = [name for name in expected if name not in problem.written]
        tensors = {name: problem.watched(name, arguments[name]) for name in problem.written}
        if len(returned) > 1 and not (isinstance(result, tuple | list) and len(result) == len(returned)):
            raise Breach("type", f"returns {_kind_of(result)}, not the tuple ({', '.join(returned)})")
        tensors.update(zip(returned, result if len(returned) > 1 else [result], strict=False))
        for name in returned:
            self._check_form(name, tensors[name], expected[name].value.shape, expected[name].dtype)
        return {name: _as_float64(tensor) for name, tensor in tensors.items()}

    def _check_form(self, name: str, tensor: Any, shape: tuple[int, ...], dtype: str) -> None:
        if not isinstance(tensor, Tensor):
            raise Breach("type", f"returns {_kind_of(tensor)} for {name}, not a tensor")
        if tensor.device.type != torch.device(self.device).type:
            raise Breach("device", f"returns {name} on the wrong device: {tensor.device}, not {self.device}")
        if tensor.shape != shape:
            raise Breach("shape", f"returns {name} in the wrong shape: {list(tensor.shape)}, not {list(shape)}")
        if tensor.dtype != (right := getattr(torch, TORCH_NAMES.get(dtype, dtype))):
            raise Breach("dtype", f"returns {name} in the wrong dtype: {tensor.dtype}, not {right}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _kind_of(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"one {type(value).__name__}"


def _bits(tensor: Tensor) -> Tensor:
    """NaN then equals itself."""
    return tensor.view(_SAME_WIDTH[tensor.element_size().bit_length() - 1])


def _changed(before: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> list[str]:
    """`torch.equal` is slow on a CPU, and would wait for an accelerator once for each tensor."""
    pairs = [(bits, _bits(tensors[name])) for name, bits in before.items()]
    if all(bits.is_cpu for bits, _ in pairs):
        equal = [np.array_equal(bits.numpy(), now.numpy()) for bits, now in pairs]
    else:
        equal = torch.stack([(bits == now).all() for bits, now in pairs]).tolist()
    return [name for name, same in zip(before, equal, strict=True) if not same]


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr()


def _as_float64(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().to(torch.float64, copy=True).numpy()
