"""Faults of speculation. Those in a draft model leave every output right, so only its own logits show them."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup.detection.kinds import BIASED, DISAGREE, DROPPED, PADDING, PHASE, PREFIX, SNAPSHOT, SPLIT, STALE, TREE
from trueup.engine_faults import EngineFault, wrap
from trueup.engine_faults.miscalling import updating, without_drafts
from trueup.results import Result
from trueup.speculating import Trial
from trueup.speculating.checking import check
from trueup.speculating.distribution import TEMPERATURE, VOCABULARY
from trueup.verifying.checks import verify_here
from trueup.verifying.kept_ranks import KeptRanks
from trueup.verifying.plan import Plan
from trueup_engine import Draft, Engine
from trueup_engine.cache.states import ZEROS
from trueup_engine.parallel.stage import Stage
from trueup_engine.request import Outcome, Request, Scored
from trueup_engine.speculation.drafter import Level
from trueup_engine.speculation.speculator import _Node, by_node
from trueup_engine.step import Step, last_indices

Plant = Callable[[Any], None]  # changes an engine


@dataclass(frozen=True)
class SpeculationFault(EngineFault):
    found: str  # words that the first finding must have
    subject: Plan | Trial
    plant: Plant = lambda _: None
    stage: type[Stage] = Stage
    options: Callable[[], Mapping[str, Any]] = dict  # replace those of the engine

    def detect(self, ranks: KeptRanks | None = None) -> Result:
        kind = type("Planted", (Engine,), {"stage": self.stage})
        make = kind if self.stage is Stage else partial((ranks or KeptRanks(2)).engine, kind=kind)

        def engine(*arguments: Any, **options: Any) -> Engine:
            self.plant(made := make(*arguments, **{**options, **self.options()}))
            return made

        return (
            check(self.subject, None, engine) if isinstance(self.subject, Trial) else verify_here(self.subject, engine)
        )


def _plan(family: str, speculate: str = "ngram", branches: int = 3, layout: str | None = None) -> Plan:
    return Plan(
        f"tiny:{family}", "cpu", "fp32", None, "torch", layout, tokens=40, speculate=speculate, draft_branches=branches
    )


def _running(edit: Callable[[Step], Step], *, in_draft: bool = False) -> Plant:
    def plant(engine: Any) -> None:
        rank = engine._loop.rank.drafting if in_draft else engine._loop.rank
        wrap(rank.runner, "prepare", lambda real, step, buffers: real(edit(step), buffers))

    return plant


def _as_chains(step: Step) -> Step:
    return replace(step, drafts=tuple(Draft(each.tokens, tuple(range(len(each)))) for each in step.drafts))


def _positions_by_index(step: Step) -> Step:
    positions = last_indices(step.kv_lens, step.q_lens)
    return replace(step, positions=np.pad(positions, (0, step.rows - len(positions))))


def _dirty_if_draft_sized(step: Step) -> Step:
    assert step.state_slots is not None
    slots = step.state_slots.copy()
    taken = (step.q_lens == Plan.draft_tokens + 1) & (slots[:, 0] == ZEROS)
    slots[taken, 0] = slots[taken, 1]
    return replace(step, state_slots=slots)


def _no_moves(rank: Any) -> None:
    wrap(rank, "tidy", lambda real, chores: real({key: each._replace(moves=[]) for key, each in chores.items()}))


def _state_by_count(engine: Any) -> None:
    def keep(real: Callable[..., None], lease: Any, path: Sequence[int]) -> None:
        slots = lease.states.slots
        slots[len(path)], slots[1 + path[-1]] = slots[1 + path[-1]], slots[len(path)]
        real(lease, path)

    wrap(engine.cache, "keep", keep)


def _features_by_count(engine: Any) -> None:
    def commit(real: Callable[..., Any], *arguments: Any) -> Any:
        updates, path = real(*arguments)
        return updates, range(len(path))

    wrap(engine.speculator, "commit", commit)


def _levels_at_one_position(engine: Any) -> None:
    def step(real: Callable[..., Step], lane: Any, works: Any, level: int) -> Step:
        return replace(right := real(lane, works, level), positions=right.positions - level)

    wrap(engine.drafter, "step", step)


def _without_d2t(engine: Any) -> None:
    model = engine._loop.rank.drafting.model
    model.token_ids = torch.arange(len(model.token_ids))


def _with_outcomes(edit: Callable[[Draft, int, Scored], int]) -> Plant:
    """`edit` gives a node's token, from the one that it drew, which comes with the whole distribution."""

    def commit(real: Callable[..., Any], *arguments: Any) -> Any:
        *others, draft, outcomes = arguments
        drawn = [each.sampled for each in outcomes]
        edited = [Outcome(replace(each, token_id=edit(draft, node, each))) for node, each in enumerate(drawn)]
        return real(*others, draft, edited)

    def plant(engine: Any) -> None:
        wanted = {"top_logprobs": VOCABULARY}
        wrap(engine, "_request", lambda real, prompt, params, changes: real(prompt, params, changes | wanted))
        wrap(engine.speculator, "commit", commit)

    return plant


