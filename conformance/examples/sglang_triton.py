"""SGLang's Triton kernels, 0.4.10 to 1.0.1: `trueup check sglang_triton.py:extend sglang_triton.py:decode`.

SGLang may be installed, or its wheel unpacked into a folder on PYTHONPATH. The `_fp8` pair needs 1.0.1.
"""

import inspect

import torch
from paged import gather, offsets, slots
from unpacked import Platform, import_kernel

_PLATFORM = Platform()


def _no_server():
    raise ValueError("no server is running")


def _kernel(file, function):
    exotic = dict.fromkeys(("is_hip", "is_gfx95_supported", "is_gfx1250_supported"), _PLATFORM.no)
    utils = {"is_cuda": _PLATFORM.is_cuda, "get_device_core_count": lambda *_: _PLATFORM.num_sms}
    stand_ins = {
        "sglang.srt.utils": exotic | utils,
        "sglang.kernels.arch": {"current_arch": lambda: _PLATFORM},
        "sglang.srt.runtime_context": {"get_exec": _no_server},
        "sglang.srt.debug_utils.cuda_coredump": {},
    }
    homes = ("sglang.kernels.ops.attention", "sglang.srt.layers.attention.triton_ops")
    return getattr(import_kernel([f"{home}.{file}" for home in homes], stand_ins), function)


_EXTEND = _kernel("extend_attention", "extend_attention_fwd")
_DECODE = _kernel("decode_attention", "decode_attention_fwd")


def _extras(kernel, q, k_scale, v_scale, sinks):
    """The arguments that only later versions take."""
    taken = inspect.signature(kernel).parameters
    if q.is_cuda and q.dtype == torch.float32:
        raise NotImplementedError("SGLang serves 16-bit models")
    if k_scale is not None and "k_scale" not in taken:
        raise NotImplementedError("this version takes no KV scales")
    if sinks is not None and "sinks" not in taken:
        raise NotImplementedError("this version takes no sinks")
    if k_scale is not None and len(k_scale.unique()) + len(v_scale.unique()) > 2:
        raise NotImplementedError("one KV scale for all heads")
    k, v = (1.0, 1.0) if k_scale is None else (k_scale[0].item(), v_scale[0].item())
    return {name: value for name, value in {"k_scale": k, "v_scale": v, "sinks": sinks}.items() if name in taken}


def extend_fp8(
    q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, causal, window, softcap, sinks, k_scale, v_scale
):
    if window == 1:
        raise NotImplementedError("a window argument of 0 means no window")
    extras, page_size = _extras(_EXTEND, q, k_scale, v_scale, sinks), k_cache.shape[1]
    prefix_lens = kv_lens - q_lens
    # The new tokens' keys and values are passed beside the cache, as they were before they were quantised.
    new = slots(page_table, page_size, prefix_lens, kv_lens)
    k, v = (
        (gather(cache, new).float() * extras.get(name, 1.0)).to(q.dtype)
        for cache, name in ((k_cache, "k_scale"), (v_cache, "v_scale"))
    )
    out = q.new_empty(*q.shape[:2], v.shape[-1])
    prefix = slots(page_table, page_size, 0 * kv_lens, prefix_lens)
    _EXTEND(
        *(q, k, v, out, k_cache.flatten(0, 1), v_cache.flatten(0, 1), offsets(q_lens), offsets(prefix_lens), prefix),
        custom_mask=None,
        is_causal=causal,
        mask_indptr=None,
        max_len_extend=int(q_lens.max()),
        sm_scale=scale,
        logit_cap=softcap or 0.0,
        sliding_window_size=window - 1 if window else -1,  # it counts the keys before the query's own
        **extras,
    )
    return out


def decode_fp8(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, softcap, sinks, k_scale, v_scale):
    if (q_lens != 1).any():
        raise NotImplementedError("one query per request")
    extras, splits = _extras(_DECODE, q, k_scale, v_scale, sinks), 8
    out = q.new_empty(*q.shape[:2], v_cache.shape[-1])
    _DECODE(
        *(q, k_cache.flatten(0, 1), v_cache.flatten(0, 1), out, offsets(kv_lens)),
        kv_indices=slots(page_table, k_cache.shape[1], 0 * kv_lens, kv_lens),
        attn_logits=q.new_empty(*q.shape[:2], splits, out.shape[-1], dtype=torch.float32),
        attn_lse=q.new_empty(*q.shape[:2], splits, dtype=torch.float32),
        num_kv_splits=(kv_lens // 256 + 1).clamp(max=splits),
        max_kv_splits=splits,
        sm_scale=scale,
        logit_cap=softcap or 0.0,
        **extras,
    )
    return out


def extend(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, causal, window, softcap, sinks):
    return extend_fp8(
        q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, causal, window, softcap, sinks, None, None
    )


def decode(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, softcap, sinks):
    return decode_fp8(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, softcap, sinks, None, None)
