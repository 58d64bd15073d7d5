"""Asks a grammar whether it allows a text, with no model."""

import json

from arriero.engine.grammar import Grammar, GrammarCompiler

END, MARKER, RESERVED = 256, 257, 258
_SPECIAL = {END: b"</s>", MARKER: b"[CALL]", RESERVED: b"<reserved>"}


class _Bytes:
    """A token for each byte, and three special ones."""

    size, bos_id = 259, None
    end_ids, special_ids = frozenset({END}), frozenset(_SPECIAL)

    @property
    def vocabulary(self):
        return self

    def encode(self, text):
        return list(text.encode())

    def piece(self, token):
        return _SPECIAL.get(token) or bytes([token])


COMPILER = GrammarCompiler(_Bytes())


def next_tokens(matcher):
    mask = int.from_bytes(matcher.allowed(), "little")
    return {token for token in range(_Bytes.size) if mask >> token & 1}


def allows(grammar, text):
    """`text` may be tokens."""
    matcher = COMPILER.compile(grammar)
    for token in [*(text.encode() if isinstance(text, str) else text), END]:
        if not int.from_bytes(matcher.allowed(), "little") >> token & 1:
            return False
        matcher.accept(token)
    return True


def allowed_values(schema, values, strict=False):
    grammar = Grammar.from_schema(schema, "response_format", strict)
    return [value for value in values if allows(grammar, json.dumps(value, ensure_ascii=False))]
