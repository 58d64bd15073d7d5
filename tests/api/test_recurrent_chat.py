"""Chats with a model whose state cannot be cut back, and whose template drops old thoughts."""

from tests.support.scripted import ScriptedServer

TEMPLATE = """
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if "user" in m.content %}{% set last.user = loop.index %}
{%- endif %}
{%- endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == "assistant" and loop.index > last.user %}<think>Hm.</think>{% endif %}
{{- m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>"""


def test_no_turn_computes_its_history_again(smollm):
    options = {"slots": 1, "context": 4096, "capacity": {"recurrent": True, "spare_slots": 2}}
    with ScriptedServer(smollm, template={"default": TEMPLATE}, **options) as server:
        messages, turn_start, before = [], 0, 0
        for role in ["user", "user", "tool", "tool", "tool", "user", "user"]:
            messages.append({"role": role, "content": f"The {role} counts the mules. " * 10})
            reply = server.openai.chat.completions.create(
                model="scripted", messages=messages, max_tokens=4
            )
            messages.append({"role": "assistant", "content": "Seven."})
            cached = reply.usage.prompt_tokens_details.cached_tokens
            assert cached == max(0, (turn_start if role == "user" else before) - 16)
            before = reply.usage.prompt_tokens
            turn_start = before if role == "user" else turn_start
