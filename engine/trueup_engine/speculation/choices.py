"""A head start after a draft, or with one. Only the device knows yet how many guesses held, so it chooses the rows.

A request's *strip* has a row for each position that it could run next, from the one after its root. If n guesses hold,
its rows are those from the nth on, and the first of them takes the token that was drawn after those guesses.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from trueup_engine.layers import Pass
from trueup_engine.replay import Bucket, Replay
from trueup_engine.runner import Runner
from trueup_engine.runs import Runs
from trueup_engine.step import Step

_NO_GUESS = -1


def choose_rows(
    replay: Replay, before: Step, places: Sequence[int], drawn: Tensor, step: Step, run: Pass, bucket: Bucket
) -> None:
    """Fill in the rows of `run`, which was planned for the longest outcome of the step `before`. `step` is padded.

    `places` says where its requests stand in `before`, and `drawn` has a token for each row there.
    """
    assert step.slack is not None
    nodes, buffers, lengths = replay.most_tokens, bucket.buffers[0].inputs, step.q_lens + step.slack
    sources, rows = _indices(before.q_lens.tobytes(), tuple(places), step.q_lens.tobytes(), step.rows, nodes)
    guesses, unused = list[int](), (_NO_GUESS,) * nodes
    for place in places:
        guesses += (*before.drafts[place].tokens, *unused)[:nodes] if before.drafts else unused
    strips, size = Runs.of(lengths), _strip_rows(step.rows, len(lengths), nodes)
    positions = strips.from_each(step.kv_lens - lengths)
    slots = [step.slots_at(retention, strips.owners, positions, size) for retention in step.page_tables]
    tables = sources, rows, np.array(guesses), np.fromiter(chain(*step.coming), np.int64), positions, *slots
    shapes = sources.shape, rows.shape, sources.shape, *[(size,)] * (2 + len(slots))
    drawn_rows, *uploaded = buffers.upload_each("choices", tables, np.int64, shapes)
    tokens = torch.index_select(drawn, 0, drawn_rows, out=buffers.scratch("drawn", sources.shape, torch.int64))
    if bucket.chooser:
        bucket.chooser([])
    else:
        choose = partial(_choose, replay.runner, run, tokens.view(-1, nodes), *uploaded)
        choose()
        bucket.chooser = replay.graphs.capture(choose)


def _strip_rows(rows: int, requests: int, nodes: int) -> int:
    """The most that the strips can have, and then one strip for all padding rows."""
    return rows + requests * (nodes - 1) + nodes


@lru_cache(maxsize=16)
def _indices(
    before: bytes, places: tuple[int, ...], now: bytes, rows: int, nodes: int
) -> tuple[np.ndarray, np.ndarray]:
    """From the two steps' `q_lens`: each node's row in the first, [requests * nodes], and a table [3, rows].

    That has each row's request, its place in the strips if no guess holds, and whether it is a root.
    """
    earlier, q_lens = np.frombuffer(before, np.int32), np.frombuffer(now, np.int32)
    slack, ends = earlier[list(places), None] - 1, earlier.cumsum()[list(places), None]
    sources, table = np.zeros((len(q_lens), nodes), np.int64), np.zeros((3, rows), np.int64)
    sources[: len(places)] = ends - 1 - np.maximum(slack - np.arange(nodes), 0)
    owners, depths, _ = Runs.of(q_lens)
    table[1] = _strip_rows(rows, len(q_lens), nodes) - nodes
    table[:, : len(owners)] = owners, np.arange(len(owners)) + (slack.cumsum() - slack[:, 0])[owners], depths == 0
    return sources.ravel(), table


def _choose(runner: Runner, run: Pass, drawn: Tensor, rows: Tensor, guesses: Tensor, *columns: Tensor) -> Tensor:
    """`drawn` is [requests, nodes], and `guesses` has the token that follows each node. It can be captured."""
    (owners, places, roots), (tokens, positions, *slots) = rows, columns
    held = (drawn == guesses.view_as(drawn)).view(torch.uint8).argmin(1)[owners]  # the first to fail; the last does
    chosen = places + held
    torch.where(roots > 0, drawn[owners, held], tokens[chosen], out=run.token_ids)
    for column, own in zip((positions, *slots), (run.positions, *run.slots), strict=True):
        torch.index_select(column, 0, chosen, out=own)
    runner.follow(run)
    return held
