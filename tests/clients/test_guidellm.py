import json
import subprocess

from tests.clients.tides import API_KEY
from tests.support.process import BIN

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 5, 32, 24


def test_a_run_completes(server, tmp_path):
    report = tmp_path / "report.json"
    command = [
        BIN / "guidellm",
        "run",
        f"--backend=kind=openai_http,target={server.url},api_key={API_KEY}",
        f"--tokenizer=kind=huggingface_auto,model={server.folder}",
        f"--data=kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}",
        "--profile=kind=synchronous",
        f"--constraint=kind=max_requests,count={REQUESTS}",
        f"--output=kind=json,path={report}",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr

    [benchmark] = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    counts = [(done["prompt_tokens"], done["output_tokens"]) for done in requests["successful"]]
    assert counts == [(prompt["tokens"], OUTPUT_TOKENS) for prompt in server.prompts()]
    assert len(counts) == REQUESTS
