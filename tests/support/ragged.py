"""Attention by its definition, one token and one head at a time, in float64."""

import torch


def plain_attention(layer, spans, pages, bucket, dtype):
    """Returns a cache with the spans' past, the step's (queries, keys, values), and its output.

    All else in the cache is NaN, as an earlier sequence may have left it.
    """
    chance, size = torch.Generator().manual_seed(0), pages.page_tokens

    def normal(*shape):
        return torch.randn(*shape, layer.head_dim, generator=chance).to(dtype)

    count = pages.free + sum(map(len, pages.of_slot)) + 1
    cache = torch.full((count, size, layer.kv_heads, 2, layer.head_dim), torch.nan, dtype=dtype)
    queries, new, expected = normal(bucket, layer.heads), normal(bucket, layer.kv_heads, 2), []
    for span in spans:
        past, first = normal(span.start, layer.kv_heads, 2), len(expected)
        for position, entry in enumerate(past):
            cache[pages.of_slot[span.slot][position // size], position % size] = entry
        whole = torch.cat([past, new[first : first + len(span.tokens)]]).double()
        whole = whole.repeat_interleave(layer.heads // layer.kv_heads, dim=1)
        for end in range(span.start + 1, len(whole) + 1):
            keys, values = whole[max(0, end - (layer.window or end)) : end].unbind(2)
            scores = layer.scale * (keys * queries[len(expected)]).sum(-1)
            if layer.softcap:
                scores = layer.softcap * (scores / layer.softcap).tanh()
            expected.append((scores.softmax(0)[:, :, None] * values).sum(0))
    return cache, (queries, *new.unbind(2)), torch.stack(expected)
