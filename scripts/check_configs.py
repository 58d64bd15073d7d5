"""Checks architectures: `python -m scripts.check_configs FOLDER_OR_FILE...`.

Each config.json is shrunk to a tiny seeded checkpoint of its architecture and quantization. That is
served in float32 on the CPU, and its logprobs and memory are compared with transformers' and with
`arriero inspect`. A config that `inspect` refuses is listed with the reason, and is no failure.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from safetensors.numpy import save_file

from arriero.api.openai.common import token_label
from arriero.cli.assembly import build_served_model
from arriero.cli.main import inspect_model, parse_serve_arguments
from arriero.errors import ArrieroError
from tests.support.checkpoints import add_tokenizer
from tests.support.in_process import InProcessServer
from tests.support.tiny_checkpoints import UnbuildableError, build

TOLERANCES = {"torch": 0.002, "native": 0.02}
"""Of any logprob. native keeps its KV in 16 bits."""
SIZE_TOLERANCE = 0.05

_SLOTS = 8
_ORDINARY_TOKENS = range(4, 384)
_NEW_TOKENS = 6
_LEAST_REUSE = 0.5  # Of a conversation's history. A checkpoint or a page may end before it does.

Json = dict[str, Any]


@dataclass
class Result:
    refusal: str | None = None
    errors: dict[str, float] = field(default_factory=dict)
    """The largest difference from transformers' logprobs, by backend and case."""
    size_errors: dict[str, float] = field(default_factory=dict)
    """What `inspect` reports, relative to what the backend allocates, less 1."""
    problems: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return "FAILED" if self.problems else "refused" if self.refusal else "passed"

    def __str__(self) -> str:
        if self.problems or self.refusal:
            return "; ".join(self.problems) or str(self.refusal)
        worst = {
            backend: max(error for name, error in self.errors.items() if name.startswith(backend))
            for backend in dict.fromkeys(name.partition(" ")[0] for name in self.errors)
        }
        logprobs = ", ".join(f"{error:.0e} on {backend}" for backend, error in worst.items())
        return f"logprobs {logprobs}; sizes {max(map(abs, self.size_errors.values())):.1%}"


def check(config: Json, folder: Path) -> Result:
    """`folder` is empty. The checkpoint runs on torch, and on the CPU's automatic backend."""
    model, tiny, result = folder / "model", None, Result()
    try:
        tiny = build(config, model)
    except UnbuildableError as error:
        result.problems.append(f"inspect accepts it, but {error}")
        _write_placeholder(config, model)
    report = _inspect(model, "auto")
    if "error" in report:
        if str(model) in report["error"]:  # It is about the files made here, and not the config.
            return Result(problems=[f"the tiny checkpoint is unusable: {report['error']}"])
        return Result(refusal=report["error"])
    for backend in dict.fromkeys([report["runs_on"]["cpu"][0], "torch"]) if tiny else ():
        try:
            _check_backend(tiny, backend, folder / "cache", result)
        except ArrieroError as error:
            result.problems.append(f"inspect accepts it, but {backend} says: {error}")
    return result


def _write_placeholder(config: Json, model: Path) -> None:
    """With no model to build, `inspect` has only the config to go by."""
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(config))
    save_file({"lm_head.weight": np.zeros((2, 2), np.float32)}, model / "model.safetensors")
    add_tokenizer(model)


def _inspect(model: Path, backend: str) -> Json:
    output = model.with_name("report.json")
    sizes: Json = {"backend": backend, "quantize": "F32", "max_batch_size": _SLOTS}
    with contextlib.suppress(ArrieroError), contextlib.redirect_stdout(None):
        inspect_model(str(model), output=output, **sizes)  # It writes an error there too.
    report: Json = json.loads(output.read_text())
    return report


