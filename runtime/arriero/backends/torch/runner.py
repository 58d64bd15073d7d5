"""Runs steps on rank 0, which sends each to the workers, runs its own part and samples for all."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from arriero.backends.paged.backend import PagedBackend
from arriero.backends.paged.packing import Int32Buffer
from arriero.backends.paged.sampling_metadata import SamplingMetadata, sampling_packing
from arriero.backends.paged.trial_steps import largest_step, warm_up_step
from arriero.backends.torch.distributed.ranks import Workers, share_drawn
from arriero.backends.torch.model.rank_caches import CacheBytes
from arriero.backends.torch.model.rank_model import RankModel
from arriero.backends.torch.sampling import FIXED_STAGES, Sampler, to_int32_buffer

Launched = Callable[[], NDArray[Any]]


class TorchRunner:
    def __init__(self, rank_model: RankModel, workers: Workers | None = None) -> None:
        self.device = rank_model.device
        self.cache_bytes = rank_model.caches.nbytes
        self._rank_model = rank_model
        self._workers = workers
        self._sample = Sampler(
            rank_model.shapes, rank_model.device.send, rank_model.device.fixed_sampler
        )
        self._empty_result = rank_model.device.send(np.zeros((1, 2), np.float32))

    def compile_sampler(self, report: Callable[[int, int, int], None]) -> None:
        """Compiles the sampler for each row count, and calls `report(done, total, rows)`."""
        rank_model, shapes = self._rank_model, self._rank_model.shapes
        buckets = {rank_model.rows(bucket): bucket for bucket in reversed(shapes.token_buckets)}
        empty = SamplingMetadata(
            0, shapes.least_bucket, sampling_packing(shapes, shapes.least_bucket).new()[0]
        )
        for number, (rows, bucket) in enumerate(buckets.items(), 1):
            for stages in FIXED_STAGES:
                self.launch(bucket, warm_up_step(shapes, bucket), empty, stages)()
            report(number, len(buckets), rows)

    def run_largest_step(self) -> None:
        """Raises now, and not under load, if the device has too little memory for a step."""
        self.launch(*largest_step(self._rank_model.shapes, self._rank_model.vocab_size))()

    @torch.no_grad()
    def launch(
        self,
        bucket: int,
        step: Int32Buffer,
        metadata: SamplingMetadata | None,
        stages: frozenset[str] = frozenset(),
    ) -> Launched:
        rank_model, device, rows = (
            self._rank_model,
            self._rank_model.device,
            metadata.rows if metadata else 0,
        )
        if self._workers:
            self._workers.send_step(bucket, rows, step)
        logits = rank_model(bucket, step, rows)
        if not device.fixed_sampler:  # With a fixed sampler, a slice would be one more compilation.
            logits = logits[:rows]
        if metadata is None:
            # Gives `fetch` something to wait for, or a long prefill would queue up all its steps.
            return device.receive(self._empty_result)
        result = self._sample(logits, metadata, rank_model.history, stages)
        rank_model.drawn.copy_(
            pad(result[:, 0].clamp(min=0), (0, len(rank_model.drawn) - len(result)))
        )
        if self._workers:
            share_drawn(rank_model.drawn)
        return device.receive(result)

    def fetch(self, launched: Launched) -> Int32Buffer:
        return to_int32_buffer(launched())

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        del self._rank_model


class TorchBackend(PagedBackend[Launched]):
    @property
    def runner(self) -> TorchRunner:
        assert isinstance(self._runner, TorchRunner)
        return self._runner

    @property
    def cache_bytes(self) -> CacheBytes:
        """What rank 0 has allocated for keys and values, and for recurrent states."""
        return self.runner.cache_bytes
