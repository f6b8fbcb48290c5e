"""One small call for each point on which the vendor's documents conflict or are silent.

Queries are zero and key j's value marks channel j, so an output shows which keys were seen.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from trueup.hardware import prepare_process
from trueup.stand_in import backend_on
from trueup_engine.backends import AttentionSpec, Buffers, Ragged
from trueup_engine.backends.ascend.base import AscendBase
from trueup_engine.backends.ascend.fused import AscendBackend, FusedPlan

KEYS = 20
ALL_KEYS = f"Sees {KEYS} of {KEYS} keys"
FIVE_KEYS = f"Sees 5 of {KEYS} keys"
BAND: dict[str, Any] = {"sparse_mode": 4, "pre_tokens": 4, "next_tokens": 0}


@dataclass(frozen=True)
class Probe:
    question: str
    ask: Callable[[Any, str], str]  # given torch_npu and the device
    relied_on: str | None = None  # the answer that the backends need


def _marked(page_size: int, kv_heads: int, size: int, dtype: torch.dtype, device: str, pages: int = 2) -> Tensor:
    cache = torch.zeros(pages, page_size, kv_heads, size, dtype=dtype)
    cache[0, :KEYS] = torch.eye(KEYS, size)[:, None]
    return cache.to(device)


def _seen(row: Tensor) -> str:
    weights = row.float().cpu()
    seen = weights[weights != 0]
    even = len(seen) and ((seen * len(seen)).round(decimals=1) == 1).all()
    return f"Sees {len(seen)} of {KEYS} keys" if even else "Runs, but the result is wrong"


def _fused(
    torch_npu: Any,
    device: str,
    *,
    layout: str = "TND",
    queries: int = 1,  # rows of the rectangle; one is real
    kv_lens: tuple[int, ...] = (KEYS,),  # of requests that all read page 0
    group: int = 2,
    size: int = 128,
    page_size: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    sink: bool = False,
    template: bool = True,
    **options: Any,
) -> str:
    requests, latent = len(kv_lens), size == 512
    kv_heads = 1 if latent else 2
    leading = (requests, kv_heads * group) if layout == "TND" else (requests, queries, kv_heads * group)
    zeros = partial(torch.zeros, dtype=dtype, device=device)
    cache = _marked(page_size, kv_heads, size, dtype, device).flatten(2)
    if latent:
        options |= {"query_rope": zeros(*leading, 64), "key_rope": zeros(*cache.shape[:2], 64)}
    if sink:
        options["learnable_sink"] = zeros(kv_heads * group)
    if options.get("sparse_mode") and template:
        options["atten_mask"] = torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)
    out, lse = torch_npu.npu_fused_infer_attention_score_v2(
        zeros(*leading, size),
        cache,
        cache,
        actual_seq_qlen=list(range(1, requests + 1)) if layout == "TND" else [1] * requests,
        actual_seq_kvlen=list(kv_lens),
        block_table=zeros(requests, 1, dtype=torch.int32),
        num_query_heads=kv_heads * group,
        num_key_value_heads=kv_heads,
        input_layout=layout,
        block_size=page_size,
        **options,
    )
    if options.get("return_softmax_lse"):
        return f"The LSE counts {float(lse.flatten()[0].exp()):.0f} terms for {KEYS} keys"
    return _seen(out.flatten(0, -2)[0])


def _paged(torch_npu: Any, device: str) -> str:
    cache = _marked(128, 1, 256, torch.float16, device)
    query, out = torch.zeros(2, 1, 2, 256, dtype=torch.float16, device=device)
    table, lengths = torch.zeros(1, 1, dtype=torch.int32, device=device), torch.tensor([KEYS], dtype=torch.int32)
    torch_npu._npu_paged_attention(query, cache, cache, 1, 2, 1.0, table, lengths, out)
    return _seen(out[0, 0])


def _paged_prompt(torch_npu: Any, device: str) -> str:
    """Of the first of 16 new tokens, which only the mask keeps from the others."""
    cache = _marked(128, 1, 128, torch.bfloat16, device)
    query, out = torch.zeros(2, 16, 2 * 128, dtype=torch.bfloat16, device=device)
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    mask = torch.ones(128, 128, dtype=torch.bfloat16).triu(1).to(device)
    new, keys = (torch.tensor([length], dtype=torch.int32) for length in (16, KEYS))
    torch_npu._npu_flash_attention_qlens(query, cache, cache, table, mask, new, keys, 1, 2, 1.0, out)
    return _seen(out[0, :128])


def _replayed(torch_npu: Any, device: str, *, size: int, q_lens: tuple[int, int]) -> str:
    """Captures the backend's call for two requests of two queries and 12 keys, and replays it on other lengths."""
    cache, place = _marked(128, 2, size, torch.bfloat16, device), torch.empty(0, device=device).device
    backend, buffers = AscendBackend(torch_npu, place.type), Buffers(place, static=True)
    spec = AttentionSpec(4, 2, size, size, 128, cache.dtype, cache.dtype, place, 1.0)
    query = cache.new_zeros(4, 4, size)

    def planned(new: tuple[int, int], keys: int) -> FusedPlan:
        batch = Ragged(np.array(new, np.int32), np.full(2, keys, np.int32), np.zeros((2, 1), np.int32), 4, None, 2)
        return backend.plan(spec, batch, buffers)

    first = planned((2, 2), 12)
    backend.run(first, query, cache, cache)
    replay = backend.graphs(place).capture(lambda: backend.run(first, query, cache, cache)[0])
    replay(backend.host_arguments(first) or [])
    return _seen(replay(backend.host_arguments(planned(q_lens, KEYS)) or [])[0, 0])


