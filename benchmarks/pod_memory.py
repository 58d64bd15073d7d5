"""Compares the memory that the operator requests for a pod with that pod's peak under full load.

Run by `make bench-sizing`, in a private cluster.
"""

import argparse
import asyncio
import os
import random
import re
import sys

import httpx2
import huggingface_hub

from arriero.planning.options import DEFAULT_SLOTS, DEFAULT_STEP_TOKENS
from arriero_operator.objects.quantities import MIB, amount
from devcluster.common import NODE_ADDRESS, VALUES_VARIABLE
from tests.e2e import cluster
from tests.e2e.traffic import client
from tests.support.hub_stub import HubStub

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]


def folder_of(model: str, offline: bool) -> str:
    files = ["*.json", "*.safetensors"]
    return huggingface_hub.snapshot_download(
        model, allow_patterns=files, ignore_patterns=["*/*"], local_files_only=offline
    )


async def load(url: str) -> None:
    """Touches every buffer: a whole step of prompt, every slot, scored prompts and a grammar."""
    chance = random.Random(0)

    def body(prompt_tokens: int, output_tokens: int, **more: object) -> dict[str, object]:
        prompt = [chance.randrange(100, 40000) for _ in range(prompt_tokens)]
        return {"prompt": prompt, "max_tokens": output_tokens, "logprobs": 20, **more}

    limits = httpx2.Limits(max_connections=None)
    async with httpx2.AsyncClient(base_url=url, timeout=3600, limits=limits) as http:
        for bodies in (
            [body(DEFAULT_STEP_TOKENS, 1)],
            [body(64, 2, echo=True), body(2, 4, response_format={"type": "json_object"})],
            [body(2, 4, ignore_eos=True, stream=True) for _ in range(DEFAULT_SLOTS)],
        ):
            replies = (http.post("/v1/completions", json=each) for each in bodies)
            for reply in await asyncio.gather(*replies):
                reply.raise_for_status()


def measure(ns: cluster.Namespace, model: str) -> str:
    ns.apply(cluster.manifest("llm", {"model": {"source": f"hf://{model}"}}))
    ns.wait_for("llm", "Ready", "Serving")
    asyncio.run(load(str(client(ns, "llm").base_url)))
    # The process's own high-water mark, which covers the download and the conversion too.
    status = ns.kubectl("exec", "deployment/llm", "--", "cat", "/proc/1/status")
    peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0])
    facts = ns.get("aisvc", "llm")["status"]
    # Filling the KV cache would take a quarter of an hour, so its unused pages are added instead.
    metrics = client(ns, "llm").get("/metrics").text
    used = float(re.findall(r"^arriero_prefix_cache_tokens\S* (\S+)", metrics, re.M)[0])
    peak += (facts["placement"]["kvCacheTokens"] - int(used)) * facts["model"]["kvBytesPerToken"]
    request = amount("memory", facts["placement"]["requests"]["memory"])
    ns.kubectl("delete", "aisvc/llm", "--cascade=foreground")
    return f"| {model} | {request / MIB:.0f} | {peak / MIB:.0f} | {request / peak - 1:+.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--download", action="store_true", help="only fetch them, beforehand")
    args = parser.parse_args()
    repos = {model: folder_of(model, offline=not args.download) for model in args.models}
    if args.download:
        return
    if VALUES_VARIABLE not in os.environ:
        sys.exit("This changes the cluster that it is given: run it with `make bench-sizing`.")
    cluster.PATIENCE_SECONDS = 1800
    with HubStub(repos, NODE_ADDRESS) as hub:
        cluster.install_chart(f"--set=runtime.hubEndpoint={hub.url}")
        ns = cluster.Namespace("sizing")
        ns.create()
        print("| Model | Request, MiB | Peak, MiB | Margin |\n|---|---|---|---|", flush=True)
        for model in args.models:
            print(measure(ns, model), flush=True)


if __name__ == "__main__":
    main()
