"""What the right answer is, in float64 NumPy. Knows no pages, batches, ranks or backends."""

from trueup_reference.calls import Call, Observer
from trueup_reference.errors import ModelError
from trueup_reference.model import Model, load_model
from trueup_reference.operations import gated_activation, linear, rmsnorm, rope, token_probabilities
from trueup_reference.rounding import round_to
from trueup_reference.softmax_attention import attention, merge_states

__all__ = [
    "Call",
    "Model",
    "ModelError",
    "Observer",
    "attention",
    "gated_activation",
    "linear",
    "load_model",
    "merge_states",
    "rmsnorm",
    "rope",
    "round_to",
    "token_probabilities",
]
