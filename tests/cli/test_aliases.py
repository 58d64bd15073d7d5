"""vLLM's and llama-server's command lines, with the meanings that they have there."""

import dataclasses
import shlex

import pytest
import typer

from arriero.backends.hardware import Accelerator
from arriero.cli.aliases import after_planning, before_planning
from arriero.cli.main import parse_serve_arguments
from arriero.cli.planning import choose_plan
from arriero.errors import OptionError
from arriero.planning.aliases import ALIASES
from tests.support.llamas import FACTS_8B
from tests.support.plans import installed

LLAMA = dataclasses.replace(FACTS_8B, native_kernels=True)
GGUF = dataclasses.replace(LLAMA, format="gguf", weight_type="Q8_0")
GPUS = Accelerator("gpu", "L4", 2)


def parsed(line):
    return parse_serve_arguments(shlex.split(line))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model a/b --max-model-len 4096", "a/b --max-total-tokens=4096"),
        (
            "a/b --max_model_len=32k --max-num-seqs 4",
            "a/b --max-total-tokens=32000 --max-batch-size=4",
        ),
        ("a/b --max-model-len 1.5K --dtype half", "a/b --max-total-tokens=1536 --dtype=float16"),
        (
            "a/b --dtype auto --max-model-len -1 --generation-config vllm",
            "a/b --generation-config=none",
        ),
        ("a/b --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser=x", "a/b"),
        ("-m 'my model.gguf' -c 0 -n -1 -t -1 -np -1 --jinja -fa", "'my model.gguf'"),
        ("-fa on a/b --n-gpu-layers -1 -ngl auto --reasoning-format deepseek", "a/b"),
        ("-fa a/b -ngl all -t 2 -a x", "a/b --gpu-layers=9999 --n-threads=2 --served-model-name=x"),
        ("-hf a/b:Q8_0 -fa off --mlock", "hf://a/b:Q8_0 --disable-flash-attention --use-mlock"),
        ("a/b --embeddings", "a/b --task=embed"),
        ("a/b --task embedding --reranking", "a/b --task=rerank"),
        (
            "--enable-lora --lora-modules x=a/x y=/y --max-lora-rank 64 --max-loras=2 a/b",
            "a/b --lora x=a/x --lora y=/y",
        ),
        ("-hff c.gguf -hf a/b:Q8_0", "hf://a/b/c.gguf"),
        ("a/b --chat-template-file t.jinja", "a/b --chat-template=t.jinja"),
        ("a/b -c 1 --ctx-size 2 --max-total-tokens 3 -c 4", "a/b --max-total-tokens=4"),
        ("a/b -c 4 --max-total-tokens 3", "a/b --max-total-tokens=3"),
        ("a/b --dtype half --dtype auto -c 64 -c 0 -ngl 9 --n-gpu-layers auto", "a/b"),
        ("a/b --max-total-tokens 3 --max-model-len auto --n-threads=2 -t -1", "a/b"),
        ("a/b -c 0 -c 64 --dtype auto --dtype half", "a/b --max-total-tokens=64 --dtype=float16"),
        ("a/b --n-gpu-layers 9 -ngl 5", "a/b --gpu-layers=5"),
        ("a/b -fa off -fa on", "a/b"),
        ("a/b -c 64 -np 4 --max-model-len auto", "a/b --max-batch-size=4"),
        ("a/b -c 64 -np 4 --max-batch-size 2", "a/b --max-total-tokens=64 --max-batch-size=2"),
        ("a/b -c 64 -np 4 -kvu", "a/b --max-total-tokens=64 --max-batch-size=4"),
        (
            "--max-total-tokens=64 -np 4 -c 64 -- a/b",
            "a/b --max-total-tokens=16 --max-batch-total-tokens=64 --max-batch-size=4",
        ),
    ],
)
def test_their_command_line_means_ours(theirs, ours):
    assert dataclasses.replace(parsed(theirs), flag_note=None) == parsed(ours)


@pytest.mark.parametrize(
    ("name", "value", "flag"),
    [
        ("DTYPE", "auto", "--dtype"),
        ("DTYPE", "half", "--dtype"),
        ("GENERATION_CONFIG", "vllm", "--generation-config"),
        ("SPLIT_MODE", "none", "--split-mode"),
        ("GPU_LAYERS", "all", "-ngl"),
        ("N_GPU_LAYERS", "99", "-ngl"),
    ],
)
def test_a_variable_takes_what_its_flag_takes(monkeypatch, name, value, flag):
    expected = dataclasses.replace(parsed(f"a/b {flag} {value}"), flag_note=None)
    monkeypatch.setenv(f"ARRIERO_{name}", value)
    assert dataclasses.replace(parsed("a/b"), flag_note=None) == expected


