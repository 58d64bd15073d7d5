"""Compares native's KL divergence from float32 with llama.cpp's, for each weight type."""

import argparse
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from arriero.client.workloads import TEXTS
from benchmarks.figures import table
from benchmarks.servers import DEFAULT_MODEL
from tests.support.checkpoints import CORPUS, make_tiny, to_gguf
from tests.support.divergence import CONVERSIONS, divergences, is_close_enough
from tests.support.llamas import LLAMA31_8B
from tests.support.native_backend import INSTRUCTION_SETS
from tests.support.oracle import Oracle

TOKENS = 768
LLAMA31 = "llama-3.1"


def checkpoint_of(model: str, scratch: Path) -> Path:
    if model != LLAMA31:
        wanted = ["*.json", "model.safetensors"]
        return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))
    shape = LLAMA31_8B | {"num_hidden_layers": 2, "vocab_size": 4096}
    return Path(make_tiny(scratch / model, shape.pop("model_type"), "bfloat16", "8GB", **shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    about = f"Hub models, or {LLAMA31} for two random layers of the 8B's shape"
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL, LLAMA31], help=about)
    parser.add_argument("--types", nargs="+", choices=CONVERSIONS, default=list(CONVERSIONS))
    args = parser.parse_args()

    passed, best = True, INSTRUCTION_SETS[0]
    for model in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            oracle, rows = Oracle(folder := checkpoint_of(model, Path(scratch))), []
            text = " ".join(" ".join([*TEXTS, *CORPUS]).split())
            tokens = oracle.tokenizer.encode(text)[:TOKENS]
            for name in args.types:
                gguf = to_gguf(folder, Path(scratch, "model.gguf"), CONVERSIONS[name])
                theirs, ours = divergences(oracle, gguf, tokens, [best])
                passed &= is_close_enough(ours[best], theirs)
                rows.append(
                    (name, f"{ours[best]:.1e}", f"{theirs:.1e}", f"{ours[best] / theirs:.2f}")
                )
        print(table((model, f"native, {best}", "llama.cpp", "Ratio"), rows), end="\n\n", flush=True)
    if not passed:
        sys.exit("A divergence is over 1e-4, and over 1.1 times llama.cpp's.")


if __name__ == "__main__":
    main()
