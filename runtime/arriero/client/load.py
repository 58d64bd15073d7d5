"""Runs a workload against a server, and reports the throughput and latency that clients saw."""

import itertools
import math
import random
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx2

from arriero.client.connection import Connection, Json, choices_of, not_openai, text_of
from arriero.client.workloads import Workload
from arriero.errors import RequestError

PERCENTILES = (50, 90, 99)
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")  # Reasoning may come separately.


class Usage(NamedTuple):
    prompt: int
    cached: int
    output: int


@dataclass
class Answer:
    sent: float
    arrivals: list[float] = field(default_factory=list)
    """When each chunk of text arrived. A chunk may hold several tokens."""
    text: str = ""
    usage: Usage | None = None
    error: str | None = None

    @property
    def tokens(self) -> int:
        return self.usage.output if self.usage else len(self.arrivals)

    def gaps(self) -> list[float]:
        return [now - then for then, now in itertools.pairwise(self.arrivals)]


@dataclass(frozen=True)
class Run:
    answers: list[Answer]
    seconds: float

    def report(self) -> Json:
        succeeded = [answer for answer in self.answers if not answer.error]
        errors = [answer.error for answer in self.answers if answer.error]
        with_text = [answer for answer in succeeded if answer.arrivals]
        usages = [answer.usage for answer in succeeded if answer.usage]
        tokens = sum(answer.tokens for answer in succeeded)
        counted = len(usages) == len(succeeded)
        return {
            "requests": len(self.answers),
            "failed": len(errors),
            "first_error": errors[0] if errors else None,
            "seconds": self.seconds,
            "prompt_tokens": sum(usage.prompt for usage in usages) if counted else None,
            "cached_tokens": sum(usage.cached for usage in usages) if counted else None,
            "output_tokens": tokens,
            "output_tokens_per_second": tokens / self.seconds,
            "time_to_first_token_ms": _percentiles([a.arrivals[0] - a.sent for a in with_text]),
            "time_between_tokens_ms": _percentiles([gap for a in with_text for gap in a.gaps()]),
        }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    """Nearest-rank percentiles, in milliseconds, so each is a measured time."""
    ordered = sorted(seconds)
    ranks = {f"p{p}": math.ceil(len(ordered) * p / 100) for p in PERCENTILES}
    ranks["max"] = len(ordered)
    return {name: 1000 * ordered[rank - 1] for name, rank in ranks.items()} if ordered else None


def run_workload(
    server: Connection,
    workload: Workload,
    seed: str,
    rounds: int = 1,
    ignore_eos: bool = True,
    extra: Json | None = None,
) -> Run:
    """Each client holds `rounds` conversations, and asks again as soon as it is answered."""
    answers: list[Answer] = []
    crashes: list[Exception] = []

    def run_conversation(rng: random.Random) -> None:
        messages = workload.system_messages(seed)
        for _ in range(workload.turns):
            messages.append({"role": "user", "content": workload.user_message(rng)})
            body = workload.options(rng, ignore_eos) | (extra or {}) | {"messages": messages}
            answers.append(answer := _send(server, body))
            if answer.error:
                return
            messages.append({"role": "assistant", "content": answer.text})

    def client(number: int) -> None:
        try:
            for round_ in range(rounds):
                run_conversation(random.Random(f"{seed}/{number}/{round_}"))
        except Exception as error:
            crashes.append(error)

    # Daemons, so that Ctrl-C does not wait for them.
    threads = [
        threading.Thread(target=client, args=(n,), daemon=True) for n in range(workload.clients)
    ]
    started = time.perf_counter()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if crashes:
        raise crashes[0]
    return Run(answers, time.perf_counter() - started)


def _send(server: Connection, body: Json) -> Answer:
    answer, finished = Answer(time.perf_counter()), False
    try:
        for event in server.chat(body | {"stream_options": {"include_usage": True}}):
            answer.text += text_of(event)
            if any(text_of(event, field) for field in _TEXT_FIELDS):
                answer.arrivals.append(time.perf_counter())
            if event.get("usage"):
                answer.usage = _usage(event["usage"])
            finished = finished or any(choice.get("finish_reason") for choice in choices_of(event))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        answer.error = str(not_openai("The server"))
    except RequestError as error:
        answer.error = str(error)
    except httpx2.RequestError as error:
        answer.error = f"The connection failed ({type(error).__name__})."
    if not (finished or answer.error):
        answer.error = "The stream ended before the answer did."
    return answer


def _usage(usage: Json) -> Usage:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Usage(int(usage["prompt_tokens"]), int(cached), int(usage["completion_tokens"]))
