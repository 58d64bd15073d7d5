"""The parts of `json_schema.enforceable`."""
