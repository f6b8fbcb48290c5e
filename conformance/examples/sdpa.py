"""PyTorch's scaled_dot_product_attention: `trueup check sdpa.py:attention`."""

import torch
from paged import sequences
from torch.nn.functional import scaled_dot_product_attention


def attention(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, causal=True, window=None):
    outputs = []
    for queries, k, v in sequences(q, k_cache, v_cache, page_table, q_lens, kv_lens):
        key = torch.arange(k.shape[2], device=q.device)
        age = key[-queries.shape[2] :, None] - key
        visible = (age >= 0) & (age < (window or len(key))) if causal else None
        out = scaled_dot_product_attention(queries, k, v, visible, scale=scale, enable_gqa=True)
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)