def _second_chance(engine: Any) -> None:
    again = random.Random(0)

    def token(draft: Draft, node: int, drawn: Scored) -> int:
        weights = np.exp(np.array(list(drawn.top.values())) / TEMPERATURE).tolist()
        rejected = node in draft.parents and draft.child(node, drawn.token_id) is None
        return again.choices(list(drawn.top), weights)[0] if rejected else drawn.token_id

    _with_outcomes(token)(engine)


def _likeliest_if_guessed(draft: Draft, node: int, drawn: Scored) -> int:
    return likeliest if draft.child(node, likeliest := next(iter(drawn.top))) else drawn.token_id


def _with_nodes(edit: Callable[[_Node, Request], _Node]) -> Plant:
    """`edit` changes what the sampler reads of a guessed node, given its request."""

    def read_out(real: Callable[..., Any], step: Step, hidden: Tensor, requests: Any, *others: Any) -> Any:
        nodes, views = by_node(step, requests)
        owners = {each.seed: each for each in requests}
        edited = [edit(each, owners[each.seed]) if isinstance(each, _Node) else each for each in list[Any](views)]
        return real(replace(nodes, drafts=()), hidden, edited, *others)

    return lambda engine: wrap(engine._loop, "_read_out", read_out)


def _one_seed(node: _Node, request: Request) -> _Node:
    return node._replace(prompt_length=request.prompt_length + len(node.tokens) - len(request.tokens))


class _AnyParent(Draft):
    def child(self, node: int, token: int) -> int | None:
        return self.tokens.index(token, node) + 1 if token in self.tokens[node:] else None


def _any_parent(engine: Any) -> None:
    def commit(real: Callable[..., Any], *arguments: Any) -> Any:
        *others, draft, outcomes = arguments
        return real(*others, _AnyParent(draft.tokens, draft.parents), outcomes)

    wrap(engine.speculator, "commit", commit)


class SplitByRequests(Stage):
    def batches(self, steps: Sequence[Step]) -> list[Sequence[Step]]:
        batches, [whole] = super().batches(steps), steps
        if len(batches) == 2 and whole.drafts and whole.longest_query <= whole.draft_nodes:
            [first], [second] = batches
            rows = slice(len(first.q_lens), len(first.q_lens) + second.rows)
            batches[1] = [replace(second, token_ids=whole.token_ids[rows], positions=whole.positions[rows])]
        return batches


class GathersPaddedCount(Stage):
    def draft_step(self, level: Level) -> tuple[Tensor, Tensor | None]:
        link: Any = self.mesh.stage.link
        real, first = link.all_gather, level.steps[0]
        rejected = (
            level.banked[0] - first.rows if first.rows and first.sources is not None and not first.sources[0] else 0
        )

        def all_gather(x: Tensor, counts: Sequence[int], name: str) -> Callable[[], Tensor]:
            pending = real(x, counts, name)

            def shifted() -> Tensor:
                own, later = (rows := pending())[: counts[0]], rows[counts[0] :]
                return torch.cat([own, own.new_zeros(rejected, own.shape[1]), later])[: len(rows)]

            return shifted

        link.all_gather = all_gather
        try:
            return super().draft_step(level)
        finally:
            del link.all_gather


class SecondRankKeepsFirstBranch(Stage):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.mesh.rank:
            _no_moves(self)


def _npu_without_drafts() -> dict[str, Any]:
    return {"backend": updating(lambda arguments: list(map(without_drafts, arguments)))()}


