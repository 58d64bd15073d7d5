"""Holds a backend's likeliest 64 logprobs at every position to transformers'."""

from arriero.backends.contract import Chunk, Sampling

TOP = Sampling(logprobs="raw", top_logprobs=64)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def scores(backend, *histories, slots=(0, 1, 2), start=0, stride=64):
    """Of each history's positions from `start`, with `stride` tokens of each in a step."""
    found = [[] for _ in histories]
    for first in range(start, max(map(len, histories)) - 1, stride):
        chunks = {}
        for number, history in enumerate(histories):
            if span := range(first, min(first + stride, len(history) - 1)):
                fields = slots[number], history, first, span.stop, len(history), TOP
                chunks[number] = Chunk(*fields, scored=span)
        for number, result in zip(chunks, backend.step(list(chunks.values())), strict=True):
            found[number] += result.scored
    return found


def worst(choices, expected):
    pairs = zip(choices, expected[:-1], strict=True)
    return max(
        abs(logprob - row[token])
        for choice, row in pairs
        for token, logprob in [(choice.token, choice.logprob), *choice.top]
    )


def errors(backend, oracle, tokens):
    other, half = tokens[::-1][:-9], len(tokens) // 2
    turn = tokens[:half] + other[:20]
    expected = [oracle.logprobs(each) for each in (tokens, other, turn)]
    found = {"alone": worst(*scores(backend, tokens), expected[0])}

    shared = backend.share(0, 1, half)
    assert shared > 0
    backend.release(0)
    [after] = scores(backend, turn, slots=[1], start=shared, stride=3)
    found["after a prefix hit"] = worst(after, expected[2][shared:])
    backend.release(1)

    # The third has one token left for the second step, beside the others' chunks.
    batched = scores(backend, tokens, other, turn[:23], stride=21)
    found["batched and chunked"] = max(map(worst, batched, [*expected[:2], expected[2][:23]]))
    return found
