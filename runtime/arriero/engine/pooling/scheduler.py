"""Packs the inputs of all requests into steps."""

from arriero.backends.pooling.contract import PoolingCapacity
from arriero.engine.pooling.job import Job

Step = list[tuple[Job, int]]
"""Each input's job, and its index there."""


class PoolingScheduler:
    """Steps go in turns to the oldest request and to the one with the least work left.

    So a query overtakes a bulk upload, and the upload's longest input still gets an empty step.
    Equal requests finish one by one. With equal shares they would finish together, and the model
    would idle while their clients all made their next requests.
    """

    def __init__(self, capacity: PoolingCapacity, packed_tokens: int | None = None) -> None:
        """Only a single input takes a step past `packed_tokens`."""
        self._capacity = capacity
        self._packed_tokens = min(capacity.step_tokens, packed_tokens or capacity.step_tokens)
        self._jobs: dict[Job, None] = {}  # Oldest first.
        self._oldest_leads = False

    def add(self, job: Job) -> None:
        self._jobs[job] = None

    def remove(self, job: Job) -> None:
        self._jobs.pop(job, None)

    def schedule(self) -> Step:
        """The other requests fill the room that the leading one leaves."""
        self._oldest_leads = not self._oldest_leads
        step: Step = []
        room, slots = self._capacity.step_tokens, self._capacity.step_inputs
        for job in sorted(self._jobs, key=self._rank):
            while len(step) < slots and (index := job.take(room)) is not None:
                step.append((job, index))
                room = min(room, self._packed_tokens) - len(job.inputs[index].tokens)
            if not job.waiting_tokens:
                del self._jobs[job]
        return step

    def _rank(self, job: Job) -> tuple[int, int]:
        return job.priority, 0 if self._oldest_leads else job.waiting_tokens
