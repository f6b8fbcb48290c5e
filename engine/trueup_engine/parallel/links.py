"""Collectives over one group of ranks. Each returns at once, with a function that waits for its result."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, distributed

from trueup_engine.groups import Group
from trueup_engine.parallel.journal import Collective, Journal

Pending = Callable[[], Tensor]


class Link:
    """Tensors are split and joined along their rows. `counts` are each rank's rows, in the group's order."""

    def __init__(
        self, ranks: tuple[int, ...], rank: int, group: Any, journal: Journal, *, by_host: bool, ordered: bool
    ) -> None:
        """`by_host`: the transport is gloo. `ordered`: terms must be added in the order of the ranks.

        gloo's rings wake each rank several times in turn, and an all-to-all once, so with gloo that does everything.
        """
        self.ranks, self.index = ranks, ranks.index(rank)
        self._group, self._journal, self._by_host, self._ordered = group, journal, by_host, ordered or by_host

    def sum(self, x: Tensor, name: str) -> Tensor:
        return self.all_reduce(x.clone(), name)()

    def gather(self, x: Tensor, name: str) -> Tensor:
        return self.all_gather(x[None], [1] * len(self.ranks), name)()

    def all_reduce(self, x: Tensor, name: str) -> Pending:
        """It may overwrite x."""
        size, total = len(self.ranks), self._outgoing(x)
        self._note("all_reduce", name, x, len(x), 2 * len(x) * (size - 1) / size)
        if not self._ordered:
            return _result(distributed.all_reduce(total, group=self._group, async_op=True), total, x)
        if size == 2:
            both = self._gather(total[None], [1, 1], x)
            return lambda: _in_order(both())
        counts = [len(Group(rank, size).share(x.numel())) for rank in range(size)]
        own = self._scatter(total.flatten(), counts, total)
        return lambda: self._gather(own(), counts, x)().view(x.shape)

    def all_gather(self, x: Tensor, counts: Sequence[int], name: str) -> Pending:
        self._note("all_gather", name, x, list(counts), len(x) * (len(counts) - 1))
        return self._gather(self._outgoing(x), counts, x)

    def reduce_scatter(self, x: Tensor, counts: Sequence[int], name: str) -> Pending:
        self._note("reduce_scatter", name, x, list(counts), len(x) - counts[self.index])
        return self._scatter(self._outgoing(x), counts, x)

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int], name: str) -> Pending:
        self._note("all_to_all", name, x, "any", len(x) - sent[self.index])
        return self._exchange(self._outgoing(x), sent, received, x)

    def _gather(self, x: Tensor, counts: Sequence[int], like: Tensor) -> Pending:
        if self._by_host or len(set(counts)) > 1:
            return self._exchange(torch.cat([x] * len(counts)), [len(x)] * len(counts), counts, like)
        out = x.new_empty(sum(counts), *x.shape[1:])
        return _result(distributed.all_gather(list(out.split(counts)), x, self._group, async_op=True), out, like)

    def _scatter(self, x: Tensor, counts: Sequence[int], like: Tensor) -> Pending:
        """Each rank is sent the terms of its own rows."""
        size, own = len(counts), counts[self.index]
        terms = self._exchange(x, counts, [own] * size, like)
        return lambda: _in_order(terms().unflatten(0, (size, own)))

    def _exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int], like: Tensor) -> Pending:
        out = x.new_empty(sum(received), *x.shape[1:])
        work = distributed.all_to_all_single(out, x, list(received), list(sent), self._group, async_op=True)
        return _result(work, out, like)

    def _outgoing(self, x: Tensor) -> Tensor:
        return (x.cpu() if self._by_host else x).contiguous()

    def _note(self, kind: str, name: str, x: Tensor, rows: object, rows_sent: float) -> None:
        sent = int(rows_sent * x.shape[1:].numel() * x.element_size())
        self._journal.note(Collective(kind, name, self.ranks, f"{rows} rows of {_row(x)}", sent))


class Relay:
    """Hands hidden states on to the rank in the same place of the next pipeline stage."""

    def __init__(self, rank: int, stride: int, journal: Journal, *, by_host: bool) -> None:
        self._rank, self._stride, self._journal, self._by_host = rank, stride, journal, by_host
        self._sending: Any = None

    def send(self, x: Tensor) -> None:
        """One message may be under way while this stage goes on."""
        self._note(x, self._rank, x.nbytes)
        self.flush()
        copy = x.to("cpu" if self._by_host else x.device, copy=True)
        self._sending = distributed.isend(copy, self._rank + self._stride)

    def receive(self, into: Tensor) -> None:
        self._note(into, self._rank - self._stride, 0)
        landing = torch.empty_like(into, device="cpu") if self._by_host else into
        distributed.recv(landing, self._rank - self._stride)
        into.copy_(landing)

    def flush(self) -> None:
        sending, self._sending = self._sending, None
        if sending:
            sending.wait()

    def _note(self, x: Tensor, sender: int, sent: int) -> None:
        ranks = sender, sender + self._stride
        self._journal.note(Collective("transfer", "the hidden state", ranks, f"{len(x)} rows of {_row(x)}", sent))


def _in_order(terms: Tensor) -> Tensor:
    """Their sum, in float32 or better, rounded once."""
    first = terms[0].float() if terms.is_floating_point() else terms[0]
    return reduce(torch.add, terms[1:], first).to(terms.dtype)


def _row(x: Tensor) -> str:
    return f"{list(x.shape[1:])} {str(x.dtype).removeprefix('torch.')}"


def _result(work: Any, out: Tensor, like: Tensor) -> Pending:
    def wait() -> Tensor:
        work.wait()
        return out.to(like.device)

    return wait