_SAMPLES = Trial("distribution", branches=2, size=2000)
_EAGLE3 = Trial("greedy", "qwen2", "tiny:eagle3", 2)
_DRAFT = "the draft model"

# fmt: off
FAULTS = (
    SpeculationFault("tree-mask-causal", TREE, "a tree is verified under a causal mask, so a node sees other branches",
                     "layer 0, attention", _plan("qwen2"), _running(_as_chains)),
    SpeculationFault("tree-positions-by-index", TREE, "a node's position follows its row, and not its depth",
                     "layer 0, rope", _plan("llama4"), _running(_positions_by_index)),
    SpeculationFault("keys-not-compacted", TREE, "the keys of an accepted branch stay where they were verified",
                     "layer 0, attention", _plan("llama"), lambda engine: _no_moves(engine._loop.rank)),
    SpeculationFault("state-of-another-node", SNAPSHOT, "the state kept is chosen by the accepted count",
                     "layer 0, causal_conv", _plan("qwen3_next"), _state_by_count),
    SpeculationFault("draft-sized-prompt", PHASE,
                     "a prompt of draft + 1 tokens is taken for a verify step, and finds old state",
                     "layer 0, causal_conv", _plan("falcon_h1"), _running(_dirty_if_draft_sized)),
    SpeculationFault("draft-tree-mask-causal", TREE, "within the draft model, a node sees other branches",
                     _DRAFT, _EAGLE3, _running(_as_chains, in_draft=True)),
    SpeculationFault("draft-position-stands-still", TREE, "every level of a draft has the position of the first",
                     _DRAFT, Trial("greedy", "glm4_moe", "nextn"), _levels_at_one_position),
    SpeculationFault("features-of-rejected-rows", TREE, "the draft reads a step's first rows, not the accepted ones",
                     _DRAFT, Trial("greedy", "llama", "tiny:eagle", 2), _features_by_count),
    SpeculationFault("d2t-ignored", DROPPED, "the draft's own token ids are proposed",
                     "does not follow from its logits", _EAGLE3, _without_d2t),
    SpeculationFault("page-key-without-next-token", PREFIX, "a draft's keys are reused before another next token",
                     "parts at a page's end", replace(_EAGLE3, size=6),
                     lambda engine: wrap(engine.cache, "page_key", lambda real, *given: real(*given)[:-1])),
    SpeculationFault("rejected-guess-drawn-again", BIASED, "after a rejection, the guess is not taken out of the draw",
                     "biased", _SAMPLES, _second_chance),
    SpeculationFault("likeliest-guess-always-holds", BIASED, "a guess is accepted whenever greedy decoding would",
                     "biased", _SAMPLES, _with_outcomes(_likeliest_if_guessed)),
    SpeculationFault("one-seed-for-a-draft", BIASED, "all nodes of a draft draw the same random numbers",
                     "biased", _SAMPLES, _with_nodes(_one_seed)),
    SpeculationFault("penalty-without-guesses", BIASED, "a node's penalties leave out the guesses before it",
                     "a penalty is biased", _SAMPLES,
                     _with_nodes(lambda node, request: node._replace(counts=request.counts))),
    SpeculationFault("guess-of-another-branch", BIASED, "a drawn token is matched with a guess under another parent",
                     "biased", _SAMPLES, _any_parent),
    SpeculationFault("verify-split-by-requests", SPLIT, "the second half starts at its first request's index",
                     "embedding", _plan("llama", layout="tp=2,overlap=on"), stage=SplitByRequests),
    SpeculationFault("draft-gathers-padded-count", PADDING,
                     "a draft step's DP gather copies as many rows as were verified, not as were accepted",
                     _DRAFT, _plan("llama", "tiny:eagle", 1, "tp=2,dp=2"), stage=GathersPaddedCount),
    SpeculationFault("ranks-accept-differently", DISAGREE, "one rank keeps the keys of the first branch",
                     "attention, on rank 1", _plan("llama", layout="tp=2"), stage=SecondRankKeepsFirstBranch),
    SpeculationFault("npu-replay-without-drafts", STALE, "a replay's KV lengths leave out the guesses",
                     "(decoded)", Trial("greedy", backend="ascend", dtype="bf16", size=10),
                     options=_npu_without_drafts),
)
# fmt: on
