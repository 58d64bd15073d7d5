"""A device whose KV cache is the tokens themselves, read back only through the step's arrays.

Its pool for windows and its recurrent states hold tokens too, and must agree with that cache.
"""

import numpy as np

from arriero.backends.paged.layout import step_packing, windowed
from arriero.backends.paged.sampling_metadata import INTEGERS, sampling_packing


def _pages(step, row):
    if "table_starts" in step:
        return step["page_table"][step["table_starts"][row] : step["table_starts"][row + 1]]
    return step["page_table"][row]


class ScriptedRunner:
    def __init__(self, script, shapes):
        self.events = []
        self._script, self._shapes = script, shapes
        capacity = shapes.capacity
        self._cache = np.zeros((shapes.pages, capacity.page_tokens), np.int64)
        self._window_cache = np.zeros((shapes.window_pages, capacity.page_tokens), np.int64)
        self._states = [None] * (capacity.all_slots + 1)
        self._drawn = np.zeros(0, np.int32)

    def launch(self, bucket, buffer, metadata):
        self.events.append("launch")
        step = step_packing(self._shapes, bucket).parts(buffer)
        tokens = [self._drawn[-1 - token] if token < 0 else token for token in step["tokens"]]
        self._cache[step["pages"], step["positions"] % self._cache.shape[1]] = tokens
        if self._shapes.capacity.window_tokens:
            self._check_windows(step, tokens)
        if self._shapes.capacity.recurrent:
            self._check_states(step, tokens)
        if metadata is None:
            return np.zeros((0, 2), np.int32)
        options = sampling_packing(self._shapes, metadata.bucket).parts(metadata.options)[
            "integers"
        ]
        result = np.zeros((metadata.bucket, 2), np.int32)
        for row, (at, values) in enumerate(zip(step["outputs"], options, strict=False)):
            history = self._cache[_pages(step, step["sequences"][at])].ravel()
            given = values[INTEGERS.index("given")]
            known = history[: step["positions"][at] + 1].tolist()
            result[row, 0] = given if given >= 0 else self._script(known)
        self._drawn = result[:, 0]
        return result

    def _sequences(self, step):
        """Each sequence's row, its part of the step, and all its tokens."""
        for row in range(step["sequence_count"][0]):
            history = self._cache[_pages(step, row)].ravel()[: step["lengths"][row]]
            yield row, slice(*step["starts"][row : row + 2]), history.tolist()

    def _check_windows(self, step, tokens):
        own, size = windowed(step), self._shapes.page_tokens
        self._window_cache[own["pages"], own["positions"] % size] = tokens
        self._window_cache[0] = -1
        for row, span, history in self._sequences(step):
            first = max(0, step["positions"][span.start] - self._shapes.capacity.window_tokens + 1)
            held = self._window_cache[_pages(own, row)].ravel()
            assert held[first : len(history)].tolist() == history[first:]

    def _check_states(self, step, tokens):
        count = step["sequence_count"][0]
        sources, targets = step["state_sources"].tolist(), step["state_targets"].tolist()
        assert not any(sources[count:] + targets[count:])
        for row, span, history in self._sequences(step):
            others = sources[:row] + sources[row + 1 :] + targets[:row] + targets[row + 1 :]
            assert targets[row] not in [0, *others]
            state = self._states[sources[row]] if step["positions"][span.start] else []
            self._states[targets[row]] = state + list(tokens[span])
            assert self._states[targets[row]] == history

    def fetch(self, launched):
        self.events.append("fetch")
        return launched

    def close(self):
        pass
