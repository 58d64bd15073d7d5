"""Clients of any OpenAI-style server: what `arriero chat` and `arriero bench` are made of."""
