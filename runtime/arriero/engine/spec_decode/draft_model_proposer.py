"""Decides for which sequences the draft model runs, and for how many tokens.

It runs while the measured gain exceeds the measured cost. Otherwise it only probes now and then, as
neither is measured while it rests.
"""

import math
import sys
from dataclasses import dataclass, field

from arriero.engine.generation import Generation
from arriero.engine.spec_decode.draft_acceptance import DraftAcceptance
from arriero.engine.spec_decode.draft_budget import MIN_SPEEDUP, DraftBudget
from arriero.engine.spec_decode.draft_gain import DraftGain
from arriero.engine.spec_decode.draft_runner import DraftModel, DraftRunner
from arriero.engine.spec_decode.proposal import Proposal

_CONFIDENT_NGRAM = 0.5  # Below this acceptance rate, a match never replaces the draft model.
_PROBE_SHARE = 0.03  # Of the time in which the draft model rests.
_PROBE_STEPS = 8
_INITIAL_OUTPUT_TOKENS = 128.0
_OUTPUT_DECAY = 0.8


@dataclass(slots=True)
class _History:
    """How the draft model has done on one sequence."""

    acceptance: DraftAcceptance
    start: int = 0
    """The position of the first pending token."""
    pending: list[tuple[int, float]] = field(default_factory=list)
    """Tokens to compare with the target's, each with the probability that it was drawn with."""
    probe_steps: int = 0
    failed: bool = False


