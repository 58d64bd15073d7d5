"""The routes that the gateway forwards with a body."""

import re

GENERATION = (
    *("/v1/chat/completions", "/v1/completions"),
    *("/v1/responses", "/v1/responses/input_tokens"),
    *("/v1/messages", "/v1/messages/count_tokens"),
)
TEI_TASKS = {"/embed": "embed", "/rerank": "rerank"}
"""Text Embeddings Inference's routes, whose bodies need no model, and the task that each needs."""
POOLING = ("/v1/embeddings", "/v1/rerank", "/v2/rerank", *TEI_TASKS)
TEI_PREFIX = "/models/{model:.+}"
"""Names the model in a base URL, which is all that TEI's clients let a user set."""

_PREFIXED = re.compile(f"/models/.+({'|'.join(TEI_TASKS)})", re.S)


def replica_path(path: str) -> str:
    """The path without a TEI_PREFIX."""
    return match[1] if (match := _PREFIXED.fullmatch(path)) else path
