"""A recurrent layer cannot take tokens back, so each node of a draft leaves its state in a slot of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from trueup_engine.cache.pages import PADDING_PAGE
from trueup_engine.cache.states import ZEROS
from trueup_engine.layers import Pass, Sequences
from trueup_engine.step import Step


def node_table(step: Step) -> np.ndarray:
    """int32 [nodes, 4, requests]: row, length, read slot and write slot. An absent node's row is past the end."""
    assert step.state_slots is not None
    table = np.empty((step.draft_nodes, 4, -(-len(step.q_lens) // 4) * 4), np.int32)
    table[:] = np.array([step.rows, 1, ZEROS, PADDING_PAGE])[:, None]
    first_rows = step.q_lens.cumsum() - step.q_lens
    for index, (draft, slots) in enumerate(zip(step.drafts, step.state_slots, strict=False)):
        nodes = len(draft) + 1
        table[:nodes, 0, index] = first_rows[index] + np.arange(nodes)
        table[:nodes, 2, index] = slots[[0, *(parent + 1 for parent in draft.parents)]]
        table[:nodes, 3, index] = slots[1 : nodes + 1]
    return table


def node_by_node(recur: Callable[[Sequence[Tensor], Pass], Tensor], inputs: Sequence[Tensor], run: Pass) -> Tensor:
    """The nth nodes of all drafts run together, each as a request of one token that starts from its parent's slot."""
    if run.nodes is None:
        return recur(inputs, run)
    count, out = len(inputs[0]), None
    for rows, *sequences in run.nodes:
        record = run.record and run.record.within(rows.cpu().numpy())
        level = replace(run, sequences=Sequences(*sequences), single_tokens=True, record=record)
        inside = rows.clamp(max=count - 1)
        result = recur([each.index_select(0, inside) for each in inputs], level)
        out = result.new_zeros(count + 1, *result.shape[1:]) if out is None else out
        out.index_copy_(0, rows.long(), result)
    assert out is not None
    return out[:count]
