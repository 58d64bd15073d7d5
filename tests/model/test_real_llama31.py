"""The real Llama 3.1 8B. Collected only with REAL_LLAMA31=1; see docs/models.md."""

import pytest

from tests.support.process import Serving

MODEL = "meta-llama/Llama-3.1-8B-Instruct"


@pytest.mark.timeout(4 * 3600)
def test_it_answers_stops_and_recalls_past_its_original_context():
    server = Serving(MODEL, "--max-total-tokens=12288", ready_seconds=7200)

    def ask(question):
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0}
        reply = server.http.post(
            "/v1/chat/completions", json=body | {"max_tokens": 40}, timeout=3600
        ).json()
        [choice] = reply["choices"]
        assert choice["finish_reason"] == "stop"
        assert "<|" not in choice["message"]["content"]
        return choice["message"]["content"], reply["usage"]["prompt_tokens"]

    with server:
        assert "Lima" in ask("What is the capital of Peru? Answer in one word.")[0]
        filler = "The mules walk on, and the road is long. " * 850
        answer, tokens = ask(f"The password is 48213. {filler}What is the password? Be brief.")
        assert tokens > 8192
        assert "48213" in answer
