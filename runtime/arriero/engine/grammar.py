"""Structured outputs with llguidance: JSON Schema, regular expressions and Lark grammars."""

import contextlib
import json
import math
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import llguidance
import pydantic_core

from arriero.engine.json_schema import (
    MAX_GRAMMAR_BYTES,
    MAX_SCHEMA_DEPTH,
    check_shape,
    enforceable,
    levels,
)
from arriero.engine.schemas.probe import MAX_OPERATORS, operator_count
from arriero.errors import GenerationError, RequestError
from arriero.model.tokenizer.base import Tokenizer

MAX_REFERENCES = 500
MAX_PROPERTIES = 1000  # Compile time grows faster than linearly with them.
MAX_PATTERN_PROPERTIES = 200  # Each is checked against the others: 1,000 take minutes.

# llguidance recurses through each $ref and each level under it, and an overflow ends the process.
_STACK_BYTES = 512 * 1024 * 1024  # Address space: only the pages that are used take memory.
_STACK_LOCK = threading.Lock()

# Free whitespace lets a model pad its answer until the token limit.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = llguidance.LLParserLimits(
    # An Earley row has four items for each optional property, and its cost is quadratic.
    max_items_in_row=5 * MAX_PROPERTIES,
    # The default limit rejects a grammar only after seconds and hundreds of megabytes.
    max_grammar_size=150_000,
    verbose_errors=False,  # Verbose errors quote the generated text.
)
_OVER_A_LIMIT = re.compile(r"Current row has|too many|too big|too large|symbols\.len|fuel", re.I)
_POSITIONS = re.compile(r"^((at )?\d+\(\d+\): )+")  # In our source, which the client never sees.

# At each step llguidance expands all the text that the grammar forces next, to tokenize it.
# It bounds the count of lexemes in that text, but not their length.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_MAX_FORCED_LEXEME = 4096  # Characters.
_MAX_REPEATED_LEXEME = 128


class GrammarError(RequestError, GenerationError):
    """A fault of the request's grammar that shows only in the middle of its output."""


def _property_count(node: dict[str, Any]) -> int:
    """Counts the properties, including names that appear only in `required`."""
    groups = (node.get(key) for key in ("properties", "patternProperties", "required"))
    names = (name for group in groups if isinstance(group, dict | list) for name in group)
    return len({name for name in names if isinstance(name, str)})


def _pattern_count(node: dict[str, Any]) -> int:
    patterns = node.get("patternProperties")
    return len(patterns) if isinstance(patterns, dict) else 0


def _longest_lexeme(node: dict[str, Any]) -> float:
    """Estimates the length of the longest name or value that this schema node forces."""
    literals = levels([list(node), node.get("const"), node.get("enum"), node.get("required")])
    groups = (group for level in literals for group in level)
    items = (item for g in groups for item in ((*g, *g.values()) if isinstance(g, dict) else g))
    lengths: list[float] = [len(item) for item in items if isinstance(item, str)]
    if isinstance(pattern := node.get("pattern"), str):
        if isinstance(node.get("minLength"), int | float):
            lengths.append(node["minLength"])
        single = sum(map(float, re.findall(r"\{\s*(\d+)", pattern)))
        nested = re.findall(r"[)}?*+\s]\{\s*0*([1-9]\d*)", pattern)
        lengths.append((len(pattern) + single) * math.prod(map(float, nested)))
    return max(lengths, default=0)


def _may_force_too_much(nodes: list[dict[str, Any]]) -> bool:
    repeats = any("$ref" in node or "minItems" in node for node in nodes)
    limit = _MAX_REPEATED_LEXEME if repeats else _MAX_FORCED_LEXEME
    counts = (node["minItems"] for node in nodes if isinstance(node.get("minItems"), int | float))
    return any(count > limit for count in (*counts, *map(_longest_lexeme, nodes)))


def json_rule(schema: Any, param: str) -> str:
    """A Lark expression that matches the JSON values of a schema."""
    return f"%json {json.dumps(check_shape(schema, param) | {'x-guidance': _JSON_STYLE})}"


def nested(source: str) -> str:
    """A Lark expression for a whole grammar, which may fix any amount of text."""
    return f"%lark {{\n{source}\n{_NO_FORCING}\n}}"