def _check_backend(tiny: Any, backend: str, cache: Path, result: Result) -> None:
    shape = _inspect(tiny.path, backend)["memory"][0]
    flags = [f"--backend={backend}", "--device=cpu", "--dtype=float32", "--n-threads=1"]
    flags += [f"--max-batch-size={_SLOTS}", f"--max-batch-total-tokens={shape['kv_tokens']}"]
    options = parse_serve_arguments([str(tiny.path), f"--cache-dir={cache}", *flags])
    served: Any = build_served_model(options)
    for name, allocated in zip(("kv_bytes", "state_bytes"), _allocated(served), strict=True):
        error = (shape[name] - allocated) / max(1, allocated)
        result.size_errors[f"{backend} {name}"] = error
        if abs(error) > SIZE_TOLERANCE:
            sizes = f"inspect says {shape[name]} {name}, and {backend} allocates {allocated}"
            result.problems.append(sizes)
    with InProcessServer(served) as server:
        for case, error in _Client(server, tiny, result.problems).cases():
            result.errors[f"{backend} {case}"] = error
            if not error <= TOLERANCES[backend]:
                result.problems.append(f"{case} on {backend}, a logprob is {error:.2g} off")


def _allocated(served: Any) -> tuple[int, int]:
    """The bytes of the backend's own arrays, for KV and for states."""
    backend = served.engine._core._backend
    if backend.description.backend == "torch":
        kv, state = backend.cache_bytes
        return kv, state
    _, cache = backend._runner._keep_alive
    return cache._memory.nbytes, 0


class _Client:
    def __init__(self, server: Any, tiny: Any, problems: list[str]) -> None:
        self._http, self._tiny, self._problems = server.http, tiny, problems
        piece = server.model.tokenizer.piece
        self._ids = {token_label(piece(token)): token for token in _ORDINARY_TOKENS}
        others = set(range(tiny.oracle.config.get_text_config().vocab_size))
        self._banned = dict.fromkeys(others.difference(_ORDINARY_TOKENS), -100)
        self._random = random.Random(0)

    def cases(self) -> Iterator[tuple[str, float]]:
        """Every text is longer than the tiny model's window."""
        yield "alone", self._complete([self._text(40)], echo=True)[0]
        yield "batched", self._complete([self._text(n) for n in (33, 2, 70, 49)], echo=True)[0]
        error, history, _ = self._complete([prompt := self._text(600)])  # A step has 512 tokens.
        yield "chunked", error
        # A template may give the answer back as it was, or change it and the prompt's end.
        for case, kept in (("second turn", history), ("rewritten turn", prompt[:-3])):
            error, _, reused = self._complete([kept + self._text(30)])
            yield case, error
            if reused < _LEAST_REUSE * len(kept):
                self._problems.append(f"a {case} reuses only {reused} of {len(kept)} tokens")

    def _text(self, length: int) -> list[int]:
        return self._random.choices(_ORDINARY_TOKENS, k=length)

    def _complete(self, prompts: list[list[int]], echo: bool = False) -> tuple[float, Any, int]:
        """The largest error, the last prompt with its answer, and the tokens that were cached."""
        body = {"prompt": prompts, "echo": echo, "logprobs": 0, "logit_bias": self._banned}
        body |= {"max_tokens": _NEW_TOKENS, "temperature": 0}
        reply = self._http.post("/v1/completions", json=body).raise_for_status().json()
        errors = []
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            given = choice["logprobs"]
            tokens = prompt + [self._ids[label] for label in given["tokens"][-_NEW_TOKENS:]]
            ours = given["token_logprobs"][1:] if echo else given["token_logprobs"]
            theirs = self._tiny.logprobs(tokens)[range(len(tokens) - 1), tokens[1:]]
            errors.append(np.abs(np.array(ours) - theirs[0 if echo else -_NEW_TOKENS :]).max())
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return float(np.max(errors)), tokens, cached


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    paths = parser.parse_args(arguments).paths
    files = [file for path in paths for file in sorted(path.glob("*.json")) or [path]]
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    verdicts: Counter[str] = Counter()
    for file in files:
        try:
            with tempfile.TemporaryDirectory() as folder:
                result = check(json.loads(file.read_bytes()), Path(folder))
        except Exception as error:  # One config must not hide the others' results.
            result = Result(problems=[repr(error)])
        verdicts[result.verdict] += 1
        print(f"{result.verdict:8}{file.stem}: {result}", flush=True)
    print(f"Of {len(files)}:", ", ".join(f"{count} {name}" for name, count in verdicts.items()))
    return int("FAILED" in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
