"""Expert parallelism: each token goes to the ranks that hold its experts, once to each, and the results come back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trueup_engine.groups import Group, Share
from trueup_engine.layers import Normed, Pass
from trueup_engine.ops.quantised import stack
from trueup_engine.parallel.spread import Talking, awaited
from trueup_engine.parts.experts import Experts, Mixture, Routed
from trueup_engine.weights import Weights


def place_experts(load: np.ndarray, ranks: int, slots: int) -> np.ndarray:
    """The expert in each slot, [ranks, slots]. Spare slots copy the busiest, and the ranks get about equal work."""
    load, copies = load + 1.0, np.ones(len(load), np.int64)
    for _ in range(ranks * slots - len(load)):
        copies[np.argmax(load / copies * (copies < ranks))] += 1
    held: list[list[int]] = [[] for _ in range(ranks)]
    work = np.zeros(ranks)
    for expert in np.argsort(-load / copies, kind="stable").tolist():
        for _ in range(copies[expert]):
            rank = min(range(ranks), key=lambda at: (len(held[at]) == slots, expert in held[at], work[at]))
            held[rank].append(expert)
            work[rank] += load[expert] / copies[expert]
    return np.sort(held)


class SpreadExperts(Routed):
    """A `Mixture` whose experts lie on `peers`. Every rank of `weights.group` routes the same rows alike."""

    def __init__(self, spec: Mixture, weights: Weights, peers: Group, redundant: int) -> None:
        assert peers.link
        super().__init__(spec, weights)
        self.spec, self.weights, self.peers, self.link = spec, weights, peers, peers.link
        self.slots = (spec.routing.experts + redundant) // peers.size
        self.load = torch.zeros(spec.routing.experts, dtype=torch.int64, device=weights.storage.device)
        self.held: list[int] = []
        self.place(place_experts(np.zeros(spec.routing.experts), peers.size, self.slots))

    def place(self, placement: np.ndarray) -> None:
        """Experts that are new to this rank are read from the checkpoint. Graphs that hold the old ones must go."""
        count, wanted = self.spec.routing.experts, placement[self.peers.rank].tolist()
        tensors = {}
        for expert in wanted:
            if expert in self.held:
                source, index = self.experts, self.held.index(expert)
            else:
                source, index = Experts(self.spec.expert, Share(expert, expert + 1, count), self.weights), 0
            tensors[expert] = {name: each[index] for name, each in source.tensors.items()}
        dtype, device = self.weights.storage.dtype, self.weights.storage.device
        source.tensors = {name: stack([tensors[expert][name] for expert in wanted], dtype) for name in source.tensors}
        self.experts: Experts = source
        self.held, self.placement = wanted, placement
        places = [np.flatnonzero(placement == expert) for expert in range(count)]
        self.copies = torch.tensor(list(map(len, places)), device=device)
        self.physical = torch.tensor(
            np.array([np.resize(each, max(map(len, places))) for each in places]), device=device
        )

    def rebalance(self) -> None:
        """From the tokens that each expert has had since the last time. All ranks of the stage call it together."""
        load = self.peers.sum(self.load, f"the load of layer {self.layer}'s experts").cpu().numpy()
        self.load.zero_()
        self.place(place_experts(load, self.peers.size, self.slots))

    def talk(self, hidden: Normed, run: Pass, peer_rows: Sequence[int] | None) -> Talking:
        """Under a graph no size may depend on the routing, so every row goes to every peer, which has `peer_rows`."""
        x, name = hidden.value(run), f"layer {self.layer}'s experts"
        ids, weights = self.router(x, run)
        local = self.local_ids(ids)
        if peer_rows is None:
            peers, rows = (local >= 0).any(-1).nonzero(as_tuple=True)
            counts, ones = peers.bincount(minlength=self.peers.size), [1] * self.peers.size
            received = (yield from awaited(self.link.all_to_all(counts, ones, ones, f"the counts for {name}"))).tolist()
            sent = counts.tolist()
        else:
            places = torch.arange(self.peers.size * len(x), device=x.device)
            peers, rows, sent, received = places // len(x), places % len(x), [len(x)] * self.peers.size, [*peer_rows]
        parcels = x[rows], local[peers, rows], weights[rows]
        pending = self.link.all_to_all(_packed(parcels), sent, received, f"the tokens for {name}")
        shared = self.shared(hidden, run) if self.shared else None
        tokens, slots, shares = _unpacked((yield from awaited(pending)), parcels)
        results = self.experts.product(tokens, slots, shares, run) if len(tokens) else tokens
        terms = yield from awaited(self.link.all_to_all(results, received, sent, f"the results of {name}"))
        total = torch.zeros_like(x, dtype=torch.float32)
        for where, term in zip(rows.split(sent), terms.split(sent), strict=True):  # in turn, for a fixed order
            total.index_add_(0, where, term.float())
        routed = total.to(x.dtype)
        if run.record:
            firsts = torch.tensor(self.link.ranks, device=x.device) - self.weights.group.rank  # of each set of experts
            inputs = {"x": x, "ids": ids, "weights": weights, "servers": firsts[local.argmax(0)]}
            run.record(self.layer, "experts", inputs, {"out": routed}, partial=self.partial)
        return self.with_shared(routed, shared, x, run)

    def local_ids(self, ids: Tensor) -> Tensor:
        """[peers, rows, top_k]: each choice's slot on the peer that serves it, and -1 on the others."""
        experts = ids.long().clamp(min=0)
        self.load.scatter_add_(0, experts.flatten(), torch.ones_like(experts).flatten())
        turn = torch.arange(len(ids), device=ids.device)[:, None] + self.peers.rank
        physical = self.physical[experts, turn % self.copies[experts]]
        served = (physical // self.slots == torch.arange(self.peers.size, device=ids.device)[:, None, None]) & (
            ids >= 0
        )
        return torch.where(served, physical % self.slots, -1).to(ids.dtype)


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.view(torch.uint8) for each in tensors], 1)


def _unpacked(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = packed.split([each.shape[1] * each.element_size() for each in like], 1)
    return [
        part.clone(memory_format=torch.contiguous_format).view(each.dtype)
        for part, each in zip(parts, like, strict=True)
    ]
