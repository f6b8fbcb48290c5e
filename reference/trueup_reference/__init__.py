"""What the right answer is, in float64 NumPy. Knows no pages, batches, ranks or backends."""

from trueup_reference.rounding import round_to
from trueup_reference.softmax_attention import attention, merge_states

__all__ = ["attention", "merge_states", "round_to"]
