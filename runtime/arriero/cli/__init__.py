"""The commands: `arriero`, and `text-generation-server` for TGI's launcher."""
