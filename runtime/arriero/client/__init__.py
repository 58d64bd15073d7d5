"""The client behind `arriero chat` and `arriero bench`, for any OpenAI-compatible server."""
