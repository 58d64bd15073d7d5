"""Embeds texts of mixed lengths on Arriero, llama-server and sentence-transformers, in turns."""

import argparse
import base64
import contextlib
import functools
import math
import random
import shlex
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx2
import numpy as np
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from benchmarks import servers
from benchmarks.figures import spread, table
from benchmarks.peer import ROOT, llama_server

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
OURS = "Arriero"
CLIENTS, REQUEST_TEXTS = 4, 32
LEAST_WORDS, MOST_WORDS = 5, 180  # The longest stay under the model's 256 tokens.

# The peers' settings that --search tries. The first of each is the best that it has found.
BATCH_SIZES = (16, 8, 32, 64)
PEER_SETTINGS = (
    ("Q8_0", "-np 4 -c 2048 -b 256 -ub 256"),
    ("Q8_0", "-np 1 -c 512"),
    ("Q8_0", "-np 4 -c 2048 -b 512 -ub 512"),
    ("Q8_0", "-np 4 -c 2048 -b 512 -ub 512 -fa off"),
    ("Q8_0", "-np 16 -c 8192 -b 2048 -ub 2048"),
    ("F16", "-np 4 -c 2048 -b 512 -ub 512"),
)

Vectors = NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]


def mixed_texts(count: int, seed: int) -> list[str]:
    """Passages of English whose lengths are log-uniform: many queries, and some long chunks."""
    rng, words = random.Random(seed), (ROOT / "LICENSE").read_text().split()
    lengths = (rng.uniform(math.log(LEAST_WORDS), math.log(MOST_WORDS)) for _ in range(count))
    starts = [(rng.randrange(len(words) - MOST_WORDS), round(math.exp(n))) for n in lengths]
    return [" ".join(words[start : start + length]) for start, length in starts]


def through_server(client: httpx2.Client, url: str, texts: list[str]) -> Vectors:
    def request(first: int) -> list[Vectors]:
        body = {"input": texts[first : first + REQUEST_TEXTS], "encoding_format": "base64"}
        data = client.post(f"{url}/v1/embeddings", json=body).raise_for_status().json()["data"]
        return [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in data]

    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = pool.map(request, range(0, len(texts), REQUEST_TEXTS))
        return np.array([vector for reply in replies for vector in reply])


def in_process(model: SentenceTransformer, batch_size: int, texts: list[str]) -> Vectors:
    """Its best case: no HTTP, and all texts at once, which it sorts by length."""
    return np.asarray(model.encode(texts, batch_size=batch_size, normalize_embeddings=True))


def commands(model: str, search: bool) -> dict[str, list[str]]:
    ours = servers.arriero_command(model)
    lines = {OURS: ours, f"{OURS}, `--dtype float32`": [*ours, "--dtype", "float32"]}
    for weight_type, flags in PEER_SETTINGS if search else PEER_SETTINGS[:1]:
        line = [str(llama_server()), "--embeddings", "--model", servers.gguf_of(model, weight_type)]
        lines[f"llama-server, {weight_type}, `{flags}`"] = [*line, *shlex.split(flags)]
    return lines


def measure(embedders: dict[str, Embed], oracle: str, count: int, turns: int) -> str:
    rates: dict[str, list[float]] = {name: [] for name in embedders}
    cosines, order = dict.fromkeys(embedders, 1.0), deque(embedders)
    for embed in embedders.values():
        embed(mixed_texts(2 * REQUEST_TEXTS, seed=-1))
    for turn in range(turns):
        texts, vectors = mixed_texts(count, turn), {}
        for name in order:
            started = time.perf_counter()
            vectors[name] = embedders[name](texts)
            rates[name].append(count / (time.perf_counter() - started))
            print(f"{name}: {rates[name][-1]:.1f}", file=sys.stderr)
        order.rotate()
        for name, own in vectors.items():
            alike = (own * vectors[oracle]).sum(1) / np.linalg.norm(own, axis=1)
            cosines[name] = min(cosines[name], float(alike.min()))
    best = max(median(each) for name, each in rates.items() if not name.startswith(OURS))
    rows = [
        (name, spread(each), f"{median(each) / best:.2f}", f"{cosines[name]:.5f}")
        for name, each in rates.items()
    ]
    return table(("", "Texts/s", "Against the faster peer", "Lowest cosine"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="on the Hub")
    parser.add_argument("--texts", type=int, default=1024, help="in each turn")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--search", action="store_true", help="try more of the peers' settings")
    args = parser.parse_args()

    model = SentenceTransformer(args.model, device="cpu")
    embedders: dict[str, Embed] = {}
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(httpx2.Client(timeout=600))
        for name, line in commands(args.model, args.search).items():
            url = stack.enter_context(servers.running(line)).url
            embedders[name] = functools.partial(through_server, client, url)
        for size in BATCH_SIZES if args.search else BATCH_SIZES[:1]:
            oracle = f"sentence-transformers, batches of {size}"
            embedders[oracle] = functools.partial(in_process, model, size)
        print(measure(embedders, oracle, args.texts, args.turns))
    lengths = [len(ids) for ids in model.tokenizer(mixed_texts(args.texts, 0))["input_ids"]]
    print(f"\nTokens in a text: {spread(lengths, 0)}, and {np.mean(lengths):.0f} on average.")


if __name__ == "__main__":
    main()
