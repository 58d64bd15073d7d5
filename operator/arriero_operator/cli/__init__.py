"""The `arriero-operator` command and the `kubectl arriero` plugin."""