def _asking(question: str, relied_on: str | None = None, **call: Any) -> Probe:
    return Probe(question, partial(_fused, **call), relied_on)


PROBES = (
    _asking("Is pre_tokens=4 a window of 5 keys in TND?", FIVE_KEYS, **BAND),
    _asking("And in BSND, with one query padded to two?", FIVE_KEYS, layout="BSND", queries=2, **BAND),
    _asking("And in BSND, with one query and no mask?", layout="BSND", template=False, **BAND),
    _asking("Does BSND take the causal template with one query?", layout="BSND", sparse_mode=3),
    _asking("Does TND take fp16 without GQA?", ALL_KEYS, dtype=torch.float16, group=1),
    _asking("Does TND take fp16 with GQA?", dtype=torch.float16),
    _asking("Does TND take heads of 64 with GQA?", size=64),
    _asking("Does TND take heads of 256?", size=256),
    _asking("Does TND take pages of 1024?", page_size=1024),
    _asking(
        "Does BSND give MLA's LSE?",
        f"The LSE counts {KEYS} terms for {KEYS} keys",
        layout="BSND",
        size=512,
        return_softmax_lse=True,
    ),
    _asking("Does TND give MLA's LSE?", size=512, return_softmax_lse=True),
    _asking("Does the LSE include learnable_sink?", sink=True, return_softmax_lse=True),
    _asking("May requests share more pages than the cache has?", kv_lens=(KEYS,) * 3),
    _asking("May a padding request have no keys?", kv_lens=(KEYS, 0)),
    Probe("Does _npu_paged_attention take pages of 128 with heads of 256?", _paged),
    Probe("Does a mask of +1 hide keys from _npu_flash_attention_qlens in bf16?", _paged_prompt),
    Probe(
        "Does a graph take new query and KV lengths in TND, if the update comes before the replay?",
        partial(_replayed, size=128, q_lens=(1, 3)),
        ALL_KEYS,
    ),
    Probe("And in BSND?", partial(_replayed, size=64, q_lens=(1, 2)), ALL_KEYS),
)


def question(index: int, device: str) -> tuple[str, str | None] | None:
    prepare_process(device)
    return (PROBES[index].question, PROBES[index].relied_on) if index < len(PROBES) else None


def answer(index: int, device: str) -> str:
    torch_npu = cast(AscendBase, backend_on("ascend", device)).torch_npu
    try:
        return PROBES[index].ask(torch_npu, device)
    except (RuntimeError, OSError) as error:
        return "Refused: " + " ".join(str(error).split())[:300]
