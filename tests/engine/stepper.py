"""The scheduler and a backend, a step at a time and with no thread."""

from arriero.backends.contract import Capacity, Chunk, Sampling
from arriero.backends.paged.backend import PagedBackend
from arriero.backends.paged.layout import Shapes
from arriero.backends.scripted import ScriptedBackend
from arriero.engine.prompt import Prompt
from arriero.engine.scheduler import Scheduler
from arriero.engine.sequence import SequenceGroup, SequenceState
from tests.support.paged import ScriptedRunner
from tests.support.scripted import continuation


def script(tokens):
    """Depends on all tokens, so a wrong KV cache shows."""
    return hash(tuple(tokens)) % 64


class Job:
    def __init__(self, prompt, count, n, priority, lockstep, salt):
        self.prompt, self.count = prompt, count
        self.group = SequenceGroup(priority, lockstep)
        shared = Prompt(prompt, salt, n)
        self.sequences = [SequenceState(shared, len(prompt) + count, self.group) for _ in range(n)]

    @property
    def generated(self):
        return sum(len(s.tokens) - len(self.prompt) for s in self.sequences)

    @property
    def done(self):
        return self.generated == self.count * len(self.sequences)

    def check(self):
        expected = continuation(script, self.prompt, self.count)
        assert [s.tokens[len(self.prompt) :] for s in self.sequences] == [expected] * len(
            self.sequences
        )


class Stepper:
    def __init__(self, paged=False, **sizes):
        usual = {"slots": 4, "sequence_tokens": 4096, "total_tokens": 4096, "step_tokens": 32}
        capacity = Capacity(**usual | {"step_outputs": 8} | sizes)
        self.backend = ScriptedBackend(script, 64, capacity)
        if paged:
            runner = ScriptedRunner(script, shapes := Shapes(capacity))
            self.backend = PagedBackend(runner, shapes, self.backend.description, 64, False)
        self.scheduler = Scheduler(self.backend)
        self.computed = 0

    def add(self, prompt, count=1, n=1, priority=0, lockstep=False, salt=""):
        job = Job(prompt, count, n, priority, lockstep, salt)
        for sequence in job.sequences:
            self.scheduler.add(sequence)
        return job

    def pause(self, job, paused=True):
        for sequence in job.sequences:
            self.scheduler.set_paused(sequence, paused)

    def step(self, times=1):
        for _ in range(times):
            plan = self.scheduler.schedule()
            # With no guess at the next step, the backend holds just what it was told to.
            chunks = [
                Chunk(w.slot, w.sequence.tokens, w.start, w.end, w.end, Sampling(), w.draw)
                for w in plan
            ]
            for work, result in zip(plan, self.backend.step(chunks) if plan else (), strict=True):
                sequence = work.sequence
                self.scheduler.kv_cache.lengths[work.slot] = work.end
                self.computed += work.end - work.start
                if work.draw:
                    sequence.tokens.append(result.drawn[0].token)
                    sequence.paused = sequence.lockstep
                if len(sequence.tokens) == sequence.max_length:
                    self.scheduler.remove(sequence)

    def steps_until(self, condition, most=5000):
        for steps in range(most):
            if condition():
                return steps
            self.step()
        raise AssertionError(f"Not within {most} steps.")

    def finish(self, *jobs):
        self.steps_until(lambda: all(job.done for job in jobs))
        for job in jobs:
            job.check()
