"""A split-KV attention kernel in plain torch, in steps small enough for a subclass to get one of them wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Call:
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    q_lens: Tensor
    kv_lens: Tensor
    scale: float
    causal: bool
    window: int | None
    chunk: int | None
    softcap: float | None
    sinks: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    tree_mask: Tensor | None
    return_lse: bool
    cross: bool

    @property
    def page_size(self) -> int:
        return self.k_cache.shape[1]

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k_cache.shape[2]


@dataclass(frozen=True)
class Request:
    call: Call
    index: int
    start: int  # its first row of q
    new: int
    keys: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.new)


State = tuple[Tensor, Tensor]  # out [heads, new, dv] and LSE [heads, new, 1] over some of the keys


class Flash:
    """Inside a request, q is [heads, new, dk], k and v are [heads, keys, d], and scores are [heads, new, keys]."""

    split = 512
    most_splits = 16

    def __call__(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        page_table: Tensor,
        q_lens: Tensor,
        kv_lens: Tensor,
        scale: float,
        causal: bool = True,
        window: int | None = None,
        chunk: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        tree_mask: Tensor | None = None,
        return_lse: bool = False,
        cross: bool = False,
    ) -> Any:
        call = Call(**{name: value for name, value in locals().items() if name != "self"})
        out, lse = self.run(self.prepare(call))
        return (out, lse) if return_lse else out

    def prepare(self, call: Call) -> Call:
        return call

    def run(self, call: Call) -> tuple[Tensor, Tensor]:
        out = call.q.new_zeros(*call.q.shape[:2], call.v_cache.shape[-1])
        lse = call.q.new_zeros(call.q.shape[:2], dtype=torch.float32)
        for request in self.requests(call):
            if request.new:
                request_out, request_lse = self.with_sinks(request, self.attend(request))
                out[request.rows] = self.store(request, request_out).transpose(0, 1)
                lse[request.rows] = request_lse[..., 0].T
        return out, lse

    def requests(self, call: Call) -> Iterator[Request]:
        start = 0
        for index, (new, keys) in enumerate(zip(call.q_lens.tolist(), call.kv_lens.tolist(), strict=True)):
            yield Request(call, index, start, new, keys)
            start += new

    def attend(self, request: Request) -> State:
        call = request.call
        q = call.q[request.rows].transpose(0, 1)
        k, v = self.load(request, call.k_cache, call.k_scale), self.load(request, call.v_cache, call.v_scale)
        scores = self.mask(self.cap(call, self.scores(call, q, k)), self.visible(request))
        return self.merge([self.partial(call, scores[..., part], v[:, part]) for part in self.splits(request)])

    def slots(self, request: Request) -> Tensor:
        call = request.call
        key = torch.arange(request.keys, device=call.q.device)
        return call.page_table[request.index].long()[key // call.page_size] * call.page_size + key % call.page_size

    def load(self, request: Request, cache: Tensor, scale: Tensor | None) -> Tensor:
        stored = cache.flatten(0, 1).view(torch.uint8).index_select(0, self.slots(request)).view(cache.dtype)
        return self.spread_heads(request.call, self.dequantise(request.call, stored, scale).transpose(0, 1))

    def dequantise(self, call: Call, stored: Tensor, scale: Tensor | None) -> Tensor:
        return stored.float() if scale is None else stored.float() * scale[:, None]

    def spread_heads(self, call: Call, heads: Tensor) -> Tensor:
        return heads[:, None].expand(-1, call.group, -1, -1).flatten(0, 1)

    def scores(self, call: Call, q: Tensor, k: Tensor) -> Tensor:
        return q.float() @ k.mT * call.scale

    def cap(self, call: Call, scores: Tensor) -> Tensor:
        return call.softcap * torch.tanh(scores / call.softcap) if call.softcap else scores

    def tree(self, request: Request) -> Tensor | None:
        mask = request.call.tree_mask
        return None if mask is None else mask[request.rows, : request.new]

    def positions(self, request: Request) -> tuple[Tensor, Tensor]:
        """Of the queries [new, 1] and of the keys [keys]."""
        key, prefix = torch.arange(request.keys, device=request.call.q.device), request.keys - request.new
        if (tree := self.tree(request)) is not None:
            key[prefix:] = prefix + tree.sum(1) - 1
        if request.call.cross:  # its queries have no place among the keys
            return key[-1:, None].expand(request.new, 1), key
        return key[prefix:, None], key

    def visible(self, request: Request) -> Tensor:
        call = request.call
        query, key = self.positions(request)
        visible = (key <= query) | (not call.causal)
        if (tree := self.tree(request)) is not None:
            visible[:, -request.new :] &= tree
        if call.window:
            visible &= self.in_window(request, query, key, call.window)
        if call.chunk:
            visible &= self.in_chunk(request, query, key, call.chunk)
        return visible

    def in_window(self, request: Request, query: Tensor, key: Tensor, window: int) -> Tensor:
        return key > query - window

    def in_chunk(self, request: Request, query: Tensor, key: Tensor, chunk: int) -> Tensor:
        return key // chunk == query // chunk

    def mask(self, scores: Tensor, visible: Tensor) -> Tensor:
        return scores.masked_fill(~visible, -torch.inf)

    def splits(self, request: Request) -> list[slice]:
        size = self.split * -(-request.keys // (self.split * self.most_splits))
        return [slice(start, min(start + size, request.keys)) for start in range(0, request.keys, size)]

    def peak(self, scores: Tensor) -> Tensor:
        return scores.amax(-1, keepdim=True).clamp(min=-1e30)

    def weights(self, call: Call, shifted: Tensor) -> Tensor:
        return shifted.exp()

    def mix(self, call: Call, weights: Tensor, v: Tensor) -> Tensor:
        return weights.to(call.q.dtype).float() @ v

    def partial(self, call: Call, scores: Tensor, v: Tensor) -> State:
        peak = self.peak(scores)
        weights = self.weights(call, scores - peak)
        total = weights.sum(-1, keepdim=True)
        return self.mix(call, weights, v) / total.clamp(min=1e-38), peak + total.log()

    def merge(self, states: list[State]) -> State:
        if len(states) == 1:
            return states[0]
        outs, lses = (torch.stack(parts) for parts in zip(*states, strict=True))
        return (lses.softmax(0) * outs).sum(0), lses.logsumexp(0)

    def with_sinks(self, request: Request, state: State) -> State:
        (out, lse), sinks = state, request.call.sinks
        if sinks is None:
            return state
        return out * torch.sigmoid(lse - sinks[:, None, None]), torch.logaddexp(lse, sinks[:, None, None])

    def store(self, request: Request, out: Tensor) -> Tensor:
        return out
