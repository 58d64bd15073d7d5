"""Seeded chat requests that share nothing but the chat template."""

import random
from typing import Any

_WORDS = (
    "river mountain wool market road salt village winter bridge lantern copper harvest valley "
    "storm bread rope saddle stone cloud orchard letter kettle meadow harbour candle forest"
)
# Spelt out, because the two servers' defaults differ. These are llama-server's.
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


def chat_request(seed: int, words: int, output_tokens: int) -> dict[str, Any]:
    topic = " ".join(random.Random(seed).choices(_WORDS.split(), k=words))
    return _SAMPLING | {
        "messages": [{"role": "user", "content": f"{topic}. Write a story with these words."}],
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