@dataclass(frozen=True)
class Grammar:
    """A grammar in llguidance's dialect of Lark."""

    start: str
    """For an answer, an expression that needs no `rules`, so that a larger grammar can hold it."""
    param: str
    """The request's field that it came from."""
    rules: tuple[str, ...] = ()
    schemas: tuple[Any, ...] = field(default=(), compare=False)
    """Every JSON Schema in the grammar. The size limits apply to their total."""
    markers: frozenset[int] = frozenset()
    """Special tokens that it matches by their text, like ordinary ones. End tokens stay special."""

    def __post_init__(self) -> None:
        if len(self.source.encode()) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"{self.param} is over {MAX_GRAMMAR_BYTES} bytes.", self.param)
        nodes = self.nodes
        for what, count, limit in (
            ("uses of $ref", sum("$ref" in node for node in nodes), MAX_REFERENCES),
            ("properties", sum(map(_property_count, nodes)), MAX_PROPERTIES),
            ("patternProperties", sum(map(_pattern_count, nodes)), MAX_PATTERN_PROPERTIES),
        ):
            if count > limit:
                raise RequestError(
                    f"{self.param} has {count} {what}; keep them within {limit}.", self.param
                )

    def memory_bytes(self, matchers: int) -> int:
        """Estimates the memory of that many matchers, from measurements. Copies share most."""
        size = 6000 * sum(map(_property_count, self.nodes)) + 40 * len(self.source)
        return 100_000 + size + (matchers - 1) * size // 32

    @cached_property
    def nodes(self) -> list[dict[str, Any]]:
        """Every object in its schemas."""
        found = levels(list(self.schemas))
        return [node for level in found for node in level if isinstance(node, dict)]

    @property
    def source(self) -> str:
        return "\n".join((f"start: {self.start}", *self.rules))

    @classmethod
    def from_schema(cls, schema: Any, param: str, strict: bool = False) -> Self:
        if isinstance(schema, str):
            try:
                # Unlike json.loads, this rejects half a surrogate pair, which nothing can encode.
                schema = pydantic_core.from_json(schema)
            except ValueError as error:
                if "recursion limit" in str(error):  # The parser's own, which is above ours.
                    message = f"The schema of {param} nests over {MAX_SCHEMA_DEPTH} deep."
                    raise RequestError(message, param) from error
                raise RequestError(f"The schema in {param} is not valid JSON.", param) from error
        schema = enforceable(schema, strict=strict, param=param, subject=param)
        return cls(json_rule(schema, param), param, schemas=(schema,))

    @classmethod
    def from_regex(cls, pattern: str, param: str) -> Self:
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # It would escape the closing slash.
            raise RequestError(f"{param} ends with a lone backslash; double it.", param)
        if (count := operator_count(pattern)) > MAX_OPERATORS:
            raise RequestError(
                f"{param} has {count} groups and repeats; keep them within {MAX_OPERATORS}.", param
            )
        start = f"/{llguidance.regex_to_lark(pattern, '')}/" if pattern else '""'
        if _longest_lexeme({"pattern": pattern}) > _MAX_FORCED_LEXEME:
            start = nested(f"start: {start}")
        return cls(start, param)


class Matcher:
    """Implements `Constraint` with an llguidance matcher."""

    def __init__(self, matcher: llguidance.LLMatcher, param: str) -> None:
        self._matcher = matcher
        self._param = param

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._param)

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = _reason(self._matcher)
            raise GrammarError(f"{self._param} cannot be followed: {reason}", self._param)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._tries: dict[frozenset[int], llguidance.LLTokenizer] = {}

    def compile(self, grammar: Grammar) -> Matcher:
        """Call this off the event loop: it is slow, especially the first time."""
        if not self._tokenizer.end_ids:
            raise RequestError("This model has no end token, so it cannot follow a grammar.")
        ends = self._tokenizer.end_ids
        markers = grammar.markers - ends
        with self._lock:
            if markers not in self._tries:
                view = llguidance.TokenizerWrapper(_TokenizerView(self._tokenizer, markers))
                self._tries[markers] = llguidance.LLTokenizer(view, eos_token=sorted(ends))
            trie = self._tries[markers]
        return _on_large_stack(lambda: self._compile(trie, grammar))

    @staticmethod
    def _compile(trie: llguidance.LLTokenizer, grammar: Grammar) -> Matcher:
        source = grammar.source
        if _may_force_too_much(grammar.nodes):
            source += f"\n{_NO_FORCING}"
        matcher = llguidance.LLMatcher(trie, source, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some errors appear only with the first mask.
        if matcher.is_error():
            raise RequestError(f"{grammar.param} cannot be used: {_reason(matcher)}", grammar.param)
        return Matcher(matcher, grammar.param)


def _on_large_stack(work: Callable[[], Matcher]) -> Matcher:
    """Runs `work` on a new thread, so that the stack's memory is freed when it ends."""
    with ThreadPoolExecutor(1, "grammar-stack") as thread:
        with _STACK_LOCK:  # The size is a setting of the whole process.
            previous = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(previous)
        return result.result()


def _reason(matcher: llguidance.LLMatcher) -> str:
    lines = [line.strip() for line in matcher.get_error().splitlines()]
    # A syntax error puts its cause on a later line, after quoting the source.
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    cause = (causes or lines or ["no reason given"])[0][:300]
    cause = _POSITIONS.sub("", cause)
    if cause == "NoExtensionBias":
        return "no text can satisfy it; look for a $ref or a rule that leads only to itself."
    if _OVER_A_LIMIT.search(cause):
        return (
            f"it is too complex ({cause.partition(';')[0]}); "
            "use fewer alternatives, lower counts, and no recursion that cannot end."
        )
    return cause


class _TokenizerView:
    """Our tokenizer, in the shape that llguidance's wrapper reads."""

    def __init__(self, tokenizer: Tokenizer, markers: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_ids)
        self.bos_token_id = tokenizer.bos_id
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.size)]
        self.special_token_ids = sorted(tokenizer.special_ids - markers)
        self._markers = {self.tokens[t].decode(errors="replace"): t for t in markers}
        longest_first = sorted(filter(None, self._markers), key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._byte_tokens = {p[0]: token for token, p in enumerate(self.tokens) if len(p) == 1}

    def __call__(self, text: str) -> list[int]:
        """Tokens that spell exactly `text`, which the grammar is about to force."""
        tokens: list[int] = []
        for part in filter(None, self._marker.split(text)):
            tokens += [self._markers[part]] if part in self._markers else self._ordinary(part)
        return tokens

    def _ordinary(self, text: str) -> list[int]:
        encode, data = self._tokenizer.vocabulary.encode, text.encode()
        # SentencePiece puts a space before a text, but not after a line break.
        for tokens in (encode(text), encode(f"\n{text}")[len(encode("\n")) :]):
            with contextlib.suppress(IndexError):
                decoded = b"".join(self.tokens[token] for token in tokens)
                if decoded == data and self._tokenizer.special_ids.isdisjoint(tokens):
                    return tokens
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]
