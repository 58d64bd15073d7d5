"""Tells a client that has called the wrong route which ones suit the model."""

from arriero.planning.facts import Task

_ADVICE: dict[Task, str] = {
    "generate": "this one generates text; use /v1/chat/completions or /v1/completions",
    "embed": "this one embeds texts; use /v1/embeddings or /embed",
    "rerank": "this one reranks documents; use /v1/rerank, /v2/rerank or /rerank",
}


def describe_task(task: Task) -> str:
    return _ADVICE[task]
