"""Adds draft tokens to the chunks of a step that has been scheduled."""

from arriero.backends.contract import Chunk
from arriero.engine.batching import ScheduledSequence
from arriero.engine.generation import Generation
from arriero.engine.spec_decode.draft_budget import MAX_DRAFTING_SEQUENCES, DraftBudget

Batch = list[tuple[ScheduledSequence[Generation], Chunk]]


def schedule_drafts(
    batch: Batch, limit: int, budget: DraftBudget | None, only_decodes: bool
) -> None:
    """Sets `Chunk.drafts`, at most `limit` in all. With no `budget`, every proposal is sent."""
    if not limit or (budget and not (only_decodes and len(batch) <= MAX_DRAFTING_SEQUENCES)):
        return
    for scheduled, chunk in batch:
        # A lock-step client gets one token for each call, unless the number of drafts is fixed.
        excluded = chunk.allowed or (budget and scheduled.sequence.lockstep)
        if scheduled.draft_limit and not excluded:
            scheduled.sequence.proposer.propose(chunk.history, scheduled.draft_limit)
            chunk.drafts = scheduled.sequence.proposer.proposal
    counts = [len(chunk.drafts) for _, chunk in batch]
    if budget and any(counts):
        counts = budget.allocate([s.sequence.proposer.acceptance_probs() for s, _ in batch], limit)
    for (_, chunk), count in zip(batch, counts, strict=True):
        chunk.drafts = chunk.drafts[: min(count, limit)]
        limit -= len(chunk.drafts)
