"""Removes a pattern's look-aheads exactly: to an automaton by derivatives, and back again."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from arriero.engine.schemas.regex_syntax import ANY, Branches, Node

_MAX_STEPS = 20_000
_MAX_STATES = 200
_MAX_LENGTH = 4000

_NOT_ASCII = 128  # Stands for all such characters, so a pattern must treat them alike.
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]|\\[pPuU]|\\x[^0-7]")
_END = -1

_Rest = tuple[tuple[Node, int], ...]  # The nodes still to match, each with its repeats so far.
_State = (
    bool | tuple[str, Any]
)  # "rest" with a _Rest, "not" with a state, "all" or "any" with many.


class _UnsupportedError(Exception):
    pass


def without_look_aheads(branches: Branches) -> str | None:
    """A pattern that is found in the same texts, or None if there is no short one."""
    try:
        return _Automaton(branches).pattern()
    except (_UnsupportedError, re.error, RecursionError):
        return None


def _join(kind: str, states: Iterable[_State]) -> _State:
    decisive, parts = kind == "any", set[_State]()
    for state in states:
        if state is decisive:
            return decisive
        if isinstance(state, tuple):
            parts |= state[1] if state[0] == kind else {state}
    return (kind, frozenset(parts)) if len(parts) > 1 else next(iter(parts), not decisive)


def _not(state: _State) -> _State:
    return not state if isinstance(state, bool) else ("not", state)


def _fresh(nodes: Iterable[Node]) -> _Rest:
    return tuple((node, 0) for node in nodes)


class _Automaton:
    def __init__(self, branches: Branches) -> None:
        self._steps = 0
        self._sets: dict[str, frozenset[int]] = {}
        anywhere = Node("repeat", "", [(Node("set", ANY),)])
        self._first = (anywhere, Node("group", "", branches))
        self._read_sets([self._first])

    def _read_sets(self, branches: Branches) -> None:
        for node in itertools.chain(*branches):
            flagged = node.kind == "group" and node.text not in ("", "(?:")
            if node.kind in ("flags", "other") or flagged or _BEYOND_ASCII.search(node.text):
                raise _UnsupportedError
            if node.kind == "set" and node.text not in self._sets:
                # Python warns of `--` and `||` in a set, which mean nothing special here.
                if re.search(r"--|\|\|", node.text):
                    raise _UnsupportedError
                matches = re.compile(node.text, re.ASCII).fullmatch
                self._sets[node.text] = frozenset(c for c in range(129) if matches(chr(c)))
            self._read_sets(node.branches)

    def _after(self, state: _State, code: int, at_start: bool) -> _State:
        """What the text after that character must match. At `_END`, this is True or False."""
        if isinstance(state, bool):
            return state
        kind, inner = state
        if kind == "rest":
            return self._match(inner, code, at_start, frozenset())
        if kind == "not":
            return _not(self._after(inner, code, at_start))
        return _join(kind, (self._after(part, code, at_start) for part in inner))

    def _match(self, rest: _Rest, code: int, at_start: bool, seen: frozenset[_Rest]) -> _State:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise _UnsupportedError
        if not rest or rest in seen:  # A loop that has matched nothing adds nothing.
            return not rest
        (node, done), tail = rest[0], rest[1:]

        def either(*rests: _Rest) -> _State:
            return _join("any", (self._match(r, code, at_start, seen | {rest}) for r in rests))

        match node.kind:
            case "set":
                return code in self._sets[node.text] and (("rest", tail) if tail else True)
            case "start" | "end":
                return (at_start if node.kind == "start" else code == _END) and either(tail)
            case "group":
                return either(*(_fresh(branch) + tail for branch in node.branches))
            case "repeat":
                count = min(done + 1, node.least) if node.most is None else done + 1
                again = (*_fresh(node.branches[0]), (node, count), *tail)
                return either(*[tail] * (done >= node.least), *[again] * (done != node.most))
        looks = (self._match(_fresh(b), code, at_start, frozenset()) for b in node.branches)
        found = _join("any", looks)
        return _join("all", (found if node.kind == "ahead" else _not(found), either(tail)))

    def pattern(self) -> str | None:
        alike: dict[tuple[bool, ...], list[int]] = {}
        for code in range(129):
            alike.setdefault(tuple(code in s for s in self._sets.values()), []).append(code)
        states: list[_State] = [("rest", _fresh(self._first))]
        numbers: dict[_State, int] = {}  # Without the first, as `^` matches only there.
        moves: list[list[int]] = []
        accepts: list[bool] = []
        for index, state in enumerate(states):
            if index > _MAX_STATES:
                return None
            targets = [self._after(state, codes[0], index == 0) for codes in alike.values()]
            for target in targets:
                if numbers.setdefault(target, len(states)) == len(states):
                    states.append(target)
            moves.append([numbers[target] for target in targets])
            accepts.append(self._after(state, _END, index == 0) is True)
        return _to_pattern(moves, accepts, list(alike.values()))


def _merged(moves: list[list[int]], accepts: list[bool]) -> list[int]:
    """For each state, the first one that accepts the same texts."""
    same = [accepts.index(accept) for accept in accepts]
    while True:
        first: dict[tuple[int, ...], int] = {}
        keys = [(same[state], *(same[to] for to in row)) for state, row in enumerate(moves)]
        finer = [first.setdefault(key, state) for state, key in enumerate(keys)]
        if finer == same:
            return same
        same = finer


def _set(codes: list[int]) -> str:
    negated = _NOT_ASCII in codes
    listed = sorted(set(range(128)) - set(codes) if negated else codes)
    runs = (
        [c for _, c in g] for _, g in itertools.groupby(enumerate(listed), lambda p: p[1] - p[0])
    )
    body = "".join("-".join(rf"\x{c:02x}" for c in sorted({run[0], run[-1]})) for run in runs)
    return f"[{'^' * negated}{body}]" if listed else ANY


def _to_pattern(
    moves: list[list[int]], accepts: list[bool], classes: list[list[int]]
) -> str | None:
    """Takes the states out one by one, and labels the edges around each with patterns."""
    same, source, sink = _merged(moves, accepts), -1, -2
    left = sorted(set(same))
    edges = {(source, 0): ""} | {(state, sink): "" for state in left if accepts[state]}
    for state in left:
        for to in sorted({same[target] for target in moves[state]}):
            ways = (codes for codes, t in zip(classes, moves[state], strict=True) if same[t] == to)
            edges[state, to] = _set(list(itertools.chain(*ways)))
    while left:
        into: dict[int, list[int]] = {state: [] for state in (*left, sink)}
        out_of: dict[int, list[int]] = {state: [] for state in (*left, source)}
        for a, b in edges:
            if a != b:
                into[b].append(a)
                out_of[a].append(b)
        state = min(left, key=lambda s: len(into[s]) * len(out_of[s]))
        left.remove(state)
        loop = f"(?:{edges.pop((state, state))})*" if (state, state) in edges else ""
        heads = {a: edges.pop((a, state)) for a in into[state]}
        tails = {b: edges.pop((state, b)) for b in out_of[state]}
        for (a, head), (b, tail) in itertools.product(heads.items(), tails.items()):
            path = head + loop + tail
            edges[a, b] = f"(?:{edges[a, b]}|{path})" if (a, b) in edges else path
            if len(edges[a, b]) > _MAX_LENGTH:
                return None
    return f"^{edges[source, sink]}$" if (source, sink) in edges else None
