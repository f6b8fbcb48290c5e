"""An operation's goldens: how they are made, what the reference makes of stored inputs, and the rules that judge."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup.budgets.attention import expected_attention
from trueup.budgets.core import LIMIT, Expected
from trueup.budgets.golden import expected_counts
from trueup.budgets.sample import candidates
from trueup.case_ids import case_id, parse_case
from trueup.contract import Case, Outputs, Problem
from trueup.errors import CannotRun
from trueup.goldens.choosing import chosen_cases
from trueup.goldens.manifest import COUNTS, ELEMENTS, StoredCase
from trueup.goldens.tensors import Arrays, Golden
from trueup.ops import load_operation
from trueup.ops._problems import ArrayProblem, to_tensor
from trueup.ops.sample.problem import NEUTRAL
from trueup.precision import STANDARD, Precision
from trueup_reference import token_probabilities
from trueup_reference.softmax_attention import Options

MADE = (
    "Inputs follow from each case's id, through the raw bits of PCG64, and are rounded to their dtypes. Answers are"
    " trueup_reference's on those inputs, in float64. Budgets are derived in trueup.budgets."
)
Arguments = Mapping[str, Any]


def make_goldens(op: str) -> Iterator[Golden]:
    operation = load_operation(op)
    for dtype, case in dict.fromkeys(chosen_cases(operation)):
        problem = operation.problem(case)
        arguments = problem.arguments("cpu")
        inputs = {name: _array(value) for name, value in arguments.items() if isinstance(value, Tensor)}
        others = {name: value for name, value in arguments.items() if name not in inputs}
        scalars = json.loads(json.dumps(others))  # as they will be read back
        expected = _from_reference(case, inputs | scalars, STANDARD)
        outputs = [
            {"name": name, "dtype": each.dtype, "in_place": name in problem.written} for name, each in expected.items()
        ]
        rule = COUNTS if op == "sample" else ELEMENTS
        stored = StoredCase(case_id(case), case.describe(), rule, [dtype], scalars, sorted(case.parameters()), outputs)
        yield Golden(stored, inputs, *_split(expected))


def recomputed(golden: Golden, precision: Precision = STANDARD) -> Golden:
    """With today's answers and budgets for the stored inputs."""
    expected = _from_reference(parse_case(golden.case.id), golden.inputs | golden.case.scalars, precision)
    return Golden(golden.case, golden.inputs, *_split(expected))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().view(torch.uint8).numpy().view(str(tensor.dtype).removeprefix("torch."))


def _split(expected: Mapping[str, Expected]) -> tuple[Arrays, Arrays]:
    answers = {name: each.value.astype(np.float64) for name, each in expected.items()}
    return answers, {name: (LIMIT * each.spread).astype(np.float32) for name, each in expected.items()}


def _from_reference(case: Case, arguments: Arguments, precision: Precision) -> Mapping[str, Expected]:
    """The case supplies only dtypes and sizes."""
    if case.op == "attention":
        return _attention(case, arguments, precision)
    if case.op == "sample":
        return _sample(case, arguments)
    problem = load_operation(case.op).problem(case)
    if not isinstance(problem, ArrayProblem):
        raise CannotRun(f"{__name__} cannot yet give stored inputs to the reference of {case.op}")
    expected = problem.budget(dict(arguments), precision)
    if case.op == "merge_states":  # two empty states give any finite output, and an infinite LSE of either sign
        empty = np.isinf(expected["lse"].value)
        free = {"out": empty[..., None], "lse": empty}
        return {
            name: replace(each, spread=np.where(free[name], np.inf, each.spread)) for name, each in expected.items()
        }
    return expected


