"""Multi-head latent attention. A token's cache is one latent and one rotary key, which all heads share.

*Absorbed*, the queries are projected into the latent's space and attend to the cache as it lies. *Expanded*, the
latents are projected to each head's keys and values, which costs more for a key and less for a pair of query and key.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trueup_engine.backends.base import AttentionSpec, Backend, Buffers, Ragged
from trueup_engine.groups import Group
from trueup_engine.layers import Normed, Pass, read_back
from trueup_engine.parts import latent_routes
from trueup_engine.parts.indexer import Indexer, IndexerSpec, Reach, Rotation
from trueup_engine.spec import PagedState, PartSpec, Retention, Rope, Storage
from trueup_engine.weights import Weights

NORM_EPS = 1e-6  # whatever the config says of the other norms, as in the authors' code


@dataclass(frozen=True)
class Expansion:
    rows: slice
    pieces: Sequence[tuple[Tensor, Any]]  # pages of the pool, and the backend's plan for their expansion


@dataclass(frozen=True)
class LatentPlan:
    absorbed_rows: Tensor | slice | None  # None if there are none
    absorbed: Any  # the backend's plan for those rows; None under an indexer
    expansions: Sequence[Expansion]
    reach: Reach | None  # for an indexer


@dataclass(frozen=True)
class LatentAttention(PartSpec):
    heads: int
    q_rank: int | None  # without it, queries come straight from the hidden state
    rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    rope: Rope | None  # without it, the rotary parts are left as they are
    scale: float
    bias: bool = False
    indexer: IndexerSpec | None = None

    @property
    def widest(self) -> int:
        return self.heads * max(self.rank + self.rope_dim, self.nope_dim + self.rope_dim + self.v_dim)

    def local(self, group: Group) -> Self:
        return replace(self, heads=len(group.heads(self.heads, "query heads")))

    @property
    def state(self) -> PagedState:
        """The indexer's keys are never quantised: rounding them changes which keys are read, not just their weights."""
        index = ((1, self.indexer.head_dim),) if self.indexer else ()
        return PagedState(Retention(), ((1, self.rank + self.rope_dim),), index)

    def attention_specs(self, storage: Storage) -> tuple[AttentionSpec, ...]:
        """A backend that cannot expand gets every request absorbed. Under an indexer it has only expansions to run."""
        if self.indexer:
            return self._expanded_specs(storage)
        return (storage.attention(self.heads, 1, self.rank + self.rope_dim, self.rank, self.scale),)

    def plan(self, storage: Storage, backend: Backend, batch: Ragged, buffers: Mapping[str, Buffers]) -> LatentPlan:
        own, rest = buffers["absorbed"], batch
        reach = Reach.of(batch, buffers["indexer"]) if self.indexer else None
        rows: Tensor | slice | None = slice(None)
        expansions = []
        if not own.static and batch.tree_mask is None and (expanded := self._expanded(batch, storage, backend)).any():
            last, chunk = self._expanded_specs(storage)
            for run, (causal, *earlier) in latent_routes.expansions(batch, expanded, storage):
                pieces = [(own.upload("pages", causal.pages), backend.plan(last, causal.batch, own))]
                if earlier:  # their expansions are laid out alike, so one plan serves them all
                    shared = backend.plan(chunk, earlier[0].batch, own)
                    pieces += [(own.upload("pages", each.pages), shared) for each in earlier]
                expansions.append(Expansion(run, pieces))
            left, rest = latent_routes.subset(batch, ~expanded)
            rows = own.upload("rows", left) if len(left) else None
        absorbed = None if self.indexer or rows is None else backend.plan(self.attention_specs(storage)[0], rest, own)
        return LatentPlan(rows, absorbed, expansions, reach)

    @property
    def plans_more(self) -> bool:
        return self.indexer is not None

    def backend_plans(self, plan: LatentPlan) -> tuple[Any, ...]:
        expanded = (each for expansion in plan.expansions for _, each in expansion.pieces)
        return *(() if plan.absorbed is None else (plan.absorbed,)), *expanded

    def build(self, weights: Weights) -> "Latent":
        return Latent(self, weights)

    def _expanded_specs(self, storage: Storage) -> tuple[AttentionSpec, AttentionSpec]:
        """For a request's last keys, and for a chunk before them."""
        sizes = self.heads, self.heads, self.nope_dim + self.rope_dim, self.v_dim, storage.page_size
        last = AttentionSpec(*sizes, storage.dtype, storage.dtype, storage.device, self.scale, return_lse=True)
        return last, replace(last, causal=False)

    def _expanded(self, batch: Ragged, storage: Storage, backend: Backend) -> np.ndarray:
        own = self.nope_dim + self.v_dim
        expanded = latent_routes.worth_expanding(batch, storage, self.rank * own, 2 * self.rank - own)
        if self.indexer:
            return expanded & (batch.kv_lens <= self.indexer.top_k)
        return expanded & (expanded.any() and not any(map(backend.unsupported, self._expanded_specs(storage))))