class DraftModelProposer:
    def __init__(self, model: DraftModel, target_vocab_size: int, max_drafts: int) -> None:
        self._runner = DraftRunner(model, max_drafts)
        self._target_vocab_size = target_vocab_size
        self._greedy_acceptance, self._sampled_acceptance = DraftAcceptance(), DraftAcceptance()
        self._histories: dict[Generation, _History] = {}
        self._probe_seconds = 0.0  # Saved up for the next probe.
        self._usual_output_tokens = _INITIAL_OUTPUT_TOKENS

    def propose_all(self, proposals: list[Proposal], limit: int) -> None:
        """Fills the proposals whatever that costs, until they have `limit` drafts in all."""
        drafting = self._candidates(proposals)
        for proposal in drafting:
            self._runner.prefill(proposal.sequence, sys.maxsize)
        drafting = self._ready(drafting)
        for proposal in drafting:
            proposal.ngram.probs = []  # So that a poor match does not cut the proposal short.
        while drafting and sum(len(p.best.tokens) for p in proposals) < limit:
            drafting = self._run_round(drafting)

    def propose_by_gain(
        self, proposals: list[Proposal], limit: int, budget: DraftBudget
    ) -> list[int] | None:
        """Returns how many drafts to verify for each, or None if the draft model drew none."""
        baseline = budget.baseline_seconds(len(proposals))
        # A prompt that was cached is one token in a step of decodes, and its answer must not wait.
        if not baseline or not all(proposal.sequence.output_length for proposal in proposals):
            return None
        if not (candidates := self._candidates(proposals)):
            return None
        times = self._runner.step_times
        times.tick()
        costs = budget.step_costs(len(proposals), limit)
        gain = DraftGain(proposals, costs, lambda sequences: times.seconds(sequences) / baseline)
        without, speedup = gain.speedup(), gain.speedup(candidates)
        drafting: list[Proposal] = []
        if speedup > without * MIN_SPEEDUP and (chosen := gain.worth_a_round(candidates, speedup)):
            self._catch_up(chosen, baseline * (1 / without - 1 / speedup) / len(chosen))
            drafting = self._ready(chosen)
            if len(drafting) < len(chosen):  # A round may not pay for so few.
                speedup = gain.speedup(drafting)
                drafting = gain.worth_a_round(drafting, speedup)
        if not drafting:
            probed = self._probe(candidates, baseline, baseline * (costs[1] - 1))
            return self._run_probe(probed, proposals) if probed else None
        while drafting:
            drafting = gain.worth_a_round(self._run_round(drafting), speedup)
        return gain.counts(speedup)

    def follow_target(self) -> None:
        """Call this after each of the target's steps, and after sequences have been removed."""
        for sequence, history in list(self._histories.items()):
            # A token that was not sent as a draft counts too, if the target got as far.
            drawn = sequence.tokens[history.start :] if history.pending else ()
            for (drafted, confidence), token in zip(history.pending, drawn, strict=False):
                history.acceptance.record(confidence, drafted == token)
                if drafted != token:
                    break
            history.pending.clear()
            if sequence.slot is None:
                del self._histories[sequence]
                if len(sequence.tokens) < sequence.max_length:  # A limit is known beforehand.
                    error = sequence.output_length - self._usual_output_tokens
                    self._usual_output_tokens += (1 - _OUTPUT_DECAY) * error
        self._runner.follow_target()

    def _candidates(self, proposals: list[Proposal]) -> list[Proposal]:
        """Leaves out those with an n-gram match that is as good, as that is free."""
        candidates = []
        for proposal in proposals:
            sequence = proposal.sequence
            proposal.max_rounds = min(proposal.max_rounds, self._runner.max_drafts(sequence))
            if not proposal.max_rounds:
                continue
            if sequence not in self._histories:
                sampled = sequence.request.sampling.temperature
                prior = self._sampled_acceptance if sampled else self._greedy_acceptance
                self._histories[sequence] = _History(DraftAcceptance(prior))
            history = self._histories[sequence]
            history.start, proposal.rate = len(sequence.tokens), history.acceptance.rate()
            matched = max(proposal.ngram.probs, default=0.0)
            if matched < max(proposal.rate, _CONFIDENT_NGRAM) and not history.failed:
                candidates.append(proposal)
        return candidates

    def _ready(self, proposals: list[Proposal]) -> list[Proposal]:
        return [proposal for proposal in proposals if self._runner.is_ready(proposal.sequence)]

    def _catch_up(self, proposals: list[Proposal], seconds_saved_per_token: float) -> None:
        """Prefills where the rest of the output should repay it, a little in each step."""
        tokens = self._runner.prefill_budget.step_tokens(decodes=1)
        for sequence in (proposal.sequence for proposal in proposals):
            if tokens <= 0 or self._runner.is_ready(sequence):
                continue
            # An output that has outlasted the usual length is taken to be half done.
            done = sequence.output_length
            expected = max(self._usual_output_tokens - done, done)
            left = min(expected, sequence.max_length - len(sequence.tokens))
            left = min(left, self._runner.max_drafts(sequence))
            if self._prefill_seconds(sequence) < left * seconds_saved_per_token:
                tokens -= self._runner.prefill(sequence, tokens)

    def _prefill_seconds(self, sequence: Generation) -> float:
        runner = self._runner
        return runner.uncomputed_tokens(sequence) * runner.prefill_budget.seconds_per_token

    def _probe(
        self, candidates: list[Proposal], baseline: float, verify_seconds: float
    ) -> Proposal | None:
        """The sequence to draft for only to measure, if there is one."""
        runner = self._runner
        probed = next((p for p in candidates if self._histories[p.sequence].probe_steps), None)
        if probed is None:
            self._probe_seconds += _PROBE_SHARE * baseline
            probed = min(candidates, key=lambda proposal: len(proposal.sequence.tokens))
            seconds = _PROBE_STEPS * (runner.step_times.seconds(1) + verify_seconds)
            if self._probe_seconds < seconds + self._prefill_seconds(probed.sequence):
                return None
            self._probe_seconds = 0.0
            self._histories[probed.sequence].probe_steps = _PROBE_STEPS
        computed = runner.prefill(probed.sequence, runner.prefill_budget.step_tokens(decodes=1))
        ready = runner.is_ready(probed.sequence)
        if ready or not computed:  # With no room for the sequence, the probe runs out too.
            self._histories[probed.sequence].probe_steps -= 1
        return probed if ready else None

    def _run_probe(self, probed: Proposal, proposals: list[Proposal]) -> list[int]:
        """Sends one draft, so that the cost of verifying it is measured again too."""
        self._run_round([probed])
        return [int(proposal is probed) for proposal in proposals]

    def _run_round(self, proposals: list[Proposal]) -> list[Proposal]:
        """Draws one more token for each. Returns those that can take another."""
        drawn = self._runner.draw([proposal.sequence for proposal in proposals])
        going_on = []
        for proposal in (p for p in proposals if p.sequence in drawn):
            choice, drafts = drawn[proposal.sequence], proposal.model
            history = self._histories[proposal.sequence]
            if choice is None:
                history.failed = True
                continue
            confidence = math.exp(min(0.0, choice.logprob or 0.0))
            history.pending.append((choice.token, confidence))
            if choice.token < self._target_vocab_size:
                before = drafts.probs[-1] if drafts.probs else 1.0
                drafts.tokens.append(choice.token)
                drafts.probs.append(before * history.acceptance.rate(confidence))
                going_on += [proposal] if proposal.rounds_left else []
        return going_on
