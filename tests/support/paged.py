"""A device whose KV cache is the tokens themselves, read back only through the step's arrays."""

import numpy as np

from arriero.backends.paged.layout import step_packing
from arriero.backends.paged.sampling_metadata import INTEGERS, sampling_packing


class ScriptedRunner:
    def __init__(self, script, shapes):
        self.events = []
        self._script, self._shapes = script, shapes
        capacity = shapes.capacity
        pages = capacity.total_tokens // capacity.page_tokens + 1
        self._cache = np.zeros((pages, capacity.page_tokens), np.int64)
        self._drawn = np.zeros(0, np.int32)

    def launch(self, bucket, buffer, metadata):
        self.events.append("launch")
        step = step_packing(self._shapes, bucket).parts(buffer)
        tokens = [self._drawn[-1 - token] if token < 0 else token for token in step["tokens"]]
        self._cache[step["pages"], step["positions"] % self._cache.shape[1]] = tokens
        if metadata is None:
            return np.zeros((0, 2), np.int32)
        options = sampling_packing(self._shapes, metadata.bucket).parts(metadata.options)[
            "integers"
        ]
        result = np.zeros((metadata.bucket, 2), np.int32)
        for row, (at, values) in enumerate(zip(step["outputs"], options, strict=False)):
            history = self._cache[step["page_table"][step["sequences"][at]]].ravel()
            given = values[INTEGERS.index("given")]
            known = history[: step["positions"][at] + 1].tolist()
            result[row, 0] = given if given >= 0 else self._script(known)
        self._drawn = result[:, 0]
        return result

    def fetch(self, launched):
        self.events.append("fetch")
        return launched

    def close(self):
        pass
