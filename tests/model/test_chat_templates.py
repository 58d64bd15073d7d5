"""Templates render as transformers renders them, wherever they are stored."""

import pytest
import transformers

from arriero.errors import ChatTemplateError
from arriero.model.tokenizer.chat_template import ChatTemplate
from tests.support.checkpoints import copy_with, edit_json, running, to_gguf
from tests.support.scripted import text_tools

# This template uses transformers' Jinja extensions and whitespace settings.
DEFAULT = """{{ bos_token }}
{% set state = namespace(turns=0) %}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson(indent=2) }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.role == 'narrator' %}{{ raise_exception('No narrators') }}{% endif %}
    {% if message.role == 'system' and terse is defined %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
[{{ message.role }} {{ state.turns }} {{ strftime_now('%Y') | length }}]
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}
"""
TOOL_USE = (
    "{{ tools | tojson(separators=(',', ':')) }}{% for m in messages %}{{ m.content }}|{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "pesar", "description": "<kg> & 'año' 🦙"}}]
CALL = {"type": "function", "function": {"name": "pesar", "arguments": {"z": "ñ<", "a": 1}}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "  How heavy?\n"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "40"},
]


def store(folder, place):
    config = folder / "tokenizer_config.json"
    if place == "tokenizer_config.json":
        edit_json(config, chat_template=DEFAULT)
    elif place == "a list of named ones":
        named = {"default": DEFAULT, "tool_use": TOOL_USE}
        edit_json(config, chat_template=[{"name": n, "template": t} for n, t in named.items()])
    elif place == "chat_template.jinja":  # It wins over the one in tokenizer_config.json.
        (folder / "chat_template.jinja").write_text(DEFAULT)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.chat_template = {"default": DEFAULT, "tool_use": TOOL_USE}
        tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize(
    "place",
    ["tokenizer_config.json", "a list of named ones", "chat_template.jinja", "named files"],
)
def test_rendering_equals_transformers(place, form, tiny, tmp_path, models):
    folder = copy_with(tiny, tmp_path / "model")
    store(folder, place)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    with running(
        folder if form == "safetensors" else to_gguf(folder, tmp_path / "m.gguf"), models
    ) as loaded:
        render = loaded.chat_template.render
    begun = [*CHAT, {"role": "assistant", "content": "It weighs "}]

    def theirs(messages, **options):
        return reference.apply_chat_template(messages, tokenize=False, **options)

    for tools in (None, TOOLS):
        assert render(CHAT, tools=tools) == theirs(CHAT, tools=tools, add_generation_prompt=True)
        assert render(begun, tools=tools, continue_final_message=True) == theirs(
            begun, tools=tools, continue_final_message=True
        )
    terse = render(CHAT, add_generation_prompt=False, variables={"terse": True})
    assert terse == theirs(CHAT, terse=True) != theirs(CHAT)


def test_smollm2s_own_template(smollm):
    tokenizer, templates = text_tools(smollm)
    reference = transformers.AutoTokenizer.from_pretrained(smollm)
    for messages in (CHAT[:2], CHAT[1:2]):
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)
        rendered = ChatTemplate(templates, tokenizer).render(messages)
        assert tokenizer.encode(rendered, add_bos=False) == expected["input_ids"]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({}, "no chat template; use /v1/completions"),
        ({"default": DEFAULT}, "No narrators"),
        ({"default": "{% if %}"}, "Expected an expression"),
        ({"default": "{{ messages.append(1) }}"}, "unsafe"),
        ({"default": "Nothing"}, "cannot be continued"),
    ],
)
def test_a_template_that_fails_gives_its_reason(sources, message, tiny):
    template = ChatTemplate(sources, text_tools(tiny)[0])
    with pytest.raises(ChatTemplateError, match=message):
        template.render([{"role": "narrator", "content": "Once"}], continue_final_message=True)
