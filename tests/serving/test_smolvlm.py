"""A real multimodal checkpoint answers text as transformers' whole model does."""

import pytest
import torch
import transformers

from arriero.cli.assembly import build_served_model
from arriero.cli.main import parse_serve_arguments
from tests.support.in_process import InProcessServer
from tests.support.pooling import real_model

TURNS = [("user", "Hello!"), ("assistant", "Hi."), ("user", "What is the capital of France?")]
NEW_TOKENS = 5


@pytest.fixture(scope="module")
def smolvlm():
    return real_model("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="module")
def expected(smolvlm):
    """The prompt's ids, the answer, and its logprobs."""
    processor = transformers.AutoProcessor.from_pretrained(smolvlm)
    messages = [{"role": role, "content": [{"type": "text", "text": t}]} for role, t in TURNS]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    output = model.generate(
        **inputs, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs["input_ids"][0].tolist()
    answer = processor.decode(output.sequences[0, len(prompt) :], skip_special_tokens=True)
    return prompt, answer, torch.cat(output.logits).log_softmax(-1).amax(-1).tolist()


@pytest.mark.parametrize(("backend", "tolerance"), [("native", 0.01), ("torch", 0.001)])
def test_a_chat(smolvlm, expected, tmp_path, backend, tolerance):
    prompt, answer, logprobs = expected
    flags = [f"--backend={backend}", "--device=cpu", "--dtype=float32", "--max-total-tokens=128"]
    flags += ["--max-batch-size=1", "--max-batch-prefill-tokens=32", "--n-threads=1"]
    flags += [f"--cache-dir={tmp_path}"]
    served = build_served_model(parse_serve_arguments([str(smolvlm), *flags]))
    body = {"messages": [{"role": role, "content": text} for role, text in TURNS]}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with InProcessServer(served) as server:
        assert server.http.post("/tokenize", json=body).json()["tokens"] == prompt
        body |= {"temperature": 0, "max_tokens": NEW_TOKENS, "logprobs": True}
        [choice] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
        body["messages"] = [{"role": "user", "content": [image]}]
        refused = server.http.post("/v1/chat/completions", json=body)
    assert choice["message"]["content"].strip() == answer.strip() != ""
    ours = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert ours == pytest.approx(logprobs[: len(ours)], abs=tolerance)
    assert (refused.status_code, "image" in refused.text) == (400, True)
