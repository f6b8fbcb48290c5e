"""vLLM's unified Triton kernel, 0.36: `trueup check vllm_triton.py:attention`.

vLLM may be installed, or its wheel unpacked into a folder on PYTHONPATH.
"""

import enum
import logging

import torch
import triton
import triton.language as tl
from paged import offsets
from unpacked import Platform, import_kernel

_MODES = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
_KERNELS = import_kernel(
    ["vllm.v1.attention.ops.triton_unified_attention"],
    {
        "vllm.envs": {"VLLM_BATCH_INVARIANT": False},
        "vllm.logger": {"init_logger": logging.getLogger},
        "vllm.platforms": {"current_platform": Platform()},
        "vllm.triton_utils": {"triton": triton, "tl": tl},
        "vllm.v1.kv_cache_interface": {"KVQuantMode": enum.IntEnum("KVQuantMode", _MODES, start=0)},
    },
)


def attention(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, causal, window, softcap, sinks):
    if k_cache.shape != v_cache.shape:
        raise NotImplementedError("keys and values of one size")
    if q.is_cuda and q.dtype == torch.float32:
        raise NotImplementedError("vLLM serves 16-bit models")
    out = q.new_empty(q.shape)
    _KERNELS.unified_attention(
        *(q, k_cache, v_cache, out, offsets(q_lens), int(q_lens.max()), kv_lens, int(kv_lens.max()), scale, causal),
        window_size=(window - 1, 0) if window else (-1, -1),
        block_table=page_table,
        softcap=softcap or 0.0,
        sinks=sinks,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
    )
    return out
