"""Holds the arrays on the devices, and launches programs that were all compiled beforehand."""

import logging
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from arriero.backends.jax import programs
from arriero.backends.jax.model_spec import ModelSpec, Tree
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.paged.sampling_metadata import SamplingMetadata

log = logging.getLogger(__name__)


def zeros(tree: Any) -> Any:
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype, device=a.sharding), tree)


class JaxRunner:
    def __init__(self, spec: ModelSpec, weights: Tree) -> None:
        shapes = spec.shapes
        wanted = [("tokens", size) for size in shapes.token_buckets]
        wanted += [("outputs", size) for size in shapes.output_buckets]
        # A compiled program refuses other shapes, so nothing can compile later.
        self._programs = {}
        for number, (what, size) in enumerate(wanted, 1):
            lower = programs.lower_forward if what == "tokens" else programs.lower_sample
            started = time.monotonic()
            self._programs[what, size] = lower(spec, size).compile()
            seconds = time.monotonic() - started
            log.info(
                "Compiled %d of %d, for %d %s, in %.1f s", number, len(wanted), size, what, seconds
            )

        self._weights = weights
        self._head = weights.get("head", weights["embedding"])
        self._cache = zeros(spec.cache())
        self._drawn = zeros(programs.drawn_tokens(spec))
        # Zeros on the device, so that a step with no biases or masks transfers none.
        self._extras = {rows: zeros(programs.extras(spec, rows)) for rows in shapes.output_buckets}

    def launch(
        self, bucket: int, step: Int32Buffer, metadata: SamplingMetadata | None
    ) -> tuple[Array, bool]:
        forward = self._programs["tokens", bucket]
        hidden, self._cache = forward(self._weights, self._cache, step, self._drawn)
        if metadata is None:
            return hidden, False
        biases, masks = self._extras[metadata.bucket]
        self._drawn, brief, full = self._programs["outputs", metadata.bucket](
            self._head,
            hidden,
            self._cache["tokens"],
            metadata.options,
            biases if metadata.biases is None else metadata.biases,
            masks if metadata.masks is None else metadata.masks,
        )
        result = full if metadata.wants_top else brief
        result.copy_to_host_async()
        return result, True

    def fetch(self, launched: tuple[Array, bool]) -> Int32Buffer:
        result, has_rows = launched
        if has_rows:
            return np.asarray(result)
        # Without waiting, all of a long prefill's steps would queue up ahead of other requests.
        result.block_until_ready()
        return np.zeros((0, 2), np.int32)

    def close(self) -> None:
        jax.block_until_ready((self._cache, self._drawn))
        del self._weights, self._head, self._cache
