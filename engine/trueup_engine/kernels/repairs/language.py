"""Where the interpreter follows Python and the compiler does not: scalar arguments, loop counters, `and`, `or`."""

import ast
import inspect
from collections.abc import Callable, Iterator
from functools import cache, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_semantic
from triton.runtime.jit import JITFunction

patch_language = interpreter._patch_lang
launch = InterpretedFunction.run


def _scalar(value: float, dtype: tl.dtype) -> tl.tensor:
    return interpreter_semantic.scalar_constant(value, dtype)


def _counter(*bounds: Any, **keywords: Any) -> Iterator[tl.tensor]:
    """A loop counter is a tensor as wide as its widest bound."""
    bounds += tuple(keywords[name] for name in ("arg1", "arg2") if keywords.get(name) is not None)
    if keywords.get("step") is not None:
        bounds = (*(0, *bounds)[-2:], keywords["step"])
    dtype = reduce(interpreter_semantic.integer_promote_impl, [interpreter_semantic.to_tensor(b).dtype for b in bounds])
    return (_scalar(index, dtype) for index in range(*bounds))


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Tensors combine elementwise; only a constant cuts the evaluation short."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    combine = interpreter_semantic.logical_and if is_and else interpreter_semantic.logical_or
    return reduce(combine, tensors) if tensors else value


def _negation(value: Any) -> Any:
    return interpreter_semantic.not_(value) if isinstance(value, tl.tensor) else not value


class _CompilerSemantics(ast.NodeTransformer):
    """Calls helpers on `interpreter_semantic`, a name that the interpreter gives every kernel."""

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] == "range":
            node.iter.func = self.helper("loop_counter", node.iter).func
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        return self.helper("logical", node, ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return self.helper("negation", node, node.operand) if isinstance(node.op, ast.Not) else node

    @staticmethod
    def helper(name: str, place: ast.AST, *arguments: ast.expr) -> ast.Call:
        function = ast.Attribute(ast.Name("interpreter_semantic", ast.Load()), name, ast.Load())
        return ast.copy_location(ast.Call(function, list(arguments), []), place)


@cache
def _patch_language_once() -> None:
    """The interpreter would patch all of `tl` again at each launch and at each call of a device function."""
    patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    tl.tensor.__bool__ = lambda self: bool(self.handle.data.item()) if self.handle.data.size == 1 else True


@cache
def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    return {parameter.name: parameter for parameter in JITFunction(function).params}


def _typed(value: Any, parameter: Any) -> Any:
    """A float argument is float32, not a weakly typed constant, and an annotation such as `tl.int64` holds."""
    if parameter is None or parameter.is_constexpr or not isinstance(value, int | float):
        return value
    if parameter.annotation_type:
        return _scalar(value, tl.str_to_ty(parameter.annotation_type, None))
    if isinstance(value, bool):
        return tl.tensor(TensorHandle(np.array([value]), tl.int1), tl.int1)
    return tl.tensor(TensorHandle(np.array([value], "f4"), tl.float32), tl.float32) if type(value) is float else value


def _run(kernel: InterpretedFunction, *args: Any, **kwargs: Any) -> None:
    _patch_language_once()
    parameters = _parameters(kernel.fn)
    if len(args) > len(parameters):
        raise TypeError(f"{kernel.fn.__name__} takes {len(parameters)} arguments but {len(args)} were given")
    later = list(parameters.values())[len(args) :]
    kwargs = {p.name: p.default for p in later if p.default is not inspect.Parameter.empty} | kwargs
    kwargs = {name: _typed(value, parameters.get(name)) for name, value in kwargs.items()}
    with np.errstate(all="ignore"):  # a GPU is silent about inf and NaN
        launch(kernel, *map(_typed, args, parameters.values()), **kwargs)


def install() -> None:
    own_transformer = interpreter.FunctionRewriter.ast_transformer
    interpreter.FunctionRewriter.ast_transformer = SimpleNamespace(
        visit=lambda tree: own_transformer.visit(_CompilerSemantics().visit(tree))
    )
    interpreter_semantic.loop_counter = _counter
    interpreter_semantic.logical = _logical
    interpreter_semantic.negation = _negation
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    InterpretedFunction.run = _run
    Autotuner._bench = lambda *args, **kwargs: [0.0, 0.0, 0.0]  # nothing to time here, so the first configuration wins
