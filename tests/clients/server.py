"""The real server over a scripted model. It runs in .venv, and writes its prompts to a file.

The model prefers prose. It gives a structured answer only where the server forbids prose, so
such an answer shows that the client's schema or tool choice took effect.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from tests.clients.tides import API_KEY, CONTEXT, THOUGHTS
from tests.conftest import SMOLLM
from tests.support.scripted import ScriptedServer

TURN = "<|im_start|>assistant\n"
END = "<|im_end|>"
NO_THOUGHTS = "<think>\n\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def replies(prompt):
    """The model's thoughts, and what it may say after them, from most to least likely."""
    question = re.search(r"tide at (\w+) and (\w+) in (\d+) days", prompt)
    if not question:
        return "No tide here.", ["Ask me about the sea. " * 20]
    *ports, days = question.groups()
    heights = re.findall(r"<tool_response>\n(.*)\n</tool_response>", prompt)
    if not heights:
        calls = [call("tide", port=port, days=int(days), high=True) for port in ports]
        return THOUGHTS[0], ["\n".join(calls)]
    found = list(zip(ports, heights, strict=False))
    prose = f"It is {' and '.join(f'{height} m at {port}' for port, height in found)}."
    forecast = {"tides": [{"port": port, "metres": float(height)} for port, height in found]}
    # Some frameworks take a structured answer as the call of a tool that they add.
    tools = [json.loads(line) for line in prompt.split(END)[0].splitlines() if line[:1] == "{"]
    added = [call(tool["name"], **forecast) for tool in tools if tool["name"] != "tide"]
    return THOUGHTS[1], [prose, *added, json.dumps(forecast)]


def script_for(tokenizer, record):
    def script(tokens):
        prompt, _, said = tokenizer.decode(tokens).rpartition(TURN)
        if said in ("", NO_THOUGHTS):
            print(json.dumps({"text": prompt, "tokens": len(tokens)}), file=record, flush=True)
        thoughts, answers = replies(prompt)
        start = (
            NO_THOUGHTS if said.startswith(NO_THOUGHTS) else f"<think>\n{thoughts}\n</think>\n\n"
        )
        logits = np.zeros(tokenizer.size, np.float32)
        logits[tokenizer.eos_id] = 50
        for rank, answer in enumerate(reversed(answers), 2):
            reply = start + answer
            if reply.startswith(said):
                rest = tokenizer.vocabulary.encode(reply.removeprefix(said))
                logits[rest[0] if rest else tokenizer.eos_id] = 50 * rank
        return logits

    return script


def main():
    wanted = ["*.json", "merges.txt", "model.safetensors"]
    folder = snapshot_download(SMOLLM, allow_patterns=wanted, ignore_patterns=["*/*"])
    template = {"default": Path(__file__).with_name("template.jinja").read_text()}
    sizes = {"context": CONTEXT, "pool": 8 * CONTEXT, "step_tokens": 1024}
    server = ScriptedServer(folder, template=template, api_key=API_KEY, **sizes)
    with Path(sys.argv[1]).open("a") as record, server:
        server.backend.script = script_for(server.tokenizer, record)
        print(f"Serving {folder} on {server.url}", flush=True)
        sys.stdin.read()  # Ends when the tests do, however they end.


if __name__ == "__main__":
    main()
