"""Compiles requests' grammars off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from arriero.api.request_memory import current_request_memory
from arriero.engine.grammar import Grammar, GrammarCompiler, Matcher
from arriero.model.tokenizer.base import Tokenizer

T = TypeVar("T")


class AsyncGrammarCompiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._compiler = GrammarCompiler(tokenizer)
        # Not the default executor, so that a slow grammar delays only other grammars.
        self._threads = ThreadPoolExecutor(2, "grammar")

    async def build(self, work: Callable[[], T]) -> T:
        """Runs what makes a `Grammar`, as a hard schema takes seconds before it is compiled."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def matchers(self, grammar: Grammar | None, count: int) -> list[Matcher | None]:
        """Returns a matcher for each of `count` sequences, charged to the request's memory."""
        if grammar is None:
            return [None] * count
        if memory := current_request_memory.get():
            memory.reserve(grammar.memory_bytes(count))

        def compile_all() -> list[Matcher | None]:
            first = self._compiler.compile(grammar)
            return [first, *(first.copy() for _ in range(count - 1))]

        return await self.build(compile_all)