def test_a_flag_wins_over_its_variable_even_to_ask_for_the_default(monkeypatch):
    monkeypatch.setenv("ARRIERO_DTYPE", "float32")
    monkeypatch.setenv("ARRIERO_MAX_TOTAL_TOKENS", "9")
    lines = "a/b --dtype auto -c 0", "a/b --dtype half -c 7", "a/b"
    found = [(each.dtype, each.max_total_tokens) for each in map(parsed, lines)]
    assert found == [(None, None), ("float16", 7), ("float32", 9)]


def test_a_value_that_looks_like_an_alias_stays_a_value():
    options = parsed("--api-key -c --served-model-name --jinja -- -m")
    assert (options.api_key, options.served_model_name, options.model) == ("-c", "--jinja", "-m")


@pytest.mark.parametrize("alias", ALIASES, ids=lambda alias: alias.ours)
def test_every_alias_leads_to_an_option(alias):
    value = {"--dtype": "float16", "--task": "embed"}.get(alias.ours, "7") if alias.convert else ""
    for name in alias.theirs:
        options = dataclasses.replace(parsed(f"a/b {name} {value}"), flag_note=None)
        assert options == parsed(f"a/b {alias.ours} {value}") != parsed("a/b")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a/b --model c/d", "named twice"),
        ("-m a -hf c/d", "named twice"),
        ("-hff a.gguf", "needs --hf-repo"),
        ("a/b -c", "-c needs a value"),
        ("a/b -c many -np 2", "--max-total-tokens"),
        ("a/b -ts 1,1", "No such option: -ts"),
        ("a/b --temp 0.6", "No such option: --temp"),
        ("a/b --jinja=false", "takes no value"),
        ("a/b --reasoning-format none", "leave out --reasoning-format"),
        ("a/b --api_key k", "No such option"),  # The operator's guard knows only --api-key.
    ],
)
def test_a_mistake_is_named(line, words):
    with pytest.raises(typer.TyperException) as caught:
        parsed(line)
    assert words in caught.value.format_message()


def planned(line, facts, found):
    options = before_planning(parsed(f"a/b {line}"))
    options, plan = after_planning(options, choose_plan(facts, options, found, installed()))
    return plan.backend.name, plan.hardware.kind, plan.devices, options.n_gpu_layers


@pytest.mark.parametrize(
    ("line", "facts", "found", "expected"),
    [
        ("-ngl 99 -tp 1", LLAMA, None, ("native", "cpu", 1, None)),
        ("--n-gpu-layers 99", LLAMA, None, ("native", "cpu", 1, None)),
        ("--n-gpu-layers 99 --device cpu", LLAMA, None, ("native", "cpu", 1, None)),
        ("--n-gpu-layers 99 --device gpu", LLAMA, GPUS, ("torch", "gpu", 2, None)),
        ("--n-gpu-layers 20 --device gpu", GGUF, GPUS, ("llamacpp", "gpu", 2, 20)),
        ("-ngl 0", LLAMA, GPUS, ("native", "cpu", 1, None)),
        ("-ngl 99", LLAMA, GPUS, ("torch", "gpu", 2, None)),
        ("-tp 1", LLAMA, GPUS, ("torch", "gpu", 1, None)),
        ("-tp 2 --hosts 2", LLAMA, GPUS, ("torch", "gpu", 2, None)),
        ("-ngl 20", GGUF, GPUS, ("llamacpp", "gpu", 2, 20)),
        ("--n-gpu-layers 20", GGUF, GPUS, ("llamacpp", "gpu", 2, 20)),
        ("-ngl 0 --device gpu", GGUF, GPUS, ("llamacpp", "gpu", 2, 0)),
    ],
)
def test_layers_and_devices_follow_the_machine(line, facts, found, expected):
    assert planned(line, facts, found) == expected


@pytest.mark.parametrize(
    ("line", "found", "words"),
    [
        ("-tp 2", None, "the native backend uses 1 CPU here"),
        ("-tp 4", GPUS, "there are 2 GPUs"),
        ("-tp 3 --hosts 2", GPUS, "times --hosts"),
        ("-ngl 20", GPUS, "--backend llamacpp"),
    ],
)
def test_what_the_backend_cannot_do_is_refused(line, found, words):
    with pytest.raises(OptionError, match=words):
        planned(line, LLAMA, found)
