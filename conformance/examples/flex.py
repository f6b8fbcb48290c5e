"""PyTorch's FlexAttention, uncompiled: `trueup check flex.py:attention`."""

import torch
from paged import sequences
from torch.nn.attention.flex_attention import flex_attention


def attention(q, k_cache, v_cache, page_table, q_lens, kv_lens, scale, causal=True, window=None, softcap=None):
    if len(q_lens) > 16:
        raise NotImplementedError("this wrapper traces once per request, which is too slow for a large batch")
    outputs = []
    for queries, k, v in sequences(q, k_cache, v_cache, page_table, q_lens, kv_lens):
        keys = k.shape[2]
        # Tensors, so that new numbers need no new trace.
        prefix, oldest, newest = torch.tensor([keys - queries.shape[2], window or keys, 0 if causal else -keys])
        cap = torch.tensor(softcap) if softcap else None

        def modify(score, batch, head, query, key, prefix=prefix, oldest=oldest, newest=newest, cap=cap):
            age = prefix + query - key
            capped = score if cap is None else cap * torch.tanh(score / cap)
            return torch.where((age >= newest) & (age < oldest), capped, -torch.inf)

        outputs.append(flex_attention(queries, k, v, modify, scale=scale, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outputs)


attention.precision = "scores16"  # uncompiled, it forms the scores in q's dtype
