"""`arriero bench`: load-tests any OpenAI-compatible server, and prints a table or JSON."""

import dataclasses
import json
import secrets
from typing import Annotated, Any, Literal

import typer

from arriero.cli import options as o
from arriero.errors import ArrieroError, OptionError

_Name = Literal["single", "distinct", "shared-prefix", "conversations", "rewrite", "long-prompt"]
_TIMES = {"time_to_first_token_ms": "To first token", "time_between_tokens_ms": "Between tokens"}


def _count(about: str, most: int) -> Any:
    return typer.Option(help=about, min=1, max=most)


def bench(
    url: o.Url = o.DEFAULT_URL,
    workload: Annotated[
        _Name, typer.Option(help="The pattern of requests.", case_sensitive=False)
    ] = "distinct",
    clients: Annotated[
        int | None, _count("Concurrent clients. Default: set by the workload.", 1024)
    ] = None,
    rounds: Annotated[int, _count("Conversations that each client holds in turn.", 100_000)] = 1,
    max_tokens: Annotated[
        int | None, _count("Output tokens per request. Default: set by the workload.", 1 << 20)
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(help="Seed for the prompts. Default: random, so that none is cached."),
    ] = None,
    ignore_eos: Annotated[
        bool,
        typer.Option(
            help="Sends ignore_eos, so that answers run to full length. OpenAI rejects it."
        ),
    ] = True,
    extra: Annotated[str, typer.Option(help="A JSON object to add to each request.")] = "{}",
    timeout: Annotated[
        float,
        typer.Option(
            help="Fails a request after this many seconds without data.", min=0.1, max=86400
        ),
    ] = 600,
    api_key: o.ServerKey = None,
    model: o.ServerModel = None,
    as_json: Annotated[bool, typer.Option("--json", help="Prints one JSON object.")] = False,
) -> None:
    """Load-tests a server with streamed chats, and reports throughput and latency."""
    from arriero.client.connection import connect
    from arriero.client.load import run_workload
    from arriero.client.workloads import WORKLOADS

    fields, usual = _fields(extra), WORKLOADS[workload]
    chosen = dataclasses.replace(
        usual, clients=clients or usual.clients, max_tokens=max_tokens or usual.max_tokens
    )
    seed = secrets.randbelow(10**9) if seed is None else seed
    with connect(url, api_key, model, timeout) as server:
        run = run_workload(server, chosen, str(seed), rounds, ignore_eos, fields)
        report = {"model": server.model, "workload": workload, "clients": chosen.clients}
        report |= {"seed": seed, **run.report()}
    print(json.dumps(report, indent=2) if as_json else _table(report))
    if failed := report["failed"]:
        raise ArrieroError(
            f"{failed} of {report['requests']} requests failed. The first: {report['first_error']}"
        )


def _fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise OptionError("""--extra is not a JSON object; write it as '{"top_k": 40}'.""")
    return fields


def _table(report: dict[str, Any]) -> str:
    from arriero.client.connection import printable

    prompts = "not reported, so each piece of text counts as one output token"
    if report["prompt_tokens"] is not None:
        prompts = f"{report['prompt_tokens']}, of which {report['cached_tokens']} cached"
    rows = {
        "Model": printable(str(report["model"])),
        "Workload": f"{report['workload']}, {report['clients']} at once, seed {report['seed']}",
        "Requests": f"{report['requests']} in {report['seconds']:.1f} s, {report['failed']} failed",
        "Prompt tokens": prompts,
        "Output tokens": f"{report['output_tokens']}, {report['output_tokens_per_second']:.1f}/s",
    }
    lines = [f"{name:<16}{value}" for name, value in rows.items()]
    times = {label: report[key] for key, label in _TIMES.items() if report[key]}
    if times:
        heads = "".join(f"{name:>10}" for name in next(iter(times.values())))
        lines += ["", f"{'Milliseconds':<16}{heads}"]
    for label, values in times.items():
        lines.append(f"{label:<16}" + "".join(f"{value:>10.1f}" for value in values.values()))
    return "\n".join(lines)
