"""Bounds what a replica and the gateway log of a client's text."""

from urllib.parse import quote

GAP = "..."
MAX_PATH = 100
_MAX_SEGMENT = 24


def unknown_path(path: str, *keys: str | None) -> str:
    """Enough to find a missing route. A long segment is left out, as it may be an id or a key."""
    for key in filter(None, keys):
        path = path.replace(key, GAP)
    segments = path.partition("?")[0].split("/", MAX_PATH)
    kept = "/".join(each if len(each) <= _MAX_SEGMENT else GAP for each in segments)
    return cut(quote(kept, "/:", errors="replace"), MAX_PATH)


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + GAP
