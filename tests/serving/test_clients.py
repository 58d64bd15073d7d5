"""Other people's clients, unmodified, on the real model."""

import json
import os
import re
import subprocess

import huggingface_hub
import openai
import pytest

from tests.support.process import BIN, arriero, refusal, wait_until

COUNTING, NEXT = "1, 2, 3, 4,", " 5, 6,"
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Lima", "Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def run(*command, **env):
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("library", ["openai", "huggingface_hub"])
def test_chat_clients(real, library):
    kind = openai.OpenAI if library == "openai" else huggingface_hub.InferenceClient
    create = kind(base_url=f"{real.url}/v1", api_key="none").chat.completions.create
    options = {"model": "smollm", "messages": QUESTION, "temperature": 0, "max_tokens": 40}
    whole = create(**options).choices[0].message.content
    assert "Paris" in whole
    assert (
        "".join(c.choices[0].delta.content or "" for c in create(stream=True, **options)) == whole
    )
    named = {"type": "function", "function": {"name": "weather"}}
    [call] = create(tools=TOOLS, tool_choice=named, **options).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}


def test_inference_client_on_tgis_routes(real):
    client = huggingface_hub.InferenceClient(real.url, token="none")
    reply = client.text_generation(COUNTING, max_new_tokens=6, details=True, return_full_text=False)
    assert (reply.generated_text, reply.details.finish_reason) == (NEXT, "length")
    assert "".join(client.text_generation(COUNTING, max_new_tokens=6, stream=True)) == NEXT
    grammar = {"type": "json", "value": CITY}
    assert "city" in json.loads(
        client.text_generation("JSON:", grammar=grammar, return_full_text=False)
    )
    with pytest.raises(huggingface_hub.errors.ValidationError, match="must have less than"):
        client.text_generation(" a" * 9000)


TEXT_GENERATION = f"""
import json, sys, text_generation
client = text_generation.Client(sys.argv[1], timeout=100)
reply = client.generate({COUNTING!r}, max_new_tokens=6, decoder_input_details=True, top_n_tokens=2)
*events, last = client.generate_stream({COUNTING!r}, max_new_tokens=6)
try:
    client.generate(" a" * 9000)
except text_generation.errors.ValidationError:
    print(json.dumps([reply.generated_text, len(reply.details.prefill), last.generated_text]))
"""


def test_the_text_generation_client(real, oracle):
    # It holds huggingface_hub at an old version, so it gets an environment of its own.
    uv = [BIN / "uv", "run", "--isolated", "--no-project", "--python", BIN / "python"]
    output = run(*uv, "--with=text-generation==0.7.0", "python", "-c", TEXT_GENERATION, real.url)
    assert json.loads(output) == [NEXT, len(oracle.tokenizer.encode(COUNTING)), NEXT]


QUIZ = [
    ("The capital of France is", ["Paris", "a banana"]),
    ("Water freezes into", ["hot steam", "ice"]),
    ("1, 2, 3, 4,", ["5", "9"]),
    ("A llama is a kind of", ["airplane engine", "animal"]),
]
LM_EVAL = """
import json, sys, lm_eval
url, folder, data = sys.argv[1:]
task = {
    "task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": data}},
    "test_split": "test", "output_type": "multiple_choice", "doc_to_text": "question",
    "doc_to_choice": "choices", "doc_to_target": "answer", "metric_list": [{"metric": "acc"}],
}
models = {
    "local-completions": {"base_url": url + "/v1/completions", "model": folder, "batch_size": 4},
    "hf": {"pretrained": folder, "dtype": "float32", "device": "cpu"},
}
scores = []
for name, arguments in models.items():
    samples = lm_eval.simple_evaluate(name, arguments, tasks=[dict(task)])["samples"]["quiz"]
    scores.append([pair for sample in samples for pair in sample["filtered_resps"]])
print(json.dumps(scores))
"""


def test_lm_evals_log_likelihoods_agree_with_its_own_model(f16, smollm, tmp_path):
    data = tmp_path / "quiz.jsonl"
    rows = ({"question": q, "choices": c, "answer": n % 2} for n, (q, c) in enumerate(QUIZ))
    data.write_text("\n".join(map(json.dumps, rows)))
    env = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}
    output = run(BIN / "python", "-c", LM_EVAL, f16.url, smollm, data, **env)
    ours, theirs = json.loads(output.splitlines()[-1])
    assert len(ours) == 2 * len(QUIZ)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=0.05)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    assert {greedy for _, greedy in ours} == {True, False}


def test_arriero_chat_remembers_until_it_is_cleared(f16):
    lines = "My name is Rosa.\r\nWhat is my name?\n/clear\nWhat is my name?\n/exit\nUnsent\n"
    before = len(f16.log)
    result = arriero(
        "chat", "--url", f"{f16.url}/v1/", "--max-tokens=12", "--temperature=0", input=lines
    )
    assert "Rosa" in result.stdout
    sizes = wait_until(lambda: (s := re.findall(r"(\d+) tokens in", f16.log[before:]))[2:] and s)
    first, second, third = map(int, sizes)
    assert second > first + 12 > third


def test_arriero_chat_explains_a_refusal(f16):
    assert "shorten it" in refusal("chat", "--url", f16.url, input="a " * 9000)
