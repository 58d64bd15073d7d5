"""The API server, and what the operator remembers of it."""