def _attention(case: Any, arguments: Arguments, precision: Precision) -> dict[str, Expected]:
    shared = ("scale", "causal", "window", "chunk", "softcap", "sinks", "k_scale", "v_scale")
    options, tree = Options(**{name: arguments[name] for name in shared}), arguments["tree_mask"]
    parts = []
    lengths = arguments["q_lens"], arguments["kv_lens"], arguments["q_lens"].cumsum()
    for pages, new, keys, end in zip(arguments["page_table"], *lengths, strict=True):
        if new:
            rows = slice(end - new, end)
            q = arguments["q"][rows].astype(np.float32)
            k, v = (np.concatenate(arguments[name][pages])[:keys].astype(np.float32) for name in ("k_cache", "v_cache"))
            own = options if tree is None else replace(options, tree_mask=tree[rows, :new])
            parts.append(expected_attention(q, k, v, own, case.dtype, case.kv_dtype, precision))
    names = ("out", "lse") if arguments["return_lse"] else ("out",)
    return {name: _joined([part[index] for part in parts]) for index, name in enumerate(names)}


def _joined(parts: list[Expected]) -> Expected:
    values, spreads = zip(*((part.value, part.spread) for part in parts), strict=True)
    return Expected(np.concatenate(values), np.concatenate(spreads), parts[0].dtype)


def _sample(case: Any, arguments: Arguments) -> dict[str, Expected]:
    chances, given = [], [name for name in NEUTRAL if arguments[name] is not None]
    for row, logits in enumerate(arguments["logits"][: case.prompts]):
        settings = {name: arguments[name][row].item() for name in given}
        if ((kept := candidates(logits, **settings)).possible != kept.sure).any():
            raise CannotRun(f"{case_id(case)} cannot be a golden: a filter cuts between tokens that tie")
        chances.append(token_probabilities(logits, **settings))
    return {"tokens": expected_counts(np.array(chances), case.draws)}


def shares(actual: np.ndarray, answer: np.ndarray, budget: np.ndarray) -> np.ndarray:
    """The rule `elements`: the share of its budget that each element uses."""
    if actual.shape != answer.shape:
        return np.full(answer.shape, np.inf)
    used = Expected(answer, budget.astype(np.float64) / LIMIT, "").used(actual)
    alike = (np.isfinite(actual) == np.isfinite(answer)) & ~np.isnan(actual)
    return np.where(np.isinf(budget), np.where(alike, 0, np.inf), used)


def counted(tokens: np.ndarray, distributions: int, vocabulary: int) -> np.ndarray:
    """For the rule `counts`. Row r draws from distribution r % distributions; a stray token spoils all its counts."""
    drawn = tokens.reshape(-1, distributions, 1)
    counts = (drawn == np.arange(vocabulary)).sum(axis=0)
    return np.where(counts.sum(axis=1, keepdims=True) == len(drawn), counts, np.nan)


class StoredProblem(Problem):
    """Lets the harness call a kernel on a golden's inputs, and check the form of what comes back."""

    def __init__(self, golden: Golden) -> None:
        self.golden = golden
        vars(self)["written"] = tuple(output["name"] for output in golden.case.outputs if output["in_place"])

    def arguments(self, device: str) -> dict[str, Any]:
        return self.golden.case.scalars | {name: to_tensor(x, device) for name, x in self.golden.inputs.items()}

    def expected(self, precision: Precision) -> Mapping[str, Expected]:
        """Only the shapes and dtypes count."""
        golden, forms = self.golden, {}
        for output in golden.case.outputs:
            like = golden.inputs["seeds"] if golden.case.rule == COUNTS else golden.answers[output["name"]]
            forms[output["name"]] = Expected(like, like, output["dtype"])
        return forms

    def comparable(self, outputs: Outputs) -> Outputs:
        """In the shapes of the answers."""
        if self.golden.case.id.startswith(("moe_route:", "index_topk:")):  # in any order, and stored by their ids
            order = outputs["ids"].argsort()
            return {name: np.take_along_axis(each, order, 1) for name, each in outputs.items()}
        if self.golden.case.rule != COUNTS:
            return outputs
        return {name: counted(tokens, *self.golden.answers[name].shape) for name, tokens in outputs.items()}
