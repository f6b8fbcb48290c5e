"""CPU stand-ins for FlashAttention and FlashInfer. They refuse what the real ones refuse, and keep their conventions.

Each takes only the arguments that the adapters may pass. `MODULES` lists them by the name that they are imported under.
"""

import math
from collections import namedtuple
from types import SimpleNamespace

import torch

HALVES = (torch.float16, torch.bfloat16)


def attend(q, k, v, q_starts, tables, kv_lens, scale, causal, left, softcap, descales=None, sinks=None):
    """The output, and the natural LSE [tokens, heads]. `left` counts the keys before the query's own; -1 is all."""
    assert all(index.dtype == torch.int32 for index in (q_starts, kv_lens, *tables))
    assert q_starts[0] == 0 and q_starts[-1] == len(q) and len(q_starts) - 1 == len(kv_lens) == len(tables)
    assert q.stride(-1) == 1 and all(stride and stride % 8 == 0 for stride in q.stride()[:2])
    assert isinstance(scale, float) and scale > 0
    group, outs, lses = q.shape[1] // k.shape[2], [], []
    for request, (pages, length) in enumerate(zip(tables, kv_lens.tolist(), strict=True)):
        rows = q[q_starts[request] : q_starts[request + 1]].float()
        assert 0 < len(rows) <= length, "an empty row's LSE is +inf, -inf or -5e4, depending on the library"
        keys, values = (cache.float()[pages.long()].flatten(0, 1)[:length] for cache in (k, v))
        if descales:
            keys = keys * (descales[0] * descales[1])[request, :, None]
            values = values * descales[2][request, :, None]
        scores = torch.einsum("thd,shd->hts", rows, keys.repeat_interleave(group, 1)) * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        age = torch.arange(length - len(rows), length)[:, None] - torch.arange(length)
        scores = scores.masked_fill((age < 0) & causal | (age > left) & (left >= 0), -torch.inf)
        lse = scores.logsumexp(-1) if sinks is None else torch.logaddexp(scores.logsumexp(-1), sinks[:, None])
        outs.append(torch.einsum("hts,shd->thd", (scores - lse[..., None]).exp(), values.repeat_interleave(group, 1)))
        lses.append(lse.T)
    return torch.cat(outs).to(q.dtype if q.dtype in HALVES else torch.bfloat16), torch.cat(lses)


def flash(q, k, v, qv, table, kv_lens, most_keys, descales=None, sinks=None, **options):
    """The output, and the LSE [heads, tokens]."""
    starts, most_queries = options.pop("cu_seqlens_q"), options.pop("max_seqlen_q")
    scale, causal, (left, right), softcap = map(options.pop, ("softmax_scale", "causal", "window_size", "softcap"))
    assert not options, options
    assert q.dtype == k.dtype == v.dtype != torch.float32 and q.shape[2] <= 256 and q.shape[2] % 8 == 0
    assert starts.diff().max() <= most_queries and kv_lens.max() <= most_keys and right in (None, -1, 0)
    if q.dtype not in HALVES:
        assert all(each.shape == (len(table), k.shape[2]) and each.dtype == torch.float32 for each in descales)
    if qv is not None:
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    left = -1 if left is None or left >= most_keys else left
    descales = None if q.dtype in HALVES else descales  # ignored in silence
    out, lse = attend(q, k, v, starts, table, kv_lens, scale, causal, left, softcap, descales, sinks)
    return out, lse.T.contiguous()


def fa2(q, k, v, *, cu_seqlens_k, max_seqlen_k, block_table, return_attn_probs=False, **options):
    assert k.shape[1] % 256 == 0 and k.shape == v.shape and q.dtype in HALVES
    out, lse = flash(q, k, v, None, block_table, cu_seqlens_k.diff(), max_seqlen_k, **options)
    return (out, lse, torch.empty(0)) if return_attn_probs else out


def _descales(options):
    return [options.pop(f"{name}_descale", None) for name in "qkv"]


def fa3(q, k, v, *, qv, cache_seqlens, page_table, return_softmax_lse=False, **options):
    descales = _descales(options)
    out, lse = flash(q, k, v, qv, page_table, cache_seqlens, page_table.shape[1] * k.shape[1], descales, **options)
    return (out, lse, None, None) if return_softmax_lse else out


def vllm_fa3(q, k, v, *, q_v, seqused_k, max_seqlen_k, block_table, return_softmax_lse=False, fa_version=2, **options):
    assert fa_version == 3
    descales = _descales(options)
    out, lse = flash(q, k, v, q_v, block_table, seqused_k, max_seqlen_k, descales, **options)
    return (out, lse) if return_softmax_lse else out


TensorwiseScales = namedtuple("TensorwiseScales", "q k v")


