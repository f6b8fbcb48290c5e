"""Paged attention. docs/reference/operations.md has the contract."""

from trueup.contract import Operation, Problem
from trueup.ops.attention.case import AttentionCase
from trueup.ops.attention.edge_cases import GROUPS, edge_cases, footholds
from trueup.ops.attention.strategy import strategy


def _problem(case: AttentionCase) -> Problem:
    from trueup.ops.attention.problem import AttentionProblem

    return AttentionProblem(case)


OPERATION = Operation(
    name="attention",
    required=("q", "k_cache", "v_cache", "page_table", "q_lens", "kv_lens", "scale"),
    optional=(
        *("causal", "window", "chunk", "softcap", "sinks"),
        *("k_scale", "v_scale", "tree_mask", "return_lse", "cross"),
    ),
    case_type=AttentionCase,
    groups=tuple(GROUPS),
    edge_cases=edge_cases,
    strategy=strategy,
    problem=_problem,
    fp8_parameters=("k_scale", "v_scale"),
    footholds=footholds,
)
