"""An attention case as tensors for the kernel, and as plain sequences for the reference."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trueup.budgets.attention import expected_attention
from trueup.budgets.core import Expected
from trueup.contract import Outputs, Problem
from trueup.draws import Draws
from trueup.dtypes import to_torch
from trueup.large_pools import PooledProblem
from trueup.ops.attention.case import AttentionCase
from trueup.ops.attention.contents import MARK, make_contents, make_trees, sinks_near
from trueup.ops.attention.paging import first_page, make_paging
from trueup.precision import Precision
from trueup_reference.softmax_attention import Options, attention_blocks, visibility

JUNK_KEY, JUNK_VALUE = 64.0, 1024.0  # loud, yet finite in fp16 after any scale


class Sequence(NamedTuple):
    """One request as the reference takes it."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    options: Options


class AttentionProblem(PooledProblem):
    def __init__(self, case: AttentionCase) -> None:
        self.case = case
        self.paging = make_paging(case)
        self.first_page = first_page(case)
        self.page_elements = case.page_size * case.kv_heads * case.dk
        self.trees = make_trees(case) if case.tree else None
        self.starts = np.cumsum([0, *(new for new, _ in case.batch)])
        contents = make_contents(case)
        self.options = Options(
            scale=case.gain / math.sqrt(case.dk),
            causal=case.causal,
            window=case.window,
            chunk=case.chunk,
            softcap=case.softcap,
            k_scale=contents.k_scale,
            v_scale=contents.v_scale,
        )
        self.q = _rounded(contents.q, case.dtype)
        if case.q_layout == "broadcast":
            self.q = self.q[:, :1].expand_as(self.q)
        # [slots, kv_heads, d]
        self.k_pool, self.v_pool = self._stored(contents.k, JUNK_KEY), self._stored(contents.v, JUNK_VALUE)
        if case.latent:
            self.v_pool = self.k_pool[..., : case.v_size].contiguous()
        if case.sinks:
            self.options = replace(self.options, sinks=sinks_near(case, self._typical_lse()))
        self._expected: dict[Precision, Mapping[str, Expected]] = {}

    def _stored(self, contents: np.ndarray, junk_size: float) -> Tensor:
        case, paging = self.case, self.paging
        dtype = case.kv_dtype or case.dtype
        slots, stored = np.concatenate(paging.slots), _bytes(_rounded(contents, dtype))
        if not paging.owned.all():
            slots, stored = slots[paging.owned], stored[paging.owned]
        pool = np.empty((paging.pages * case.page_size, *stored.shape[1:]), dtype=np.uint8)
        pool[slots] = stored
        unused = np.ones(len(pool), dtype=bool)
        unused[self._seen_slots() if case.junk == "nan" else slots] = False
        junk = junk_size * Draws(case.seed, "junk").normal(min(61, unused.sum()), *contents.shape[1:])
        junk = np.full_like(junk, np.nan) if case.junk == "nan" else junk
        pool[unused] = _bytes(_rounded(junk, dtype))[np.arange(unused.sum()) % len(junk)]
        return torch.from_numpy(pool).view(to_torch(dtype))

    def _seen_slots(self) -> np.ndarray:
        seen = [
            slots[visibility(new, keys, self.options_of(request)).any(axis=0)]
            for request, ((new, keys), slots) in enumerate(zip(self.case.batch, self.paging.slots, strict=True))
        ]
        return np.concatenate(seen)

    def _typical_lse(self) -> np.ndarray:
        live = [request for request, (new, _) in enumerate(self.case.batch) if new]
        q, k, v, options = self.sequence(live[self.case.seed % len(live)])
        (block,) = attention_blocks(q[-1:], k, v[..., :1], replace(options, tree_mask=None))
        return block.by_query(block.lse)[0, :, 0]

    def options_of(self, request: int) -> Options:
        return self.options if self.trees is None else replace(self.options, tree_mask=self.trees[request])

    def sequence(self, request: int) -> Sequence:
        """Read back from the pool, so that the reference sees exactly what the kernel is given."""
        slots = self.paging.slots[request]
        k, v = (_widened(_bytes(pool).take(slots, axis=0), pool.dtype) for pool in (self.k_pool, self.v_pool))
        q = self.q[self.starts[request] : self.starts[request + 1]]
        return Sequence(q.float().numpy(), k, v, self.options_of(request))

    def sequences(self) -> Iterable[Sequence]:
        return (self.sequence(request) for request, (new, _) in enumerate(self.case.batch) if new)

    def arguments(self, device: str) -> dict[str, Any]:
        case, options = self.case, self.options

        def tensor(array: np.ndarray | None) -> Tensor | None:
            return None if array is None else torch.tensor(array, device=device)

        q_lens, kv_lens = np.array(case.batch, dtype=np.int32).T.copy()
        return {
            "q": _laid_out(self.q, case, device),
            "k_cache": self.pool(self.k_pool.unflatten(0, (-1, case.page_size)), device),
            "v_cache": self.pool(self.v_pool.unflatten(0, (-1, case.page_size)), device),
            "page_table": tensor(self.paging.table + np.int32(self.first_page)),
            "q_lens": tensor(q_lens),
            "kv_lens": tensor(kv_lens),
            **{name: getattr(options, name) for name in ("scale", "causal", "window", "chunk", "softcap")},
            **{name: tensor(getattr(options, name)) for name in ("sinks", "k_scale", "v_scale")},
            "tree_mask": tensor(self._tree_mask),
            "return_lse": case.lse,
            **({"cross": True} if case.cross else {}),  # older ids and goldens have no such argument
        }

    @cached_property
    def _tree_mask(self) -> np.ndarray | None:
        if self.trees is None:
            return None
        widest = max(map(len, self.trees))
        return np.concatenate([np.pad(tree, ((0, 0), (0, widest - len(tree)))) for tree in self.trees])

    def expected(self, precision: Precision) -> Mapping[str, Expected]:
        if precision not in self._expected:
            self._expected[precision] = self.expected_of(self.sequences(), precision)
        return self._expected[precision]

    def expected_of(self, sequences: Iterable[Sequence], precision: Precision) -> dict[str, Expected]:
        case = self.case
        answers: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
        for indices, stacked in _stacked(sequences):
            parts = expected_attention(*stacked, case.dtype, case.kv_dtype, precision)
            for place, index in enumerate(indices):
                heads = slice(place * case.q_heads, (place + 1) * case.q_heads)
                answers[index] = [(part.value[:, heads], part.spread[:, heads]) for part in parts]
        dtypes = {"out": case.dtype, "lse": "fp32"} if case.lse else {"out": case.dtype}
        by_output = zip(*(answers[index] for index in sorted(answers)), strict=True)
        return {
            name: Expected(np.concatenate([value for value, _ in part]), np.concatenate([s for _, s in part]), dtype)
            for (name, dtype), part in zip(dtypes.items(), by_output, strict=False)
        }

    def query_of(self, token: int) -> tuple[int, int]:
        """The request that a row of q belongs to, and its index there."""
        request = int(np.searchsorted(self.starts, token, side="right")) - 1
        return request, token - int(self.starts[request])

    def locate(self, output: str, index: tuple[int, ...]) -> str:
        request, query = self.query_of(index[0])
        return f"{super().locate(output, index)} (request {request}, query {query}, head {index[1]})"

    def marking(self, slots: np.ndarray, *, keep_scores: bool = False) -> Self:
        """This problem with every value 0, but that the i-th of `slots` marks channel i. Outputs then show weights."""
        marks = np.zeros(self.v_pool.shape, dtype=np.float32)
        marks[slots, :, np.arange(len(slots))] = MARK
        probe = copy(self)
        probe._expected = {}
        probe.v_pool = torch.from_numpy(marks).to(self.v_pool.dtype)
        if self.case.latent:
            probe.k_pool = self.k_pool.clone()
            probe.k_pool[..., : self.case.v_size] = probe.v_pool
        if not keep_scores:
            probe.q = torch.zeros_like(self.q)
            if self.case.sinks:
                probe.options = replace(self.options, sinks=np.zeros(self.case.q_heads, dtype=np.float32))
        return probe

    def diagnose(self, outputs: Outputs, precision: Precision, call: Callable[[Problem], Outputs]) -> str | None:
        from trueup.ops.attention.diagnosis import diagnose

        return diagnose(self, outputs, precision, call)

    def misreading(self, precision: Precision, call: Callable[[Problem], Outputs]) -> str | None:
        from trueup.ops.attention.layouts import expected_layout

        return expected_layout(self.case, precision, call)


