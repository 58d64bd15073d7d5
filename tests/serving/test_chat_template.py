"""--chat-template and other servers' flags, in a process that serves a model with no template."""

import json

import pytest
from tokenizers import Tokenizer

from tests.support.checkpoints import make_tiny
from tests.support.process import Serving

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = make_tiny(tmp_path_factory.mktemp("bare"))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": None}))
    return folder


def test_a_model_with_no_template_is_warned_of(bare, cache_dir):
    with Serving(bare, f"--cache-dir={cache_dir}") as server:
        assert "WARNING The model has no chat template" in server.log
        assert server.http.post("/v1/chat/completions", json=CHAT).status_code == 400


def test_llama_servers_command_line_serves_with_its_template(bare, cache_dir, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{{ bos_token }}User:\n{{ messages[0].content }}", "utf-8-sig", newline="\r\n"
    )
    flags = ["-m", bare, "--chat-template-file", tmp_path / "t.jinja", "--jinja", "-ngl", "99"]
    flags += ["-c", "128", "-np", "2", "--alias", "mine", "--dtype", "auto"]
    with Serving(*flags, f"--cache-dir={cache_dir}") as server:
        assert "no chat template" not in server.log
        assert server.log.count("--jinja has no effect") == 1
        info = server.http.get("/info").json()
        assert (info["model_id"], info["max_total_tokens"], info["max_batch_size"]) == (
            "mine",
            64,
            2,
        )
        usage = server.http.post("/v1/chat/completions", json=CHAT).json()["usage"]
    tokenizer = Tokenizer.from_file(str(bare / "tokenizer.json"))
    assert usage["prompt_tokens"] == 1 + len(
        tokenizer.encode("User:\nHi", add_special_tokens=False)
    )
