"""The sum over ranks after each part. The reference has no ranks, so `Inspection` makes this call itself."""

from types import MappingProxyType

import numpy as np

from trueup.budgets.reduce import expected_reduced
from trueup.verifying.kinds import Evidence, Kind, Mistakes, in_dtype
from trueup_reference import Model


def _reduce(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    terms = evidence.call.settings["terms"]
    for copies in range(2, 9):
        twice = np.concatenate([terms] * copies)
        yield (
            f"it is {copies} times the sum: something that was already whole is summed as if partial",
            {"terms": twice},
        )
    for index in range(len(terms) * (len(terms) > 1)):
        yield f"the ranks' terms are not summed: it is only that of the group's rank {index}", {"terms": terms[[index]]}
        yield f"the term of the group's rank {index} is left out", {"terms": np.delete(terms, index, 0)}


KINDS = MappingProxyType({"reduce": Kind(in_dtype(expected_reduced), mistakes=_reduce)})
