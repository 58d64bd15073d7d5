"""Compares `arriero serve` alone and with a draft model, for one greedy client."""

import argparse
import sys
from collections import deque

from arriero.client.load import Answer
from arriero.client.workloads import Workload
from benchmarks import servers
from benchmarks.figures import spread, table
from benchmarks.turns import decode_seconds, send, warmed_up

QUESTIONS = (
    "Why is the sky blue during the day but red at sunset?",
    "Write a Python function that returns the second largest number in a list.",
    "I have a free weekend in Lisbon. What should I see?",
    "A train covers 210 km in 2.5 hours. How long does it need for 336 km? Show your steps.",
    "Write a polite email asking my landlord to repair a leaking tap.",
    "What were the main causes of the French Revolution?",
    "Tell me a short story about a lighthouse keeper who finds a locked box.",
    "Should I rent or buy a home? Give me the arguments on both sides.",
)
ALONE, DRAFTED = "Alone", "With the draft model"


def ask(url: str, question: str, max_tokens: int) -> Answer:
    [answer] = send(url, Workload(1, max_tokens, lambda _: question, sampled=False), "").answers
    return answer


def seconds(answer: Answer) -> float:
    return answer.arrivals[-1] - answer.sent


def output_rate(answers: list[Answer]) -> float:
    return sum(answer.tokens for answer in answers) / sum(map(seconds, answers))


def decode_rate(answers: list[Answer]) -> float:
    return sum(answer.tokens - 1 for answer in answers) / sum(map(decode_seconds, answers))


def report(alone: list[Answer], drafted: list[Answer]) -> str:
    rows = []
    for label, rate in (("Prefill included", output_rate), ("Decoding only", decode_rate)):
        before, after = rate(alone), rate(drafted)
        rows.append((label, f"{before:.2f}", f"{after:.2f}", f"{after / before:.2f}"))
    pairs = list(zip(alone, drafted, strict=True))
    ratios = [output_rate([after]) / output_rate([before]) for before, after in pairs]
    same = sum(before.text == after.text for before, after in pairs)
    return (
        f"{table(('Tokens/s', ALONE, DRAFTED, 'Ratio'), rows)}\n\n"
        f"The ratio for one answer, prefill included: {spread(ratios, 2)}.\n"
        f"{same} of {len(pairs)} texts were identical."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.LARGER_MODEL, help="on the Hub, or a GGUF file")
    parser.add_argument("--draft-model", default=servers.DEFAULT_MODEL, help="likewise")
    parser.add_argument("--type", default="Q8_0", help="of the model")
    parser.add_argument("--draft-type", default="Q8_0")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--turns", type=int, default=1, help="later ones find the prompts cached")
    args = parser.parse_args()

    command = servers.arriero_command(servers.gguf_of(args.model, args.type))
    draft = servers.gguf_of(args.draft_model, args.draft_type)
    answers: dict[str, list[Answer]] = {ALONE: [], DRAFTED: []}
    with warmed_up({ALONE: command, DRAFTED: [*command, "--draft-model", draft]}) as up:
        order = deque(up)
        for question in QUESTIONS * args.turns:
            for name in order:
                answers[name].append(answer := ask(up[name].url, question, args.max_tokens))
                print(f"{name}: {output_rate([answer]):.2f}", file=sys.stderr)
            order.rotate()
    print(report(answers[ALONE], answers[DRAFTED]))


if __name__ == "__main__":
    main()
