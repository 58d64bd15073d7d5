"""OpenAI's completions and chat API."""
