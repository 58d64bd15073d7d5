"""Parses JavaScript's and Python's regular expressions, and writes them in Rust's dialect."""

import re
from dataclasses import dataclass, field
from typing import Literal

ANY = r"[\s\S]"
_MAX_DEPTH = 40

_ESCAPE = r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[pPux]\{[^{}]*\}|\\u\w{4}|\\x\w\w|\\k<\w+>|\\."
_TOKEN = re.compile(
    rf"""(?P<count>[*+?]|\{{(?:[0-9]{{1,9}}(?:,[0-9]{{0,9}})?|,[0-9]{{1,9}})\}})[?+]?
    | (?P<flags>\(\?[a-z-]+\)) | (?P<back>\(\?P=\w+\)|\\k<\w+>|\\[1-9][0-9]*)
    | (?P<open>\((?:\?(?:[a-z-]*:|<?[=!]|P?<\w+>))?)
    | (?P<set>\[\^?(?:\\.|[^\]\\])*+(?:\]|\Z)) | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_IN_SET = re.compile(rf"{_ESCAPE}|.", re.DOTALL)

Kind = Literal["set", "group", "repeat", "start", "end", "ahead", "not ahead", "flags", "other"]
_ANCHORS: dict[str, Kind] = {"^": "start", r"\A": "start", "$": "end", r"\Z": "end", r"\z": "end"}
_GROUPS: dict[str, Kind] = {"(?=": "ahead", "(?!": "not ahead", "(?<=": "other", "(?<!": "other"}


@dataclass(frozen=True, eq=False)
class Node:
    kind: Kind
    text: str = ""
    """A set of characters, a group's opening, or what an "other" may match at the most."""
    branches: list[tuple["Node", ...]] = field(default_factory=list)
    least: int = 0
    most: int | None = None


Branches = list[tuple[Node, ...]]


def parse(pattern: str) -> Branches:
    """Raises ValueError if the pattern is malformed."""
    stack: list[tuple[str, list[list[Node]]]] = [("", [[]])]
    for token in _TOKEN.finditer(pattern):
        text, items = token[0], stack[-1][1][-1]
        if token["open"] and len(stack) < _MAX_DEPTH:
            stack.append((text, [[]]))
        elif text == ")" and len(stack) > 1:
            opening, branches = stack.pop()
            kind = _GROUPS.get(opening, "group")
            opening = "" if kind != "group" else opening if opening.endswith(":") else "(?:"
            stack[-1][1][-1].append(Node(kind, opening, list(map(tuple, branches))))
        elif text == "|":
            stack[-1][1].append([])
        elif token["count"] and items and items[-1].kind != "repeat":
            items.append(Node("repeat", "", [(items.pop(),)], *_counts(token["count"])))
        elif token["open"] or token["count"] or text in (")", "\\"):
            raise ValueError(text)
        else:
            items.append(_leaf(token))
    if len(stack) > 1:
        raise ValueError("(")
    return list(map(tuple, stack[0][1]))


def _counts(text: str) -> tuple[int, int | None]:
    bounds = {"*": "0,", "+": "1,", "?": "0,1"}.get(text, text[1:-1]).split(",")
    return int(bounds[0] or 0), int(bounds[-1]) if bounds[-1] else None


def _leaf(token: re.Match[str]) -> Node:
    text = token[0]
    if text in _ANCHORS:
        return Node(_ANCHORS[text])
    if token["flags"]:
        return Node("flags", text)
    if token["back"] or text in (r"\b", r"\B"):
        return Node("other", f"{ANY}*" if token["back"] else "")
    if not token["set"]:
        return Node("set", r"\{" if text == "{" else _character(text))
    if not text.endswith("]"):
        raise ValueError("[")
    members = (rf"\{m}" if m in "[&~" else _character(m) for m in _IN_SET.findall(text[1:-1]))
    return Node("set", {"[^]": ANY, "[]": r"[^\s\S]"}.get(text, f"[{''.join(members)}]"))


def _character(text: str) -> str:
    if len(text) == 12 and text[6:8] == r"\u":  # A surrogate pair.
        return bytes.fromhex(text.replace(r"\u", "")).decode("utf-16-be")
    if len(text) == 2 and (text[1] in "<>" or not text.isascii()):
        return text[1]
    return {r"\0": r"\x00", r"\b": r"\x08"}.get(text, text)


def is_plain(branches: Branches) -> bool:
    """Whether `write` keeps its whole meaning."""
    nodes = (node for branch in branches for node in branch)
    return all(
        n.kind not in ("ahead", "not ahead", "other") and is_plain(n.branches) for n in nodes
    )


def write(branches: Branches) -> str:
    """Leaves out look-arounds and back-references, so it may match more, but never less."""
    return "|".join("".join(map(_write, branch)) for branch in branches)


def _write(node: Node) -> str:
    if node.kind == "group":
        return f"{node.text}{write(node.branches)})"
    if node.kind == "repeat":
        return (
            f"(?:{write(node.branches)}){{{node.least},{'' if node.most is None else node.most}}}"
        )
    return {"start": "^", "end": "$"}.get(node.kind, node.text)
