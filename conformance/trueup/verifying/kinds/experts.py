"""The router, its choice and weights, and the experts."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from trueup import mistaken_experts
from trueup.budgets.linear import expected_linear
from trueup.budgets.moe_experts import expected_experts
from trueup.budgets.moe_route import expected_choice, expected_weights
from trueup.verifying.kinds import Evidence, Kind, Mistakes, in_dtype
from trueup.verifying.kinds.core import KINDS as CORE
from trueup_reference import Model


def _of_call(mistakes: Callable[[Mapping[str, Any]], Mistakes]) -> Callable[..., Mistakes]:
    return lambda evidence, *_: mistakes(evidence.call.arguments)


def _router(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    yield from CORE["linear"].mistakes(evidence, actual, model)
    yield "the logits are rounded to 16 bits, where they must stay in float32", {"dtype": "bf16"}


KINDS = MappingProxyType(
    {
        "router": Kind(lambda _, dtype="fp32", **given: expected_linear(**given, dtype=dtype), mistakes=_router),
        "expert_choice": Kind(
            lambda _, **given: expected_choice(**given), mistakes=_of_call(mistaken_experts.of_choice), discrete=True
        ),
        "expert_weights": Kind(
            lambda _, **given: expected_weights(**given), mistakes=_of_call(mistaken_experts.of_weights)
        ),
        "experts": Kind(in_dtype(expected_experts), mistakes=_of_call(mistaken_experts.of_experts)),
    }
)