def _stacked(sequences: Iterable[Sequence]) -> Iterator[tuple[list[int], Sequence]]:
    """Short sequences of one shape as the heads of a single one, since each call of the reference has a fixed cost."""
    alike = defaultdict(list)
    for index, sequence in enumerate(sequences):
        if len(sequence.k) > 256:
            yield [index], sequence
        else:
            tree = sequence.options.tree_mask
            alike[sequence.q.shape, sequence.k.shape, None if tree is None else tree.tobytes()].append(
                (index, sequence)
            )
    for members in alike.values():
        options = members[0][1].options
        by_head = {name: getattr(options, name) for name in ("sinks", "k_scale", "v_scale")}
        tiled: dict[str, Any] = {name: np.tile(x, len(members)) for name, x in by_head.items() if x is not None}
        q, k, v = (np.concatenate([getattr(member, name) for _, member in members], axis=1) for name in "qkv")
        yield [index for index, _ in members], Sequence(q, k, v, replace(options, **tiled))


def _rounded(values: np.ndarray, dtype: str) -> Tensor:
    tensor = torch.from_numpy(values)
    if to_torch(dtype).itemsize == 1:
        tensor = tensor.clamp(-448, 448)
    return tensor.to(to_torch(dtype)).contiguous()


def _bytes(tensor: Tensor) -> np.ndarray:
    """NumPy moves rows faster than torch does, and torch cannot index every fp8 tensor."""
    return tensor.view(torch.uint8).numpy()


def _widened(stored: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Float32 from bytes. A table widens fp8 three times as fast as torch does."""
    if dtype.itemsize == 1:
        return torch.arange(256, dtype=torch.uint8).view(dtype).float().numpy().take(stored)
    return torch.from_numpy(stored).view(dtype).float().numpy()


def _laid_out(q: Tensor, case: AttentionCase, device: str) -> Tensor:
    """A copy of q with the case's strides. The gaps hold junk, and rows stay aligned as real kernels need."""
    tokens, heads, dk = q.shape

    def junk(*shape: int) -> Tensor:
        return torch.full(shape, JUNK_KEY, dtype=q.dtype, device=device)

    match case.q_layout:
        case "fused":
            return junk(tokens, heads + 2 * case.kv_heads, dk)[:, case.kv_heads :][:, :heads].copy_(q)
        case "padded":
            return junk(tokens, heads, dk + 16)[..., :dk].copy_(q)
        case "transposed":
            return junk(heads, tokens, dk).transpose(0, 1).copy_(q)
        case "broadcast":
            return junk(tokens, 1, dk).copy_(q[:, :1]).expand(tokens, heads, dk)
    return junk(tokens, heads, dk).copy_(q)