class Latent:
    def __init__(self, spec: LatentAttention, weights: Weights) -> None:
        assert weights.layer is not None
        self.spec, self.layer = spec, weights.layer
        hidden, heads = weights.model.hidden_size, weights.group.heads(spec.heads, "query heads")
        self.heads, q_ranks = len(heads), [spec.q_rank] if spec.q_rank else []
        self.latent_proj = weights.linear("latent_proj", [*q_ranks, spec.rank + spec.rope_dim], hidden, bias=spec.bias)
        self.q_norm = weights.norm("q_latent_norm", spec.q_rank, NORM_EPS) if spec.q_rank else None
        self.q_proj = weights.linear("q_proj", [heads * (spec.nope_dim + spec.rope_dim)], spec.q_rank or hidden)
        self.kv_norm = weights.norm("latent_norm", spec.rank, NORM_EPS)
        self.up = weights.dense("kv_up_proj", [heads * (spec.nope_dim + spec.v_dim)], spec.rank)
        self.k_up, self.v_up = self.up.view(self.heads, -1, spec.rank).split([spec.nope_dim, spec.v_dim], 1)
        self.o_proj = weights.linear("o_proj", [hidden], heads * spec.v_dim, bias=spec.bias)
        self.rotate = Rotation(spec.rope, "rope", weights) if spec.rope else None
        self.indexer = Indexer(spec.indexer, spec.q_rank or hidden, weights) if spec.indexer else None
        self.cache_scale: Tensor | None = weights.cache_scales(1)[0]  # values are a part of the keys

    def __call__(self, hidden: Normed, run: Pass) -> Tensor:
        spec, inputs = self.spec, run.layers[self.layer]
        widths = [spec.q_rank or 0, spec.rank, spec.rope_dim]
        compressed, latent, k_rope = hidden.project(self.latent_proj, run)[:, None].split_with_sizes(widths, 2)
        compressed = self.q_norm(compressed[:, 0], None, run)[0] if self.q_norm else hidden.value(run)
        q = self.q_proj(compressed, run).unflatten(1, (self.heads, -1))
        q, q_rope = q.split_with_sizes([spec.nope_dim, spec.rope_dim], 2)
        latent, _ = self.kv_norm(latent, None, run)
        if self.rotate:
            q_rope, k_rope = self.rotate(q_rope, k_rope, run)

        cache, *index_cache = inputs.caches
        latents, rope_keys = cache.split_with_sizes(widths[1:], 3)
        scales = {"k_scale": self.cache_scale, "v_scale": self.cache_scale}
        run.ops.cache_write(k=latent, v=k_rope, k_cache=latents, v_cache=rope_keys, slots=inputs.slots, **scales)
        chosen = None
        if self.indexer:
            chosen = self.indexer(hidden.value(run), compressed, index_cache[0], inputs.slots, inputs.plan.reach, run)
        if run.record:
            named = zip(("latent", "k_rope", "index_key"), (latents, rope_keys, *index_cache), strict=False)
            stored = {name: read_back(each, inputs.slots) for name, each in named}
            run.record(self.layer, "cache_write", {"latent": latent, "k_rope": k_rope, "slots": inputs.slots}, stored)

        out = self.attend(q, q_rope, cache, chosen, inputs.plan, run)
        if run.record:
            run.record(self.layer, "attention", {"q": q, "q_rope": q_rope}, {"out": out})
        return self.o_proj(out.flatten(1), run)

    def attend(
        self, q: Tensor, q_rope: Tensor, cache: Tensor, chosen: Tensor | None, plan: LatentPlan, run: Pass
    ) -> Tensor:
        """[rows, heads, v_dim]."""
        if not plan.expansions:
            return self.absorbed(q, q_rope, cache, chosen, plan, run)
        out = q.new_zeros(len(q), self.heads, self.spec.v_dim)
        if (rows := plan.absorbed_rows) is not None:
            out[rows] = self.absorbed(q[rows], q_rope[rows], cache, chosen, plan, run)
        for each in plan.expansions:
            out[each.rows] = self.expanded(torch.cat([q[each.rows], q_rope[each.rows]], 2), cache, each, run)
        return out

    def absorbed(
        self, q: Tensor, q_rope: Tensor, cache: Tensor, chosen: Tensor | None, plan: LatentPlan, run: Pass
    ) -> Tensor:
        """`q` and `q_rope` hold only the absorbed rows, and `chosen` all."""
        spec, scale, rows = self.spec, self.cache_scale, plan.absorbed_rows
        q = torch.cat([torch.bmm(q.transpose(0, 1), self.k_up).transpose(0, 1), q_rope], 2).contiguous()
        if chosen is not None and plan.reach:
            keys = {"page_table": plan.reach.page_table, "requests": plan.reach.requests[rows], "chosen": chosen[rows]}
            mixed = run.ops.sparse_attention(
                q=q, kv_cache=cache, scale=spec.scale, dv=spec.rank, kv_scale=scale, **keys
            )
        else:
            mixed, _ = run.backend.run(plan.absorbed, q, cache, cache[..., : spec.rank], None, scale, scale)
        return torch.bmm(mixed.transpose(0, 1), self.v_up.mT).transpose(0, 1).contiguous()

    def expanded(self, q: Tensor, cache: Tensor, expansion: Expansion, run: Pass) -> Tensor:
        """Merged in float32, so that the error does not grow with the number of pieces."""
        states = (run.backend.run(plan, q, *self.expand(cache, pages, run)) for pages, plan in expansion.pieces)
        out, lse = next(states)
        for part, part_lse in states:
            out, lse = run.ops.merge_states(out_a=out.float(), lse_a=lse, out_b=part.float(), lse_b=part_lse)
        return out

    def expand(self, cache: Tensor, pages: Tensor, run: Pass) -> tuple[Tensor, Tensor]:
        """Pools of keys and of values. New keys too come from the cache, so that both routes see the same numbers."""
        spec, stored = self.spec, cache.view(torch.uint8).index_select(0, pages).view(cache.dtype)
        if self.cache_scale is not None:
            stored = (stored.float() * self.cache_scale).to(self.up.dtype)
        latent, k_rope = stored.to(self.up.dtype).split_with_sizes([spec.rank, spec.rope_dim], 3)
        both = run.ops.linear(x=latent.flatten(0, 2), weight=self.up, bias=None).view(*stored.shape[:2], self.heads, -1)
        k, v = both.split_with_sizes([spec.nope_dim, spec.v_dim], 3)
        return torch.cat([k, k_rope.expand(-1, -1, self.heads, -1)], 3), v
