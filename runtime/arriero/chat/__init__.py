"""Chat for every protocol: a conversation becomes a prompt, and the output becomes tool calls.

An API converts its request to the types in `messages` and `tools`, then calls `render_prompt`,
`build_grammar` and `create_parser`. Nothing here knows a wire format or HTTP.
"""
