"""Runs a program on one step's tokens, in one call that does not hold the GIL."""

import weakref
from array import array
from collections.abc import Sequence
from ctypes import addressof

from arriero.backends.native import library
from arriero.backends.native.program import Program
from arriero.backends.paged.layout import Span
from arriero.backends.paged.pages import PageTable
from arriero.errors import OptionError, Setting


class Runner:
    def __init__(self, program: Program, kernels: int, threads: int, *keep_alive: object) -> None:
        """`keep_alive` owns the weights and the KV cache that the program points to."""
        self.program = program
        self._keep_alive = keep_alive
        self._ops = program.ops()
        self._functions = functions = library.functions()
        self._runtime = functions.arriero_create(kernels, threads)
        if not self._runtime:
            raise OptionError(
                f"{threads} threads cannot be started; lower ", Setting("n_threads"), "."
            )
        # Not at exit, when the engine's thread may still be in a step.
        weakref.finalize(self, functions.arriero_destroy, self._runtime).atexit = False

    def run(
        self,
        spans: Sequence[Span],
        tables: Sequence[PageTable],
        draws: Sequence[library.Draw] = (),
        lora_runs: Sequence[library.LoraRun] = (),
    ) -> list[int]:
        """Returns each draw's token. `program.logits` then has a row for each span's outputs.

        `tables` has the pages of each slot, which must cover its span.
        """
        tokens, layout, pages, outputs = (array("i") for _ in range(4))
        for slot, start, own, wanted in spans:
            first = len(tokens)
            layout.extend((first, len(own), start, len(pages)))
            outputs.extend([first + position - start for position in wanted])
            tokens.extend(own)
            pages.extend(tables[slot])
        if len(tokens) > self.program.step_tokens or len(outputs) > self.program.step_outputs:
            raise ValueError("The step is larger than the backend's capacity.")
        results = (library.Draw * len(draws))(*draws)
        step = library.Step(
            *map(len, (tokens, spans, outputs, draws)),
            *(each.buffer_info()[0] for each in (tokens, layout, pages, outputs)),
            addressof(results),
        )
        if lora_runs:
            runs = (library.LoraRun * len(lora_runs))(*lora_runs)
            step.lora_runs, step.lora_run_count = addressof(runs), len(runs)
        if self._functions.arriero_run(self._runtime, self._ops, len(self._ops), step):
            raise MemoryError("The kernels' scratch memory cannot be allocated.")
        return [draw.token for draw in results]
