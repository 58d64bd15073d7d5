"""Chat for every protocol: a conversation becomes a prompt, and the output thoughts and calls.

An API converts its body to a `ChatRequest`, and gives that to the model's `ChatFormat`. Nothing
here knows a wire format or HTTP.
"""
