"""Chat templates of our own making, a tool's schema, and a call of it in two formats."""

from pathlib import Path

TEMPLATE_FOLDER = Path(__file__).with_name("templates")
TEMPLATES = {path.stem: path.read_text() for path in sorted(TEMPLATE_FOLDER.iterdir())}

# Like Llama 3.1's, it tests for the key, refuses any count but one, and encodes the arguments.
LLAMA = """{% if tools %}Environment: ipython {{ tools | tojson }}{% endif %}
{% for m in messages %}[{{ m.role }}]
{% if 'tool_calls' in m %}
{% if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time') }}{% endif %}
{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{% else %}{{ m.content | trim }}{% endif %}
{% endfor %}[assistant]"""
TAGGED = TEMPLATES["json_in_tags"].replace("think>", "")  # With no tags, it has no thoughts.

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Cusco", "La Paz"]}},
}
BARE = '{"name": "weather", "parameters": {"city": "Cusco"}}'
IN_TAGS = '<tool_call>\n{"name": "weather", "arguments": {"city": "Cusco"}}\n</tool_call>'
CUSCO = ("weather", {"city": "Cusco"})
