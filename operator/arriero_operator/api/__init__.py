"""The InferenceService API: its spec and status types, and the CRD generated from them."""
