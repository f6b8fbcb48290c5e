"""A head start after a draft, or with one. Only the device knows yet how many guesses held, so it chooses the rows.

A request's *strip* has a row for each position that it could run next, from the one after its root. If n guesses hold,
its rows are those from the nth on, and the first of them takes the token that was drawn after those guesses.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trueup_engine.layers import Pass
from trueup_engine.replay import Bucket, Replay
from trueup_engine.runner import Runner
from trueup_engine.step import Step, last_indices

_NO_GUESS = -1


def choose_rows(
    replay: Replay, before: Step, places: np.ndarray | None, drawn: Tensor, step: Step, run: Pass, bucket: Bucket
) -> None:
    """Rewrite `run`, which was prepared for the longest outcome of the step `before`. `step` is padded.

    `places` says where its requests stand in `before`, if that has others too. `drawn` has a token for each row there.
    """
    nodes, buffers = replay.most_tokens, bucket.buffers[0].inputs
    tables = *_verdicts(before, places, len(step.q_lens), nodes), *_strips(step, nodes)
    sources, *uploaded = buffers.upload_each("choices", tables, np.int64)
    tokens = torch.index_select(drawn, 0, sources, out=buffers.scratch("drawn", sources.shape, torch.int64))
    if bucket.chooser:
        bucket.chooser([])
    else:
        choose = partial(_choose, replay.runner, run, tokens, *uploaded)
        choose()
        bucket.chooser = replay.graphs.capture(choose)


def _verdicts(before: Step, places: np.ndarray | None, requests: int, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each node's row in `before`, [requests * nodes], and the guess that follows it, [requests, nodes]."""
    counts = before.q_lens[:, None]
    guesses = np.full((len(counts), nodes), _NO_GUESS, np.int64)
    guesses[np.arange(1, nodes + 1) < counts] = [token for draft in before.drafts for token in draft.tokens]
    rows = counts.cumsum(0) - np.maximum(counts - np.arange(nodes), 1)
    if places is not None or requests != len(counts):
        chosen = np.zeros(requests, np.int64)  # a padding request repeats the first
        live = np.arange(len(counts)) if places is None else places
        chosen[: len(live)] = live
        rows, guesses = rows[chosen], guesses[chosen]
    return rows.ravel(), guesses


def _strips(step: Step, nodes: int) -> Sequence[np.ndarray]:
    """For each row its request, its place if no guess holds, and whether it is a root. Then the strips' columns."""
    assert step.slack is not None
    lengths = step.q_lens + step.slack
    size, live = step.rows + len(lengths) * (nodes - 1) + nodes, int(step.q_lens.sum())
    owners, places, roots = np.zeros((3, step.rows), np.int64)
    owners[:live] = np.arange(len(lengths)).repeat(step.q_lens)
    places[:live], places[live:] = last_indices(lengths.cumsum() - step.slack, step.q_lens), size - nodes
    roots[(step.q_lens.cumsum() - step.q_lens)[: len(step.request_ids)]] = 1
    tokens, positions = np.zeros((2, size), np.int64)
    coming = [token for each in step.coming for token in each]
    tokens[: len(coming)], positions[: len(coming)] = coming, last_indices(step.kv_lens, lengths)
    strips = replace(step, token_ids=tokens, positions=positions, q_lens=lengths)
    return owners, places, roots, tokens, positions, *map(strips.slots, step.page_tables)


def _choose(runner: Runner, run: Pass, drawn: Tensor, *tables: Tensor) -> Tensor:
    """It can be captured."""
    guesses, owners, places, roots, tokens, positions, *slots = tables
    drawn = drawn.view(guesses.shape)
    held = (drawn == guesses).view(torch.uint8).argmin(1)[owners]  # the first that fails; the last always does
    chosen = places + held
    torch.where(roots > 0, drawn[owners, held], tokens[chosen], out=run.token_ids)
    torch.index_select(positions, 0, chosen, out=run.positions)
    for column, own in zip(slots, run.slots, strict=True):
        torch.index_select(column, 0, chosen, out=own)
    runner.follow(run)
    return held