def fa4(q, k, v, *, qv, seqused_k, max_seqlen_k, page_table, learnable_sink, scales, return_lse=False, **options):
    assert q.shape[2] % 16 == 0 and -1 not in options["window_size"]
    assert scales is None or (isinstance(scales, TensorwiseScales) and q.dtype not in HALVES)
    out, lse = flash(q, k, v, qv, page_table, seqused_k, max_seqlen_k, scales, learnable_sink, **options)
    return out, (lse if qv is None else lse.T) if return_lse else None


class Wrapper:
    """In graph mode `run` reads the buffers given at construction, so a stale or replaced wrapper shows."""

    def __init__(self, workspace, *, backend, use_cuda_graph=False, use_tensor_cores=True, **buffers):
        assert workspace.dtype == torch.uint8 and backend in ("fa2", "fa3") and bool(buffers) == use_cuda_graph
        self.backend, self.buffers = backend, list(buffers.values())

    def keep(self, *tables):
        self.tables = [
            buffer[: len(table)].copy_(table) for buffer, table in zip(self.buffers, tables, strict=True)
        ] if self.buffers else tables  # fmt: skip

    def planned(self, heads, page_size, sm_scale, q_data_type, kv_data_type, window_left=-1, logits_soft_cap=None):
        assert q_data_type in HALVES and heads[2] % 64 == 0
        self.expected = (*heads, page_size, q_data_type, kv_data_type)
        self.options = sm_scale, self.causal, window_left, logits_soft_cap

    def result(self, q, k, v, q_starts, page_starts, page_ids, kv_lens, return_lse):
        assert (q.shape[1], k.shape[2], q.shape[2], k.shape[1], q.dtype, k.dtype) == self.expected
        assert torch.equal(page_starts.diff(), -(-kv_lens // k.shape[1]))
        out, lse = attend(q, k, v, q_starts, page_ids.split(page_starts.diff().tolist()), kv_lens, *self.options)
        return (out, lse / math.log(2)) if return_lse else out


class Prefill(Wrapper):
    def plan(self, q_starts, *tables, num_qo_heads, num_kv_heads, head_dim_qk, causal=False, **options):
        assert self.backend == "fa2" or options["q_data_type"] == options["kv_data_type"]
        self.q_starts, self.causal = q_starts, causal
        self.keep(*tables)
        self.planned((num_qo_heads, num_kv_heads, head_dim_qk), **options)

    def run(self, q, caches, *, return_lse=False):
        (k, v), (page_starts, page_ids, last_lens) = caches, self.tables
        assert k.stride() == v.stride() and ((last_lens >= 1) & (last_lens <= k.shape[1])).all()
        kv_lens = (page_starts.diff() - 1) * k.shape[1] + last_lens
        return self.result(q, k, v, self.q_starts, page_starts, page_ids, kv_lens, return_lse)


class Decode(Prefill):
    def plan(self, *tables, head_dim, **options):
        super().plan(torch.arange(len(tables[0]), dtype=torch.int32), *tables, head_dim_qk=head_dim, **options)


class MLA(Wrapper):
    def plan(self, *, metadata, num_heads, head_dim_ckv, head_dim_kpe, causal, lse_mode="none", **options):
        assert 128 % num_heads == 0 or metadata[0].diff().max() == 1, "MLA causal tile boundary is unsupported"
        self.causal, self.lse_mode = causal, lse_mode
        self.keep(*metadata)
        self.planned((num_heads, 1, head_dim_ckv + head_dim_kpe), **options)

    def run(self, *, query, kv_cache, return_lse=False, ckv_scale=None, kpe_scale=None):
        assert return_lse == (self.lse_mode == "base2")
        assert ckv_scale == kpe_scale == (None if kv_cache.dtype in HALVES else 1)
        return self.result(query, kv_cache[:, :, None], kv_cache[:, :, None, :512], *self.tables, return_lse)


MODULES = {
    "flash_attn": SimpleNamespace(flash_attn_varlen_func=fa2),
    "flash_attn_interface": SimpleNamespace(flash_attn_with_kvcache=fa3),
    "vllm.vllm_flash_attn.flash_attn_interface": SimpleNamespace(flash_attn_varlen_func=vllm_fa3, FA3_AVAILABLE=True),
    "flash_attn.cute": SimpleNamespace(flash_attn_varlen_func=fa4, TensorwiseScales=TensorwiseScales),
    "flashinfer": SimpleNamespace(
        __version__="0",
        BatchPrefillWithPagedKVCacheWrapper=Prefill,
        BatchDecodeWithPagedKVCacheWrapper=Decode,
        mla=SimpleNamespace(BatchMLAPagedAttentionWrapper=MLA, MLAPlanMetadata=SimpleNamespace(csr=lambda *t: t)),
    ),
}
