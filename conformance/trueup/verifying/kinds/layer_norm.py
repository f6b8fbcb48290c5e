"""LayerNorm."""

from types import MappingProxyType

import numpy as np

from trueup.budgets.layer_norm import expected_layer_norm
from trueup.verifying.kinds import Evidence, Kind, Mistakes, in_dtype
from trueup_reference import Model


def _layer_norm(evidence: Evidence, actual: np.ndarray, model: Model) -> Mistakes:
    x, weight, bias = (evidence.call.arguments[name] for name in ("x", "weight", "bias"))
    eps = evidence.call.settings["eps"]
    yield "the bias is missing", {"bias": 0 * bias}
    yield "the weight is not applied", {"weight": np.ones_like(weight)}
    size = np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)
    uncentred = {
        "weight": weight * np.sqrt(x.var(-1, keepdims=True) + eps) / size,
        "bias": bias + weight * x.mean(-1, keepdims=True) / size,
    }
    yield "the mean is not subtracted, as in an RMSNorm", uncentred
    for other in (1e-5, 1e-6, 1e-12):
        yield f"eps is about {other:g}, not {eps:g}", {"eps": other}


KINDS = MappingProxyType({"layer_norm": Kind(in_dtype(expected_layer_norm), mistakes=_layer_norm)})
