"""Attention by its definition, one token and one head at a time, in float64."""

import torch


def plain_attention(layer, spans, pages, bucket, dtype, sinks=None, keeps_all=False):
    """Returns a cache with the spans' past, the step's (queries, keys, values), and its output.

    All else in the cache is NaN, as another sequence may have left it. So is what lies before a
    window, except with `keeps_all`.
    """
    chance, size = torch.Generator().manual_seed(0), pages.page_tokens

    sizes = [layer.head_dim, layer.value_size]

    def normal(*shape):
        return torch.randn(*shape, generator=chance).to(dtype)

    def first_seen(position):
        if layer.chunked:
            return position // layer.window * layer.window
        return max(0, position + 1 - layer.window) if layer.window else 0

    count = pages.free + sum(map(len, pages.of_slot)) + 1
    cache = torch.full((count, size, layer.kv_heads, sum(sizes)), torch.nan, dtype=dtype)
    queries = normal(bucket, layer.heads, layer.head_dim)
    new, expected = normal(bucket, layer.kv_heads, sum(sizes)), []
    for span in spans:
        past, first = normal(span.start, layer.kv_heads, sum(sizes)), len(expected)
        for position, entry in list(enumerate(past))[0 if keeps_all else first_seen(span.start) :]:
            cache[pages.of_slot[span.slot][position // size], position % size] = entry
        whole = torch.cat([past, new[first : first + len(span.tokens)]]).double()
        whole = whole.repeat_interleave(layer.heads // layer.kv_heads, dim=1)
        for end in range(span.start + 1, len(whole) + 1):
            keys, values = whole[first_seen(end - 1) : end].split(sizes, dim=2)
            scores = layer.scale * (keys * queries[len(expected)]).sum(-1)
            if layer.softcap:
                scores = layer.softcap * (scores / layer.softcap).tanh()
            if sinks is not None:
                scores = torch.cat([scores, sinks[None]])
            expected.append((scores.softmax(0)[: len(values), :, None] * values).sum(0))
    return cache, (queries, *new.split(sizes, dim=2)), torch.stack(expected)
