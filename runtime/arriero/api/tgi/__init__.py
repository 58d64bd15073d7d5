"""TGI's own HTTP API."""
